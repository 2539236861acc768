"""Batches, splits and downloaded files."""
