"""Splits a traced step in three, and lowers the middle part to nodes.

Values that depend on parameters alone are *hoisted*: PyTorch computes them once per call, so any
operator may stand there. Values with a batch axis become nodes. A parameter's gradient always
passes through a sum over the batch; kernels accumulate those sums over time as well, and PyTorch
runs what follows, which is linear in them, once on the *totals*.
"""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from ..layers.history import ARRIVING
from .across_neurons import AcrossNeurons
from .graphs import ancestors, evaluate, has_tag, name_of, named_arguments
from .ir import Field, Node, Op, Unsupported, leaf, node
from .layout import Layout
from .operators import RULES
from .trace import Trace
from .zero_gradients import ZeroGradients

_BOUNDED = {"sigmoid", "tanh"}
_DRAWS = {"rand_like": torch.rand, "randn_like": torch.randn, "bernoulli": torch.rand}
_ORDERS = ("amax", "amin", "max", "min", "topk", "kthvalue")
_REARRANGEMENTS = {
    *("view", "_unsafe_view", "expand", "squeeze", "unsqueeze", "t", "transpose", "permute"),
    *("select", "slice", "split", "split_with_sizes", "unbind", "getitem", "flip", "roll"),
    *("repeat", "clone", "detach", "alias"),
}


class Block(NamedTuple):
    """Part of a hoisted matrix [in, out], or of a total of that shape."""

    source: fx.Node
    rows: slice
    columns: slice
    transposed: bool = False


@dataclass
class Lowered:
    """The result of lowering: the step's nodes, and the traced operations left to PyTorch."""

    constants: list[float] = field(default_factory=list)
    vectors: list[tuple[fx.Node, Tensor]] = field(default_factory=list)
    """For each vector, the hoisted value that it is taken from and its flat indices there."""
    matrices: list[Block | torch.Size] = field(default_factory=list)
    """A shape stands for a matrix of ones."""
    sums: dict[Node, int] = field(default_factory=dict)
    """The nodes to sum over samples and steps, numbered."""
    sum_totals: dict[fx.Node, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """For each total, the sums and columns [elements, terms] that make it up."""
    outers: list[tuple[Node, Node, Block]] = field(default_factory=list)
    hoisted: dict[fx.Node, Any] = field(default_factory=dict)
    finishing: dict[fx.Node, None] = field(default_factory=dict)
    """The totals, and the operations that turn them into the parameters' gradients."""
    next_state: dict[Field, Node] = field(default_factory=dict)
    state_gradients: dict[Field, Node] = field(default_factory=dict)
    signals: list[Field] = field(default_factory=list)
    signal_gradients: dict[Field, Node] = field(default_factory=dict)
    draws: dict[Field, Callable[..., Tensor]] = field(default_factory=dict)
    """The signals that stand for the step's random numbers, in order, and what draws each."""
    inputs: list[Field] = field(default_factory=list)
    input_gradients: dict[Field, Node] = field(default_factory=dict)
    recorded: list[Field] = field(default_factory=list)
    """The state variables that are outputs at every step, like the spikes."""


def fields_of(name: str, example: Tensor) -> list[Field]:
    if example.dim() > 3:
        raise Unsupported(f"{name!r} has more than one axis of branches")
    branches = [None] if example.dim() == 2 else range(example.shape[2])
    return [Field(name, branch, example.shape[1]) for branch in branches]


def _has_fixed_shape(value: Any) -> bool:
    if isinstance(value, Tensor):
        return all(isinstance(size, int) for size in value.shape)
    return not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_linear(operation: fx.Node, variables: Container[fx.Node]) -> bool:
    """Whether a pointwise operation is linear in those of its operands that are `variables`."""
    varies = [arg in variables for arg in operation.args if isinstance(arg, fx.Node)]
    match name := name_of(operation):
        case "add" | "sub":
            return all(varies)
        case "mul":
            return varies.count(True) == 1
        case "div":
            return not any(varies[1:])
    return name.endswith(("neg", "where", "masked_fill", "clone", "conj_physical", "_backward"))


class Lowering:
    """Lowers the trace of a layer with `size` neurons. `Layout` explains the codes."""

    def __init__(self, trace: Trace, size: int) -> None:
        self.trace, self.size = trace, size
        self.result = Lowered()
        self.layout = Layout(len(trace.examples["input", "x"]))
        self.across = AcrossNeurons(self.layout, size, functools.cache(self._ones))
        self.zero_gradients = ZeroGradients()
        self.codes: dict[fx.Node, Any] = {}
        self.backward: set[fx.Node] = set()
        self._sent = leaf(Op.STATE, size, Field("s", None, size))
        self._vector_numbers: dict[tuple[fx.Node, bytes], int] = {}

    def lower(self) -> Lowered:
        self._bind_inputs()
        for operation in self.trace.module.graph.nodes:
            if operation.op in ("placeholder", "output"):
                continue
            if self.backward.intersection(operation.all_input_nodes):
                self.backward.add(operation)
            try:
                self._visit(operation)
            except Unsupported as error:
                error.args = (f"`{name_of(operation)}` has no kernel: {error}",)
                error.operation = operation
                raise
        self._bind_outputs()
        return self.result

    def _bind_inputs(self) -> None:
        state, influential = self.trace.next_state, ["s"]
        influential += [n for n in state if ("output_gradient", n) in self.trace.inputs]
        for name in influential:  # Grows to all variables that reach the output after any delay.
            read = ancestors([state[name]])
            influential += {n for n in state if self.trace.inputs["state", n] in read} - {
                *influential
            }
        for (role, name), placeholder in self.trace.inputs.items():
            example = self.trace.examples[role, name]
            if role == "tensor":
                self.result.hoisted[placeholder] = example
                continue
            fields = fields_of(name, example)
            leaves = [leaf(Op(role), f.width, f if name else None) for f in fields]
            if (role, name) == ("signal", ARRIVING):
                leaves[0] += self._sent.apply(Op.DELAY)
            rows = [self.layout.codes(found) for found in leaves]
            self.codes[placeholder] = torch.stack(rows, -1).view(example.shape)
            if role == "state" and name not in influential:
                # It never reaches the output, so it can become infinite unnoticed.
                self.zero_gradients.finite |= {leaf(Op.STATE, f.width, f): False for f in fields}
            if role.endswith("gradient"):
                self.backward.add(placeholder)
            if role == "signal":
                self.result.signals += fields
            if role == "input":
                self.result.inputs = fields
            if role == "output_gradient" and name:
                self.result.recorded += fields

    def _bind_outputs(self) -> None:
        result = self.result
        for name, value in self.trace.next_state.items():
            result.next_state |= self._rows(value, "state", name)
        for (role, name), value in self.trace.gradients.items():
            if role == "input":
                result.input_gradients = self._rows(value, role, name)
            elif role == "state":
                result.state_gradients |= self._rows(value, role, name)
            elif role == "signal":
                result.signal_gradients |= self._rows(value, role, name)
            elif value in self.codes:
                raise Unsupported(f"the parameter {name} has a batch axis")
        if arriving := result.signal_gradients.get(Field(ARRIVING, None, self.size)):
            spikes, delayed = self._sent.key, arriving.apply(Op.DELAY, self._sent)
            result.state_gradients[spikes] = delayed + result.state_gradients.get(spikes, 0)

    def _rows(self, value: fx.Node, role: str, name: str) -> dict[Field, Node]:
        codes = self._as_codes(value, self.codes[self.trace.inputs[role, name]])
        return {
            f: self.layout.whole(codes if f.branch is None else codes[..., f.branch])
            for f in fields_of(name, codes)
        }

    def _visit(self, operation: fx.Node) -> None:
        sources = operation.all_input_nodes
        if has_tag(operation, torch.Tag.nondeterministic_seeded):
            self.codes[operation] = self._draw(operation)
            return
        if name_of(operation) == "getitem" and not operation.users:
            return  # Such as the indices of `topk`.
        batched = any(source in self.codes for source in sources)
        if any(source in self.result.finishing for source in sources):
            if batched:
                raise Unsupported("it uses a sum over the batch")
            is_pointwise = has_tag(operation, torch.Tag.pointwise)
            if is_pointwise and not _is_linear(operation, self.result.finishing):
                raise Unsupported("it changes a parameter's gradient nonlinearly at each step")
            self.result.finishing[operation] = None
        elif not batched:
            value = self.result.hoisted[operation] = evaluate(operation, self.result.hoisted)
            if operation.op == "get_attr" and value.requires_grad:
                raise Unsupported("it learns a tensor that is not a parameter of the layer")
        elif (codes := self._lower_batched(operation)) is not None:
            self.codes[operation] = codes
        elif operation in self.backward:
            self.result.finishing[operation] = None
        else:
            raise Unsupported("it sums over the batch")

    def _lower_batched(self, operation: fx.Node) -> Any:
        """Return the codes of the operation's result, or None if it sums over the batch."""
        name = name_of(operation)
        for source in operation.all_input_nodes:
            if not _has_fixed_shape(source.meta.get("val")):
                raise Unsupported("it uses a Python number or a shape taken from a tensor's values")
        dtype = getattr(operation.meta.get("val"), "dtype", torch.float32)
        # A sum of booleans is a small integer, which float32 holds exactly.
        if dtype not in (torch.float32, torch.int64 if name == "sum" else torch.bool):
            raise Unsupported(f"it gives {dtype}, not float32")
        if name == "expand":
            (source,) = operation.all_input_nodes
            return self.across.broadcast(self.codes[source], operation.meta["val"].shape)
        if name in _REARRANGEMENTS:
            (source,) = operation.all_input_nodes
            codes = self.codes[source]
            return evaluate(operation, {source: codes if name == "getitem" else codes.contiguous()})
        if name in RULES:
            return self._pointwise(operation, RULES[name])
        handlers = {
            "cat": self._join,
            "stack": self._join,
            "select_backward": self._scatter,
            "slice_backward": self._scatter,
            "sum": self._sum,
            "mm": self._product,
            **dict.fromkeys(_ORDERS, self._order),
        }
        if name not in handlers:
            raise Unsupported("it is neither pointwise nor a matrix product")
        return handlers[name](operation)

    def _map(self, operands: Sequence[Any], rule: Callable[..., Node]) -> Tensor:
        """Apply `rule` to each row of the operands: codes, or graph nodes of either kind."""
        values = [self.codes.get(o, o) if isinstance(o, fx.Node) else o for o in operands]
        tensors = [self.result.hoisted[v] if isinstance(v, fx.Node) else v for v in values]
        shape = torch.Size(np.broadcast_shapes(*(t.shape for t in tensors)))  # Needs no SymPy.
        batched = [
            self.across.broadcast(v, shape).flatten() for v in values if isinstance(v, Tensor)
        ]
        result = torch.empty(shape, dtype=torch.int64)
        for elements, nodes in self.layout.aligned(batched):
            remaining = iter(nodes)
            row = [
                next(remaining) if isinstance(v, Tensor) else self._vector(v, shape, elements)
                for v in values
            ]
            result.view(-1)[elements] = self.layout.codes(rule(*row))
        return result

    def _vector(self, source: fx.Node, shape: torch.Size, elements: Tensor) -> Node:
        value = self.result.hoisted[source]
        index = torch.arange(value.numel()).view(value.shape).expand(shape).flatten()[elements]
        labels = index if (index == index[0]).all() else self._labels(source).flatten()[index]
        if value.is_complex() or (labels != labels[0]).any():
            raise Unsupported("it treats samples differently")
        key = (source, index[0].numpy().tobytes())
        if key not in self._vector_numbers:
            self._vector_numbers[key] = len(self.result.vectors)
            self.result.vectors.append((source, index[0]))
        return leaf(Op.VECTOR, index.shape[1], self._vector_numbers[key])

    def _labels(self, source: fx.Node) -> Tensor:
        """Label a hoisted value's elements. Equal labels mean equal values for any parameters."""
        value, operands = self.result.hoisted[source], source.all_input_nodes
        if not any(found.op == "placeholder" for found in ancestors([source])):
            return value.cpu().unique(return_inverse=True)[1]
        if all(isinstance(self.result.hoisted[operand], Tensor) for operand in operands):
            if name_of(source) in _REARRANGEMENTS:
                return evaluate(source, {o: self._labels(o).contiguous() for o in operands})
            if has_tag(source, torch.Tag.pointwise):
                labels = torch.stack(
                    [self._labels(o).expand(value.shape).flatten() for o in operands]
                )
                return labels.unique(dim=1, return_inverse=True)[1].view(value.shape)
        return torch.arange(value.numel()).view(value.shape)

    def _as_codes(self, value: fx.Node, like: Tensor) -> Tensor:
        if value in self.codes:
            return self.codes[value]
        if value not in self.result.hoisted or self.result.hoisted[value].shape != like.shape:
            raise Unsupported("it joins a value that has a batch axis with one that has none")
        return self._map([like, value], lambda _, vector: vector)

    def _pointwise(self, operation: fx.Node, rule: Callable[..., Node]) -> Tensor:
        sources = operation.all_input_nodes

        def apply(*rows: Node) -> Node:
            def convert(argument: Any) -> Any:
                if isinstance(argument, fx.Node):
                    return rows[sources.index(argument)]
                if isinstance(argument, float) and name_of(operation) != "pow":
                    # Passed as arguments, so that changing an option needs no new kernel.
                    self.result.constants.append(argument)
                    return leaf(Op.CONSTANT, rows[0].width, len(self.result.constants) - 1)
                return rows[0].like(argument) if isinstance(argument, int | float) else argument

            args, kwargs = fx.node.map_aggregate((operation.args, operation.kwargs), convert)
            value = rule(*args, **kwargs)
            if operation.meta["val"].dtype == torch.bool and not value.is_comparison:
                return value.apply(Op.NE, 0)
            if name_of(operation) in _BOUNDED:
                self.zero_gradients.finite[value] = True
            return self.zero_gradients.guarded(value)

        return self._map(sources, apply)

    def _join(self, operation: fx.Node) -> Tensor:
        sources = operation.all_input_nodes
        like = next(self.codes[source] for source in sources if source in self.codes)
        return evaluate(operation, {source: self._as_codes(source, like) for source in sources})

    def _scatter(self, operation: fx.Node) -> Tensor:
        """Lower the gradient of a slice. The zeros around its elements need codes as well."""
        (source,) = operation.all_input_nodes
        if self.codes[source].numel() == 0:
            raise Unsupported("its slice is empty")
        scattered = evaluate(operation, self.codes)
        axis: Any = operation.args[2]
        zeros = self._map([source], lambda row: row.like(0))
        if zeros.dim() < scattered.dim():
            zeros = zeros.unsqueeze(axis)
        tiled = zeros.index_select(axis, torch.arange(scattered.shape[axis]) % zeros.shape[axis])
        return torch.where(scattered == 0, tiled, scattered)

    def _sum(self, operation: fx.Node) -> Tensor | None:
        source, *rest = operation.args
        codes = self.codes[source]  # type: ignore[index]
        axes: Any = rest[0] if rest and rest[0] else range(codes.dim())
        shape = operation.meta["val"].shape
        terms = codes.movedim(tuple(axes), tuple(range(-len(axes), 0))).reshape(shape.numel(), -1)
        if self.layout.same_position(terms):
            return self._map(terms.unbind(1), lambda first, *rest: sum(rest, first)).view(shape)
        if self.layout.same_sample(terms):
            return self.across.total(terms).view(shape)
        nodes, index, columns = self.layout.over_batch(terms)
        sums = self.result.sums
        numbers = torch.tensor([sums.setdefault(found, len(sums)) for found in nodes])
        self.result.sum_totals[operation] = (numbers[index], columns)
        return None

    def _order(self, operation: fx.Node) -> Any:
        """Lower the largest, the smallest or the k-th values along an axis, without indices."""
        name, given = name_of(operation), named_arguments(operation)
        codes, axes = self.codes[given["self"]], torch.tensor(given.get("dim", [])).flatten()
        if len(axes) != 1 or not given.get("sorted", True):
            raise Unsupported("it needs one axis, and sorted values")
        lines = codes.movedim(int(axes), -1)
        k, last = given.get("k", 1), lines.shape[-1] - 1
        places = range(k) if name == "topk" else [k - 1]
        descends = given.get("largest", name.endswith("max"))
        found = self.across.ranked(
            lines.reshape(-1, last + 1), [n if descends else last - n for n in places]
        )
        values = found.view(*lines.shape[:-1], -1).movedim(-1, int(axes))
        result = operation.meta["val"]
        if isinstance(result, Tensor):
            return values.reshape(result.shape)
        return values.reshape(result[0].shape), None

    def _draw(self, operation: fx.Node) -> Tensor:
        """Lower random numbers to a signal, which `kernel_call` draws as the plain loop would."""
        name, (source, *others) = name_of(operation), operation.args or [None]
        value, options = operation.meta["val"], operation.kwargs
        is_plain = name in _DRAWS and not others and options.get("generator") is None
        if not (is_plain and source in self.codes and value.dtype == torch.float32):
            raise Unsupported(
                f"of random numbers, kernels have only {', '.join(_DRAWS)} of a float32 row; "
                "draw others in `signals`"
            )
        if operation in self.backward or value.dim() != 2 or not value.is_contiguous():
            raise Unsupported("it draws in the backward pass, or for other than rows [B, N]")
        if name == "bernoulli" and not value.is_cpu:
            raise Unsupported("it draws otherwise on this device; write `torch.rand_like(p) < p`")
        like = self.layout.whole(self.codes[source])  # type: ignore[index]
        signal = Field(f"draw.{len(self.result.draws)}", None, like.width)
        self.result.draws[signal] = _DRAWS[name]
        self.result.signals.append(signal)
        drawn = leaf(Op.SIGNAL, like.width, signal)
        return self.layout.codes(drawn < like if name == "bernoulli" else drawn)

    def _ones(self, *shape: int) -> int:
        self.result.matrices.append(torch.Size(shape))
        return len(self.result.matrices) - 1

    def _product(self, operation: fx.Node) -> Tensor | None:
        left: Any
        right: Any
        left, right = operation.args
        if left not in self.codes:
            return self._times_matrix(operation, self.codes[right].T, left, transposed=True).T
        if right not in self.codes:
            return self._times_matrix(operation, self.codes[left], right, transposed=False)
        for row, rows in self.layout.segments(self.codes[left].T):
            for column, columns in self.layout.segments(self.codes[right]):
                # Kernels skip the zeros of the first factor, which should be spikes, not gradients.
                if left in self.backward:
                    self.result.outers.append((column, row, Block(operation, rows, columns, True)))
                else:
                    self.result.outers.append((row, column, Block(operation, rows, columns)))
        return None

    def _times_matrix(
        self, operation: fx.Node, codes: Tensor, matrix: fx.Node, *, transposed: bool
    ) -> Tensor:
        total = self.result.hoisted[matrix].shape[0 if transposed else 1]
        # One product may compute several concatenated gates, each as wide as the layer.
        is_gates = total % self.size == 0 and operation not in self._input_gradient_terms()
        width = self.size if is_gates else total
        outputs = []
        for start in range(0, total, width):
            products = []
            for row, rows in self.layout.segments(codes):
                block = Block(matrix, rows, slice(start, start + width), transposed)
                products.append(node(Op.PRODUCT, (row,), width, len(self.result.matrices)))
                self.result.matrices.append(block)
            outputs.append(self.layout.codes(sum(products[1:], products[0])))
        return torch.cat(outputs, 1)

    def _input_gradient_terms(self) -> list[fx.Node]:
        gradient = self.trace.gradients.get(("input", "x"))
        terms = [] if gradient is None else [gradient]
        for term in terms:
            if term.op == "call_function" and name_of(term) == "add":
                terms += term.all_input_nodes
        return terms
