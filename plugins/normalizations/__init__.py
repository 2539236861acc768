"""Normalizations of the feed-forward current."""
