"""Tasks made from PyTorch-style data sets."""
