"""A dispatch mode that counts the PyTorch operators of any module."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..base.torch_private import TorchDispatchMode, schema, tree_leaves
from .operators import FREE, PRODUCTS, RULES, Call
from .work import Work

_IGNORE_VALUES = frozenset(
    ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
)


@dataclass
class _Frame:
    """A module call in progress, with the number of matrix products that it has run."""

    name: str
    products: int = 0


class OperatorCounter(TorchDispatchMode):
    """Counts operators by module. Use it in inference mode, where `linear` is not decomposed.

    A tensor computed from parameters alone, such as a normalized weight, is a constant: it can be
    computed before inference and costs nothing. Constants are recognized by their storage.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.work: dict[str, Work] = defaultdict(Work)
        self.unknown: dict[str, None] = {}
        self.frames = [_Frame("")]
        self.parameters = set(_storages(list(model.parameters())))
        self.unread = set(self.parameters)
        held = [vars(module) for module in model.modules()]
        self.constants = weakref.WeakSet(_storages(held))

    @contextmanager
    def at(self, name: str) -> Iterator[None]:
        """Count the operators in the block towards the module `name`."""
        self.frames.append(_Frame(name))
        try:
            yield
        finally:
            self.frames.pop()

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self.constants

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.is_inference_mode_enabled():  # As while a layer compiles, on fake tensors.
            self._report("operators that ran outside inference mode")
            return func(*args, **kwargs)
        name = str(func.overloadpacket).removeprefix("aten.").removesuffix("_")
        inputs = _tensors((args, kwargs))
        is_constant = name in _IGNORE_VALUES or all(map(self.is_constant, inputs))
        if name == "lift_fresh":  # A tensor from NumPy or a list. A scalar counts as a literal.
            is_constant = inputs[0].numel() == 1
            if not is_constant:
                self._report("values computed outside PyTorch")
        if name not in RULES and name not in FREE:
            with self:
                output = func.decompose(*args, **kwargs)
            if output is not NotImplemented:
                return output

        output = func(*args, **kwargs)
        if func.is_view and name != "lift_fresh":
            return output
        self.unread.difference_update(_storages(inputs))
        if "empty" in name:  # Uninitialized memory, which may later hold data.
            return output
        if is_constant and not (name in PRODUCTS and self._has_initial_state(inputs)):
            self.constants.update(_storages(output))
            return output
        if schema(func).is_mutable:
            self.constants.difference_update(_storages(output))
        if name in RULES and all(tensor.layout == torch.strided for tensor in inputs):
            frame = self.frames[-1]
            frame.products += name in PRODUCTS
            place = (frame.products, name)
            arguments = _by_name(func, args, kwargs)
            RULES[name](Call(arguments, output, self.work[frame.name], place, self.is_constant))
        elif name not in FREE and name != "lift_fresh":
            self._report(f"the operator {func.overloadpacket}")
        return output

    def _has_initial_state(self, inputs: list[Tensor]) -> bool:
        """Whether a product reads all zeros, which are an initial state and not a constant."""
        return inputs[0].untyped_storage() not in self.parameters and not inputs[0].any()

    def _report(self, what: str) -> None:
        self.unknown[f"{self.frames[-1].name}: {what}"] = None


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _storages(nest: Any) -> Iterator[torch.UntypedStorage]:
    return (t.untyped_storage() for t in _tensors(nest) if t.layout == torch.strided)


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return {
        a.name: args[n] if n < len(args) else kwargs.get(a.name, a.default_value)
        for n, a in enumerate(schema(func).arguments)
        if not a.is_out
    }
