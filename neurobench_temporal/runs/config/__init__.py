"""From a request to each run's settings, data and untrained network."""
