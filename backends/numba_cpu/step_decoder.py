"""A decoder's part of a plan, where it reads the last layer at every step."""

from collections.abc import Sequence

from torch import Tensor

import neurobench_temporal as ntb

from . import commands, readout
from .frames import pad_rows, panels, transfer
from .plan import Allocator, Command, Offset
from .products import add_outer, multiply, padded


class DecoderFrame:
    """A decoder's packed values and offsets in the workspace. It trains if `totals` is given."""

    def __init__(self, decoder: ntb.StepDecoder, totals: Allocator | None) -> None:
        weight, bias, decay = (tensor.detach() for tensor in decoder)
        self.classes, self.width = weight.shape
        self.bias, self.decay, self.matrix = pad_rows(bias), pad_rows(decay), panels(weight.T)
        self.crosses_time = decoder.decay.requires_grad or bool(decay.any())
        if totals is not None:
            self.backward_matrix = panels(weight)
            # The gradients of the weights, and then one row each for the bias and the decay.
            self.totals = totals.take((self.width + 2) * padded(self.classes))

    def allocate(self, memory: Allocator, window: int, samples: int) -> None:
        size, self.window = (window + 1) * samples * padded(self.classes), window
        self.product, self.logits, self.gradient = (memory.take(size) for _ in range(3))

    def forward(self, features: Offset) -> Command:
        return readout.decode, self._arguments(features, self.matrix)

    def backward(self, features: Offset, feature_gradient: Offset) -> Command:
        row = padded(self.classes)
        return readout.decode_gradient, self._arguments(features, self.backward_matrix)._replace(
            gradient=self.gradient,
            feature_gradient=feature_gradient,
            weight_total=self.totals,
            bias_total=self.totals.plus(self.width * row),
            decay_total=self.totals.plus((self.width + 1) * row),
            add_outer=add_outer.address,
        )

    def write(self, logits: Tensor) -> Command:
        return commands.write_sequence, transfer(self.logits, self.classes, logits, ahead=1)

    def read_gradient(self, gradient: Tensor) -> Command:
        return commands.read_sequence, transfer(self.gradient, self.classes, gradient)

    def gradients(self, totals: Tensor) -> Sequence[Tensor]:
        """Return the gradients of the weight, the bias and the decay."""
        shape = (self.width + 2, self.classes)
        rows = totals.as_strided(shape, (padded(self.classes), 1), self.totals)
        return rows[:-2].T, rows[-2], rows[-1]

    def _arguments(self, features: Offset, matrix: Tensor) -> readout.Decoding:
        return readout.Decoding(
            features=features,
            width=self.width,
            classes=self.classes,
            window=self.window,
            matrix=matrix.data_ptr(),
            bias=self.bias.data_ptr(),
            decay=self.decay.data_ptr(),
            product=self.product,
            logits=self.logits,
            multiply=multiply.address,
        )
