"""Find out whether a spiking neural network really processes time."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so `ntb --help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
