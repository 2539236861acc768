"""The base class of each kind of component."""
