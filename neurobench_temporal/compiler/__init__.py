"""Compiles a layer's step to a program that a backend renders as kernels.

`trace` records the step and PyTorch's derivative of it. `lowering` turns that into the nodes of
`ir`, and leaves to PyTorch what depends on parameters alone. `schedule` orders the nodes into the
passes of a time loop.
"""

from .cache import compile_layer
from .first_order import first_order_only
from .ir import Field, Node, Op, Unsupported, join_branches
from .program import Binding, Program
from .schedule import Buffer, Loop, Outer, Pass, Place, Pointwise, Product
from .trace import layer_tensors

__all__ = [
    "Binding",
    "Buffer",
    "Field",
    "Loop",
    "Node",
    "Op",
    "Outer",
    "Pass",
    "Place",
    "Pointwise",
    "Product",
    "Program",
    "Unsupported",
    "compile_layer",
    "first_order_only",
    "join_branches",
    "layer_tensors",
]
