"""The Segregated Temporal Probe: whether a task needs temporal processing."""
