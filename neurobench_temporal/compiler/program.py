"""A compiled step: its schedule, and the work that PyTorch does before and after the kernels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .graphs import ancestors, evaluate
from .lowering import Block, Lowering
from .schedule import Schedule
from .trace import Trace


class Program(Schedule):
    """A layer's step, compiled for a backend to render as kernels. Get one from `compile_layer`.

    `forward` and `backward` are its two `Loop`s, over `buffers`. Neither depends on the batch
    size or on the values of float options, which are in `constants`. The backward loop fills
    `sum_count` accumulators of `widest` columns, and one for each of `outer_shapes`.
    """

    def __init__(self, trace: Trace, size: int, device: torch.device) -> None:
        self._lowered = lowered = Lowering(trace, size).lower()
        super().__init__(lowered)
        self.constants = lowered.constants
        self.signals = lowered.signals
        self.draws = lowered.draws
        self.differentiable_signals = list(lowered.signal_gradients)
        self.sum_count = len(lowered.sums)
        self.outer_shapes = [(left.width, right.width) for left, right, _ in lowered.outers]
        self.widest = max(buffer.width for buffer in self.buffers)

        self._tensors = {name: n for (role, name), n in trace.inputs.items() if role == "tensor"}
        self._gradients = {
            name: n for (role, name), n in trace.gradients.items() if role == "tensor"
        }
        self._vector_sources = list(dict.fromkeys(source for source, _ in lowered.vectors))
        sizes = torch.tensor([0, *(lowered.hoisted[s].numel() for s in self._vector_sources)])
        starts = dict(zip(self._vector_sources, sizes.cumsum(0), strict=False))
        self._vector_index = torch.zeros(len(lowered.vectors), self.widest, dtype=torch.int64)
        for row, (source, index) in zip(self._vector_index, lowered.vectors, strict=True):
            row[: len(index)] = starts[source] + index
        self._vector_index = self._vector_index.to(device)
        self._sum_terms = {
            total: (numbers.to(device), columns.to(device))
            for total, (numbers, columns) in lowered.sum_totals.items()
        }
        self._prologue = self._needed(
            [*self._vector_sources, *(b.source for b in lowered.matrices if isinstance(b, Block))]
        )
        prologue = set(self._prologue)
        self._epilogue = [n for n in self._needed(self._gradients.values()) if n not in prologue]
        self._module = trace.module  # Owns the graph's constant tensors.
        lowered.hoisted.clear()

    def _needed(self, roots: Iterable[fx.Node]) -> list[fx.Node]:
        """Return the operations that PyTorch must run to get `roots`, in order."""
        lowered = self._lowered
        totals = {*lowered.sum_totals, *(block.source for *_, block in lowered.outers)}
        needed = ancestors(roots, ends={*totals, *self._tensors.values()})
        return [n for n in (*lowered.hoisted, *lowered.finishing) if n in needed]

    def bind(self, tensors: Mapping[str, Tensor]) -> "Binding":
        """Compute the kernels' vectors and matrices from `layer_tensors(layer)`."""
        return Binding(self, tensors)


class Binding:
    """The vectors and matrices that a program's kernels read in one call. See `Program.bind`."""

    def __init__(self, program: Program, tensors: Mapping[str, Tensor]) -> None:
        self.program = program
        values: dict[fx.Node, Any] = {
            n: tensors[name].detach() for name, n in program._tensors.items()
        }
        for operation in program._prologue:
            values[operation] = evaluate(operation, values)
        self._values = values
        device = program._vector_index.device
        flat = [values[s].flatten().to(device, torch.float32) for s in program._vector_sources]
        self.vectors = torch.cat(flat)[program._vector_index] if flat else torch.empty(0, 0)
        """[vectors, program.widest]"""
        self.matrices = [
            (values[b.source].T if b.transposed else values[b.source])[b.rows, b.columns]
            if isinstance(b, Block)
            else torch.ones(b, dtype=torch.float32, device=device)
            for b in program._lowered.matrices
        ]
        """Each [in, out], with any strides."""

    def gradients(self, sums: Tensor, outers: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the parameters' gradients by name, from the backward kernel's accumulators.

        `sums` is [program.sum_count, program.widest], and `outers` have `program.outer_shapes`.
        Both must be summed over all steps and samples. Unused parameters are left out.
        """
        program, values = self.program, dict(self._values)
        for total, (numbers, columns) in program._sum_terms.items():
            values[total] = sums[numbers, columns].sum(1).view(total.meta["val"].shape)
        for outer, (*_, block) in zip(outers, program._lowered.outers, strict=True):
            if block.source not in values:
                values[block.source] = outer.new_empty(block.source.meta["val"].shape)
            values[block.source][block.rows, block.columns] = outer.T if block.transposed else outer
        for operation in program._epilogue:
            values[operation] = evaluate(operation, values)
        return {name: values[gradient] for name, gradient in program._gradients.items()}
