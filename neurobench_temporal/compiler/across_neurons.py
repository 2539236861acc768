"""Lowers what combines the neurons of one sample: sums, order statistics, and the way back.

One number for each sample is a node of width 1. A sum over neurons is a product with a column of
ones, and handing a number to every neuron is a product with a row of ones, so both take the
schedule and the kernels of any product. The k-th largest value is the sum of that of rank k − 1.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .ir import Node, Op, Unsupported, node
from .layout import Layout


class AcrossNeurons:
    """Works on the codes of a layer with `size` neurons. `ones` numbers a matrix of that shape."""

    def __init__(self, layout: Layout, size: int, ones: Callable[[int, int], int]) -> None:
        self.layout, self.size, self.ones = layout, size, ones

    def _times_ones(self, row: Node, width: int) -> Node:
        return node(Op.PRODUCT, (row,), width, self.ones(row.width, width))

    def _each(self, terms: Tensor, rule: Callable[[list[Node]], Sequence[Node]]) -> Tensor:
        """Apply `rule` to the rows that make up each line of codes [n, terms]."""
        results = []
        for sample, rows in map(self.layout.whole_rows, terms):
            results.append(torch.cat([self.layout.codes(found)[sample] for found in rule(rows)]))
        return torch.stack(results)

    def total(self, terms: Tensor) -> Tensor:
        """Return the codes [n, 1] of the sums of codes [n, terms]."""

        def rule(rows: list[Node]) -> list[Node]:
            first, *rest = (self._times_ones(row, 1) for row in rows)
            return [sum(rest, first)]

        return self._each(terms, rule)

    def ranked(self, terms: Tensor, places: Sequence[int]) -> Tensor:
        """Return the codes [n, places] of the values at those places in descending order."""

        def rule(rows: list[Node]) -> list[Node]:
            row, *others = rows
            if others:
                raise Unsupported("it compares branches")
            rank = row.apply(Op.RANK)
            return [self._times_ones(rank.apply(Op.EQ, k).where(row, 0), 1) for k in places]

        return self._each(terms, rule)

    def broadcast(self, codes: Tensor, shape: Sequence[int]) -> Tensor:
        """Expand codes. A number for each sample becomes a row, if it is to meet every neuron."""
        codes = codes[(None,) * (len(shape) - codes.dim())]
        axes = [a for a, n in enumerate(shape) if codes.shape[a] < n == self.size]
        if axes and all(self.layout.node(code).width == 1 for code in codes.flatten()):
            rows = [
                self.layout.codes(self._times_ones(row, self.size))[sample]
                for sample, (row,) in map(self.layout.whole_rows, codes.reshape(-1, 1))
            ]
            others = codes.squeeze(axes[0]).shape
            codes = torch.stack(rows).view(*others, self.size).movedim(-1, axes[0])
        return codes.expand(*shape)
