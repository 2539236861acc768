"""Synapses with delays."""
