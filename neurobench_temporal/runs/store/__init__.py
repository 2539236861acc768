"""Run folders: their names, files and results."""
