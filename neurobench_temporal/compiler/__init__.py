"""Compiles a layer's step to a program that a backend renders as kernels.

`trace` records the step and PyTorch's derivative of it. `lowering` turns that into the nodes of
`ir`, and leaves to PyTorch what depends on parameters alone. `schedule` orders the nodes into the
passes of a time loop.
"""

from ..base.tape import in_each_replay
from ..base.torch_private import is_transformed, layer_tensors, run_backward
from ..layers.placement import placed
from .cache import compile_layer, kernel_refusal, planned_program
from .calls import kernel_call, output_names, with_history
from .first_order import first_order_only
from .ir import Field, Node, Op, Unsupported, in_order, join_branches
from .program import Binding, Program
from .schedule import Buffer, Delay, Loop, Outer, Pass, Place, Pointwise, Product, Rank

__all__ = [
    "Binding",
    "Buffer",
    "Delay",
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
    "Rank",
    "Unsupported",
    "compile_layer",
    "first_order_only",
    "in_each_replay",
    "in_order",
    "is_transformed",
    "join_branches",
    "kernel_call",
    "kernel_refusal",
    "layer_tensors",
    "output_names",
    "placed",
    "planned_program",
    "run_backward",
    "with_history",
]
