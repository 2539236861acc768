"""Rewrites a graph's complex values as pairs of real ones, which kernels can hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .graphs import evaluate, name_of
from .ir import Unsupported

_LINEAR = {
    *("view", "_unsafe_view", "expand", "squeeze", "unsqueeze", "select", "select_backward"),
    *("slice", "slice_backward", "clone", "detach", "alias", "sum", "neg", "zeros_like"),
}


class Pair:
    """A complex value as its real and imaginary parts."""

    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    @staticmethod
    def of(value: Any) -> "Pair":
        if isinstance(value, Tensor) and not value.is_complex():
            return Pair(value, torch.zeros_like(value))
        return Pair(value.real, value.imag)

    def __mul__(self, other: "Pair") -> "Pair":
        return Pair(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def conjugate(self) -> "Pair":
        return Pair(self.real, -self.imag)

    def square_norm(self) -> Any:
        return self.real * self.real + self.imag * self.imag

    def over(self, divisor: Any) -> "Pair":
        return Pair(self.real / divisor, self.imag / divisor)


def _add(x: Any, y: Any, alpha: Any = 1) -> Pair:
    x, y = Pair.of(x), Pair.of(y) if alpha == 1 else Pair.of(y) * Pair.of(alpha)
    return Pair(x.real + y.real, x.imag + y.imag)


def _polar(radius: Tensor, angle: Tensor) -> Pair:
    return Pair(radius * angle.cos(), radius * angle.sin())


def _sign(z: Pair) -> Pair:
    radius = z.square_norm().sqrt()
    return z.over(torch.where(radius == 0, 1.0, radius))


def _where(condition: Tensor, x: Any, y: Any) -> Pair:
    x, y = Pair.of(x), Pair.of(y)
    return Pair(torch.where(condition, x.real, y.real), torch.where(condition, x.imag, y.imag))


def _convert(z: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return Pair.of(z) if dtype is None or dtype.is_complex else z.real


_RULES: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imag: Pair(*torch.broadcast_tensors(real, imag)),
    "polar": _polar,
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
    "view_as_complex": lambda pairs: Pair(pairs[..., 0], pairs[..., 1]),
    "add": _add,
    "sub": lambda x, y, alpha=1: _add(x, y, -alpha),
    "rsub": lambda x, y, alpha=1: _add(y, x, -alpha),
    "mul": lambda x, y: Pair.of(x) * Pair.of(y),
    "div": lambda x, y: (Pair.of(x) * Pair.of(y).conjugate()).over(Pair.of(y).square_norm()),
    "_conj": Pair.conjugate,
    "conj_physical": Pair.conjugate,
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "abs": lambda z: z.square_norm().sqrt(),
    "sgn": _sign,
    "where": _where,
    "_to_copy": _convert,
    "_fft_r2c": lambda *args: Pair.of(torch.ops.aten._fft_r2c(*args)),
}


def _is_complex(operation: fx.Node) -> bool:
    value = operation.meta.get("val")
    return isinstance(value, Tensor) and value.is_complex()


class RealGraph(NamedTuple):
    """A callable that runs `module`, with pairs for the complex values that have a batch axis."""

    module: fx.GraphModule
    rewritten: set[fx.Node]

    def __call__(self, tensors: list[Tensor]) -> Any:
        graph = self.module.graph
        values: dict[fx.Node, Any] = dict(
            zip(graph.find_nodes(op="placeholder"), tensors, strict=True)
        )
        for operation in graph.nodes:
            args, kwargs = fx.node.map_arg((operation.args, operation.kwargs), values.__getitem__)
            if operation in self.rewritten:
                values[operation] = _on_pairs(operation, args, kwargs)
            elif operation.target is torch.ops.aten._conj.default:  # Lazy, so it has no parts.
                (z,) = args
                values[operation] = z.conj_physical() if torch.is_tensor(z) else z.conjugate()
            elif operation.op in ("get_attr", "call_function"):
                values[operation] = evaluate(operation, values)
        return args[0]


def real_graph(module: fx.GraphModule, parameter_count: int) -> RealGraph | None:
    """Return the rewritten graph, or None if none is needed. Parameters are its first inputs."""
    batched = set(module.graph.find_nodes(op="placeholder")[parameter_count:])
    rewritten = set()
    for operation in module.graph.nodes:
        if operation.op == "call_function" and batched.intersection(operation.all_input_nodes):
            batched.add(operation)
            if any(map(_is_complex, (operation, *operation.all_input_nodes))):
                rewritten.add(operation)
    return RealGraph(module, rewritten) if rewritten else None


def _on_pairs(operation: Any, args: Any, kwargs: Any) -> Any:
    name, target = name_of(operation), operation.target
    if name in _LINEAR:
        z, *rest = args
        return Pair(target(z.real, *rest, **kwargs), target(z.imag, *rest, **kwargs))
    if name not in _RULES:
        raise Unsupported(f"`{name}` has no kernel for complex numbers")
    return _RULES[name](*args, **kwargs)
