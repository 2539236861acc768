"""Errors, files, devices and other tools that know nothing of spiking networks."""
