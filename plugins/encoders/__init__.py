"""Encoders, which turn values into a network's input."""
