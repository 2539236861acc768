"""A compiled step: its schedule, and the work that PyTorch does before and after the kernels."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, fx

from .graphs import ancestors, as_function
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
        self.ones = {n for n, b in enumerate(lowered.matrices) if not isinstance(b, Block)}
        """The numbers of the matrices that hold only ones."""
        self.differentiable_signals = list(lowered.signal_gradients)
        self.sum_count, self.vector_count = len(lowered.sums), len(lowered.vectors)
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
        self._sum_terms = [_summing(*terms, device) for terms in lowered.sum_totals.values()]
        self._sum_shapes = [total.meta["val"].shape for total in lowered.sum_totals]
        blocks = [b for b in lowered.matrices if isinstance(b, Block)]
        self._whole = {b.source for b in blocks if _covers(b, lowered.hoisted[b.source])}
        self._whole |= {b.source for *_, b in lowered.outers if _covers(b, b.source.meta["val"])}
        """The matrices and totals that are a single block."""

        sources = [*self._vector_sources, *(block.source for block in blocks)]
        prologue, tensors = self._needed(sources), list(self._tensors.values())
        epilogue = [n for n in self._needed(self._gradients.values()) if n not in set(prologue)]
        read = {*sources, *self._gradients.values()}
        read.update(source for operation in epilogue for source in operation.all_input_nodes)
        self._hoisted = [n for n in dict.fromkeys((*tensors, *prologue)) if n in read]
        self._prologue = as_function(trace.module, tensors, prologue, self._hoisted)
        outers = dict.fromkeys(block.source for *_, block in lowered.outers)
        given = [*self._hoisted, *lowered.sum_totals, *outers]
        self._epilogue = as_function(trace.module, given, epilogue, self._gradients.values())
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


def _covers(block: Block, matrix: Tensor) -> bool:
    sizes = [part.stop - part.start for part in (block.rows, block.columns)]
    return sizes[0] * sizes[1] == matrix.numel()


def _summing(numbers: Tensor, columns: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return the function that adds up the accumulators' entries [elements, terms]."""
    count, first = len(numbers), int(numbers.flatten()[0])
    if (numbers == first).all() and torch.equal(columns, torch.arange(count)[:, None]):
        return lambda sums: sums[first, :count].clone()  # Two parameters may share this row.
    numbers, columns = numbers.to(device), columns.to(device)
    return lambda sums: sums[numbers, columns].sum(1)


class Binding:
    """The vectors and matrices that a program's kernels read in one call. See `Program.bind`."""

    def __init__(self, program: Program, tensors: Mapping[str, Tensor]) -> None:
        self.program = program
        hoisted = program._prologue(*(tensors[name].detach() for name in program._tensors))
        self._values = values = dict(zip(program._hoisted, hoisted, strict=True))
        device = program._vector_index.device
        flat = [values[s].flatten().to(device, torch.float32) for s in program._vector_sources]
        self.vectors = torch.cat(flat).take(program._vector_index) if flat else torch.empty(0, 0)
        """[vectors, program.widest]"""
        self.matrices = [
            self._matrix(b)
            if isinstance(b, Block)
            else torch.ones(b, dtype=torch.float32, device=device)
            for b in program._lowered.matrices
        ]
        """Each [in, out], with any strides."""

    def _matrix(self, block: Block) -> Tensor:
        matrix = self._values[block.source]
        matrix = matrix.T if block.transposed else matrix
        return matrix if block.source in self.program._whole else matrix[block.rows, block.columns]

    def gradients(self, sums: Tensor, outers: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the parameters' gradients by name, from the backward kernel's accumulators.

        `sums` is [program.sum_count, program.widest], and `outers` have `program.outer_shapes`.
        Both must be summed over all steps and samples. Unused parameters are left out.
        """
        program, totals = self.program, dict[fx.Node, Tensor]()
        for outer, (*_, block) in zip(outers, program._lowered.outers, strict=True):
            outer = outer.T if block.transposed else outer
            if block.source in program._whole:
                totals[block.source] = outer
                continue
            if block.source not in totals:
                totals[block.source] = outer.new_empty(block.source.meta["val"].shape)
            totals[block.source][block.rows, block.columns] = outer
        pairs = zip(program._sum_terms, program._sum_shapes, strict=True)
        summed = [add_up(sums).view(shape) for add_up, shape in pairs]
        found = program._epilogue(*self._values.values(), *summed, *totals.values())
        return dict(zip(program._gradients, found, strict=True))
