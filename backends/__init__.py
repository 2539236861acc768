"""The built-in ways to run spiking layers."""
