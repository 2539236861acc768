"""Keeps the gradient of an unused state variable at zero.

Autograd skips a result that no loss reads. A kernel runs its backward step with a gradient of zero
instead, which gives NaN where the derivative is not finite, as that of `sqrt` is at 0.

What the output's gradient reaches is not guarded: a loss nearly always reads the output, and the
guard would slow down every smooth surrogate.
"""

from collections.abc import Iterable

from .ir import Node, Op

_FINITE_IF_ARGUMENTS_ARE = {Op.ADD, Op.SUB, Op.MUL, Op.WHERE, Op.ABSOLUTE, Op.PRODUCT, Op.DELAY}


def _includes_output(sources: Iterable[Node]) -> bool:
    return any(source.op == Op.OUTPUT_GRADIENT for source in sources)


class ZeroGradients:
    """Guards the values of a backward step. It must be shown all values, arguments first."""

    def __init__(self) -> None:
        self.finite: dict[Node, bool] = {}
        """Whether a value is taken to be finite while all incoming gradients are zero."""
        self._sources: dict[Node, dict[Node, None]] = {}

    def guarded(self, value: Node) -> Node:
        """Return `value`, with 0 for NaN wherever all gradients that it derives from are 0."""
        sources = self._gradient_sources(value)
        if self._is_finite(value) or not sources or _includes_output(sources):
            return value
        sizes = [source.apply(Op.ABSOLUTE) for source in sources]
        value = sum(sizes[1:], sizes[0]).where(value, value.apply(Op.NE, value).where(0, value))
        self.finite[value] = True
        return value

    def _is_finite(self, value: Node) -> bool:
        if value not in self.finite:
            by_number = value.op == Op.DIV and value.args[1].op in (Op.LITERAL, Op.CONSTANT)
            if by_number or value.op in _FINITE_IF_ARGUMENTS_ARE:
                self.finite[value] = all(map(self._is_finite, value.args))
            else:
                self.finite[value] = not value.args or value.is_comparison
        return self.finite[value]

    def _gradient_sources(self, value: Node) -> dict[Node, None]:
        """The incoming gradients, and matrix products of them, that `value` is computed from."""
        if value not in self._sources:
            found = {s: None for arg in value.args for s in self._gradient_sources(arg)}
            is_leaf = value.op in (Op.STATE_GRADIENT, Op.OUTPUT_GRADIENT)
            is_product = value.op == Op.PRODUCT and found and not _includes_output(found)
            self._sources[value] = {value: None} if is_leaf or is_product else found
        return self._sources[value]
