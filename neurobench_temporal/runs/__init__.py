"""From settings to a trained network and its run folder."""
