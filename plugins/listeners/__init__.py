"""Plugins that are told about each epoch."""
