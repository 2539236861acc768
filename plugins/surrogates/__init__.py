"""Surrogate gradients."""
