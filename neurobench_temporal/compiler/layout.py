"""Tracks which node, sample and column each element of a traced tensor holds.

A tensor with a batch axis is followed as a tensor of integer codes of the same shape. A code names
a node, a sample and a column. PyTorch's own views, slices and concatenations rearrange the codes,
so they need no rules, and any operation that mixes samples or neurons shows in the codes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .ir import Node, Unsupported

_COLUMNS = 1 << 28
_POSITIONS = 1 << 32


class Layout:
    """Numbers the nodes of a trace with `batch` samples, and reads tensors of codes."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self._numbers: dict[Node, int] = {}
        self._nodes: list[Node] = []

    def _grid(self, width: int) -> Tensor:
        return torch.arange(self.batch)[:, None] * _COLUMNS + torch.arange(width)

    def codes(self, node: Node) -> Tensor:
        """Return the codes [B, width] of a node. No code is 0."""
        if node not in self._numbers:
            self._nodes.append(node)
            self._numbers[node] = len(self._nodes)
        return self._numbers[node] * _POSITIONS + self._grid(node.width)

    def node(self, code: Tensor) -> Node:
        return self._nodes[int(code) // _POSITIONS - 1]

    def segments(self, codes: Tensor) -> list[tuple[Node, slice]]:
        """Return the nodes that are concatenated in codes [B, columns], each with its columns."""
        found, start = [], 0
        while start < codes.shape[1]:
            node = self.node(codes[0, start])
            columns = slice(start, start + node.width)
            if not torch.equal(codes[:, columns], self.codes(node)):
                raise Unsupported("it reorders neurons or samples")
            found.append((node, columns))
            start = columns.stop
        return found

    def whole(self, codes: Tensor) -> Node:
        """Return the single node that codes [B, width] hold."""
        (node, _), *others = self.segments(codes)
        if others:
            raise Unsupported("it joins rows of neurons into a longer one")
        return node

    def aligned(self, operands: Sequence[Tensor]) -> Iterator[tuple[Tensor, list[Node]]]:
        """Split flat operands into rows. Yield each row's indices [B, width] and operand nodes."""
        codes = torch.stack(list(operands)).numpy()
        numbers, positions = np.divmod(codes, _POSITIONS)
        if (positions != positions[0]).any():
            raise Unsupported("it mixes different neurons or samples")
        order = np.lexsort((positions[0], *numbers))
        changes = (np.diff(numbers[:, order]) != 0).any(0)
        for members in np.split(order, changes.nonzero()[0] + 1):
            nodes = [self.node(operand[members[0]]) for operand in operands]
            grid = self._grid(nodes[0].width).numpy()
            # A row that was broadcast over branches occurs once for each branch.
            copies, extra = divmod(len(members), grid.size)
            if extra or (positions[0, members] != grid.repeat(copies)).any():
                raise Unsupported("it works on part of a layer")
            for copy in range(copies):
                yield torch.from_numpy(members[copy::copies].reshape(grid.shape)), nodes

    def same_position(self, codes: Tensor) -> bool:
        """Whether each row of codes [n, terms] belongs to one sample and neuron."""
        return bool((codes % _POSITIONS == codes[:, :1] % _POSITIONS).all())

    def same_sample(self, codes: Tensor) -> bool:
        """Whether each row of codes [n, terms] belongs to one sample."""
        samples = codes % _POSITIONS // _COLUMNS
        return bool((samples == samples[:, :1]).all())

    def whole_rows(self, codes: Tensor) -> tuple[int, list[Node]]:
        """Return the sample and the nodes whose rows make up codes [terms], in any order."""
        sample = int(codes[0] % _POSITIONS // _COLUMNS)
        numbers, counts = (codes // _POSITIONS).unique(return_counts=True)
        found = [self.node(number * _POSITIONS) for number in numbers]
        nodes = [n for n, c in zip(found, counts, strict=True) for _ in range(-(-c // n.width))]
        expected = torch.cat([self.codes(node)[sample] for node in nodes])
        if not torch.equal(codes.sort().values, expected.sort().values):
            raise Unsupported("it works on part of a layer, or on several samples")
        return sample, nodes

    def over_batch(self, codes: Tensor) -> tuple[list[Node], Tensor, Tensor]:
        """Read codes [n, terms] as n sums that treat all samples alike.

        Returns the nodes and, for one sample's terms, the index of each one's node and its column.
        """
        samples = codes % _POSITIONS // _COLUMNS
        terms = []
        for sample in range(self.batch):
            chosen = samples == sample
            if (chosen.sum(1) * self.batch != codes.shape[1]).any():
                raise Unsupported("it sums over some of the samples")
            terms.append(codes[chosen].view(len(codes), -1) - sample * _COLUMNS)
        if not all(torch.equal(terms[0], other) for other in terms):
            raise Unsupported("it treats samples differently")
        numbers, index = (terms[0] // _POSITIONS).unique(return_inverse=True)
        return [self.node(n * _POSITIONS) for n in numbers], index, terms[0] % _COLUMNS
