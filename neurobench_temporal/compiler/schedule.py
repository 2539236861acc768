"""Orders nodes into the passes of a time loop, and decides which values are stored.

A matrix product needs a whole row before it can start, so products cut the step into passes. Those
that the recurrence does not wait for run once for all steps, before or after the loop. Only state,
products and values that cross from one pass to another are stored; the backward loop computes
everything else again.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .gates import find_gate, own_products
from .ir import ACROSS_COLUMNS, Field, Node, Op, in_order, leaf
from .lowering import Lowered

_BEFORE, _INSIDE, _AFTER = range(3)
_IMMEDIATE = (Op.LITERAL, Op.CONSTANT, Op.VECTOR, Op.SIGNAL, Op.TIME)


@dataclass(eq=False)
class Buffer:
    """Memory [step, sample, width] that passes read or write. A state has one extra step.

    `role` is "input", "state", "input_gradient", "state_gradient" or "output_gradient", or
    "product" or "row" for an intermediate value.
    """

    role: str
    width: int
    field: Field | None = None
    kept: bool = True
    """False if only two steps are alive at a time, so that step t may use row t mod 2."""
    lasting: bool = True
    """False if nothing reads it after the loop that writes it has ended."""


class Place(NamedTuple):
    """The row of a buffer that a pass reads or writes at time step t: row `t + ahead`."""

    buffer: Buffer
    ahead: int = 0


@dataclass
class Pointwise:
    """A pass that evaluates nodes for each sample and each of `width` columns."""

    width: int
    nodes: list[Node]
    """In the order of evaluation. Those in `loads` are read, not computed."""
    loads: dict[Node, Place]
    stores: list[tuple[Node, Place]]
    sums: list[tuple[Node, int | Field]]
    """Each node is added to the accumulator with that number, or to that signal's gradient."""
    optional: bool = False
    gate: Node | None = None
    """Where this is 0, the gradient of the step's output has no effect. It follows from `nodes`."""


@dataclass
class Product:
    """A pass that computes `out = left @ Binding.matrices[matrix]`."""

    out: Place
    left: Place
    matrix: int
    optional: bool = False
    gradient_of: Literal["input", "spikes"] | None = None
    """Set if `out` only serves the same columns of the gradient of the input, or of the state s."""


@dataclass
class Outer:
    """A pass that adds `left.T @ right`, over all steps and samples, to accumulator `total`."""

    total: int
    left: Place
    right: Place
    optional: bool = False


@dataclass
class Delay:
    """A pass that pushes `left` into a ring buffer, and sets `out` to Σ_k taps[k] · entry k.

    Entry k is the row pushed k steps ago, or 0 before the first. The taps are those of the call.
    In the backward loop it also adds `sent` · entry k to the gradient of taps[k].
    """

    out: Place
    left: Place
    sent: Place | None = None
    optional: bool = False


@dataclass
class Rank:
    """A pass that sets `out` to the place of each value of `left` in its row, from 0.

    NaN comes first, then larger values before smaller, and equal ones in the order of columns.
    """

    out: Place
    left: Place
    optional: bool = False


Pass = Pointwise | Product | Outer | Delay | Rank
"""One unit of work in a `Loop`. It is `optional` if only the input's gradient needs it."""


@dataclass
class Loop:
    """The passes of the forward or the backward direction, in order.

    Each pass of `before` and `after` covers all time steps at once. Those `inside` run together,
    one time step after another.
    """

    before: list[Pass] = field(default_factory=list)
    inside: list[Pass] = field(default_factory=list)
    after: list[Pass] = field(default_factory=list)

    @property
    def passes(self) -> list[Pass]:
        return [*self.before, *self.inside, *self.after]


def places(step: Pass) -> list[Place]:
    if isinstance(step, Pointwise):
        return [*step.loads.values(), *(place for _, place in step.stores)]
    if isinstance(step, Delay) and step.sent:
        return [step.out, step.left, step.sent]
    return [step.left, step.right] if isinstance(step, Outer) else [step.out, step.left]


class Schedule:
    """The forward and the backward loop of a layer, and the buffers that they share."""

    def __init__(self, lowered: Lowered) -> None:
        self.states = {f: Buffer("state", f.width, f) for f in lowered.next_state}
        self.state_gradients = {f: Buffer("state_gradient", f.width, f) for f in self.states}
        self.output = next(Place(b, 1) for f, b in self.states.items() if f.name == "s")
        self.inputs = {f: Buffer("input", f.width, f) for f in lowered.inputs}
        self.input_gradients = {f: Buffer("input_gradient", f.width, f) for f in self.inputs}
        self.output_gradient = Buffer("output_gradient", self.output.buffer.width)
        self.recorded = {f: self.states[f] for f in lowered.recorded}
        self.recorded_gradients = {f: Buffer("output_gradient", f.width, f) for f in self.recorded}

        homes = {leaf(Op.STATE, f.width, f): Place(b) for f, b in self.states.items()}
        homes |= {leaf(Op.INPUT, f.width, f): Place(b) for f, b in self.inputs.items()}
        carried = [(value, Place(self.states[f], 1)) for f, value in lowered.next_state.items()]
        self.forward = _LoopBuilder(homes, Op.STATE, carried).build()

        homes[leaf(Op.OUTPUT_GRADIENT, self.output_gradient.width)] = Place(self.output_gradient)
        for f, buffer in self.recorded_gradients.items():
            homes[leaf(Op.OUTPUT_GRADIENT, f.width, f)] = Place(buffer)
        carried = []
        for f, buffer in self.state_gradients.items():
            incoming = leaf(Op.STATE_GRADIENT, f.width, f)
            homes[incoming] = Place(buffer, 1)
            carried.append((lowered.state_gradients.get(f, incoming.like(0)), Place(buffer)))
        sums: list[tuple[Node, int | Field]] = [*lowered.sums.items()]
        sums += [(value, f) for f, value in lowered.signal_gradients.items()]
        outers = [(left, right) for left, right, _ in lowered.outers]
        optional = [
            (lowered.input_gradients.get(f, leaf(Op.LITERAL, f.width, 0.0)), Place(buffer))
            for f, buffer in self.input_gradients.items()
        ]
        builder = _LoopBuilder(homes, Op.STATE_GRADIENT, carried, optional, sums, outers)
        self.backward = builder.build()
        self._mark_gates(builder, [*carried, *optional])

        self.crosses_time = not all(value.equals(0) for value, _ in carried)
        """Whether any gradient passes from a step to the one before."""
        self.buffers = self._collect_buffers()

    def _mark_gates(self, builder: "_LoopBuilder", stores: list[tuple[Node, Place]]) -> None:
        spikes = self.output.buffer.field
        assert spikes is not None
        kept = [*(value for value, _ in builder.sums), *builder.factors]
        for value, place in stores:
            if place.buffer.role == "input_gradient" or place.buffer.field == spikes:
                others = [*kept, *(other for other, where in stores if where != place)]
                outs = {builder.homes[n] for n in own_products(value, others, builder.known)}
                for step in self.backward.passes:
                    if isinstance(step, Product) and step.out in outs:
                        is_input = place.buffer.role == "input_gradient"
                        step.gradient_of = "input" if is_input else "spikes"
        gradients = (
            leaf(Op.OUTPUT_GRADIENT, spikes.width),
            leaf(Op.STATE_GRADIENT, spikes.width, spikes),
        )
        gate = find_gate(gradients, [*kept, *(value for value, _ in stores)])
        for step in self.forward.inside if gate else ():
            if gate and isinstance(step, Pointwise) and step.width == gate.width:
                added = set(in_order([gate], step.nodes)).difference(step.nodes)
                if all(
                    n.op in _IMMEDIATE or (n.args and n.op not in ACROSS_COLUMNS) for n in added
                ):
                    step.gate = gate
                    return

    def _collect_buffers(self) -> list[Buffer]:
        def used(passes: Iterable[Pass]) -> dict[Buffer, None]:
            return {place.buffer: None for step in passes for place in places(step)}

        edges = [*self.inputs.values(), *self.input_gradients.values()]
        edges += [self.output_gradient, self.output.buffer]
        edges += [*self.recorded.values(), *self.recorded_gradients.values()]
        forward, backward = used(self.forward.passes), used(self.backward.passes)
        outside = used(
            p for loop in (self.forward, self.backward) for p in loop.before + loop.after
        )
        buffers = list(dict.fromkeys((*edges, *forward, *backward)))
        for buffer in buffers:
            shared = buffer in edges or (buffer in forward and buffer in backward)
            buffer.lasting = shared or buffer.role == "state"
            buffer.kept = shared or buffer in outside
        return buffers


Stage = tuple[int, int]
"""A phase, and the number of products that come first within it."""


class _LoopBuilder:
    """Schedules one direction. `homes` maps each stored value to its place, and is extended."""

    def __init__(
        self,
        homes: dict[Node, Place],
        carried_op: Op,
        carried: Sequence[tuple[Node, Place]],
        optional: Sequence[tuple[Node, Place]] = (),
        sums: Sequence[tuple[Node, int | Field]] = (),
        outers: Sequence[tuple[Node, Node]] = (),
    ) -> None:
        self.homes, self.known = homes, set(homes)
        self.carried_op, self.sums, self.outers = carried_op, sums, outers
        self.stores = [*carried, *optional]
        self.factors = [factor for pair in outers for factor in pair]
        self.recurrence = set(in_order((value for value, _ in carried), self.known))
        required = [value for value, _ in (*carried, *sums)] + self.factors
        self.required = set(in_order(required, self.known))
        self.nodes = in_order([*required, *(value for value, _ in optional)], self.known)
        self.products = [n for n in self.nodes if n.op in ACROSS_COLUMNS and n not in self.known]
        self.optional_places = {place for _, place in optional}

    def build(self) -> Loop:
        ready = self._earliest()
        stages = self._latest(ready)
        self._find_homes(stages)
        loop = Loop()
        phases = (loop.before, loop.inside, loop.after)
        rows: dict[tuple[Stage, int], Pointwise] = {}

        def pass_of(value: Node) -> Pointwise:
            key = (stages.get(value) or max(ready[value], (_INSIDE, 0)), value.width)
            return rows.setdefault(key, Pointwise(value.width, [], {}, [], []))

        for value, place in self.stores:
            pass_of(value).stores.append((value, place))
        for value, target in self.sums:
            pass_of(value).sums.append((value, target))
        for stage in sorted({key[0] for key in rows} | {ready[n] for n in self.products}):
            phases[stage[0]].extend(self._own_pass(n) for n in self.products if ready[n] == stage)
            for (found, _), step in rows.items():
                if found == stage:
                    self._fill(step, {n for n in self.homes if stages.get(n) != stage})
                    phases[stage[0]].append(step)
        loop.after += [
            Outer(number, self.homes[left], self.homes[right])
            for number, (left, right) in enumerate(self.outers)
        ]
        return loop

    def _own_pass(self, value: Node) -> Pass:
        out, left, *others = (self.homes[n] for n in (value, *value.args))
        if value.op == Op.DELAY:
            return Delay(out, left, others[0] if others else None)
        if value.op == Op.RANK:
            return Rank(out, left)
        return Product(out, left, value.key, value not in self.required)

    def _earliest(self) -> dict[Node, Stage]:
        """Return the first stage at which each node's arguments are available."""
        ready: dict[Node, Stage] = {}
        for value in self.nodes:
            if value in self.known or not value.args:
                ready[value] = (_INSIDE if value.op == self.carried_op else _BEFORE, 0)
                continue
            phase, depth = max(ready[arg] for arg in value.args)
            if value.op == Op.DELAY:
                phase, depth = max((phase, depth + 1), (_INSIDE, 1))
            elif value.op in ACROSS_COLUMNS:
                waits = phase == _INSIDE and value not in self.recurrence
                phase, depth = (_AFTER, 1) if waits else (phase, depth + 1)
            ready[value] = (phase, depth)
        return ready

    def _latest(self, ready: Mapping[Node, Stage]) -> dict[Node, Stage]:
        """Return each pointwise node's stage: that of its first reader, so that few are stored."""
        deadlines: dict[Node, list[Stage]] = defaultdict(list)
        for value in (*(value for value, _ in (*self.stores, *self.sums)), *self.factors):
            deadlines[value].append(max(ready[value], (_INSIDE, 0)))
        stages = {}
        for value in reversed(self.nodes):
            if value in self.known:
                continue
            if value.op in ACROSS_COLUMNS:
                left = value.args[0]
                deadlines[left].append(max(ready[left], (min(ready[value][0], _INSIDE), 0)))
                continue
            stages[value] = min(deadlines[value])
            for arg in value.args:
                deadlines[arg].append(stages[value])
        return stages

    def _find_homes(self, stages: Mapping[Node, Stage]) -> None:
        for value in self.products:
            direct = [p for v, p in self.stores if v is value and p in self.optional_places]
            self.homes[value] = direct[0] if direct else Place(Buffer("product", value.width))
            if direct:
                self.stores.remove((value, direct[0]))
        crossing = [
            arg
            for value, stage in stages.items()
            for arg in value.args
            if stages.get(arg, stage) != stage and arg.op not in _IMMEDIATE
        ]
        for value, place in self.stores:
            self.homes.setdefault(value, place)
        for value in (*(product.args[0] for product in self.products), *self.factors, *crossing):
            if value not in self.homes:
                self.homes[value] = Place(Buffer("row", value.width))
                self.stores.append((value, self.homes[value]))

    def _fill(self, step: Pointwise, elsewhere: set[Node]) -> None:
        stored = {value for value in elsewhere if value.op not in _IMMEDIATE}
        step.nodes = in_order((value for value, _ in (*step.stores, *step.sums)), stored)
        step.loads = {value: self.homes[value] for value in step.nodes if value in stored}
        step.optional = not step.sums and all(
            value not in self.required or (place in self.optional_places and value in stored)
            for value, place in step.stores
        )
