"""A decoder's part of a plan, where it reads the last layer at every step."""

from collections.abc import Sequence

from torch import Tensor

import neurobench_temporal as ntb

from . import commands, readout
from .frames import pad_rows, panels, transfer
from .operands import Lifetime
from .plan import Allocator, Command, Offset
from .products import add_outer, multiplier, outer_floats, outer_total, padded


class DecoderFrame:
    """A decoder's packed values and offsets in the workspace. It trains if `totals` is given."""

    def __init__(self, decoder: ntb.StepDecoder, totals: Allocator | None) -> None:
        weight, bias, decay = (tensor.detach() for tensor in decoder)
        self.classes, self.width = weight.shape
        self.bias, self.decay, self.matrix = pad_rows(bias), pad_rows(decay), panels(weight.T)
        self.crosses_time = decoder.decay.requires_grad or bool(decay.any())
        if totals is not None:
            self.backward_matrix = panels(weight)
            self.weight_total = totals.take(outer_floats(self.width, self.classes))
            self.bias_total, self.decay_total = (totals.take(len(self.bias)) for _ in range(2))

    def allocate(self, memory: Allocator, window: int, samples: int, lifetime: Lifetime) -> None:
        size, self.window = samples * padded(self.classes), window
        if lifetime == "page":
            self.product, self.logits = (memory.take((window + 1) * size) for _ in range(2))
        else:
            self.gradient, self.carried = memory.take(window * size), memory.take(size)

    def forward(self, features: Offset, page: int) -> Command:
        return readout.decode, self._arguments(features, self.matrix)._replace(page=page)

    def backward(self, features: Offset, feature_gradient: Offset) -> Command:
        return readout.decode_gradient, self._arguments(features, self.backward_matrix)._replace(
            carried=self.carried,
            crosses_time=self.crosses_time,
            gradient=self.gradient,
            feature_gradient=feature_gradient,
            weight_total=self.weight_total,
            bias_total=self.bias_total,
            decay_total=self.decay_total,
            multiply=multiplier(self.classes, self.width).address,
            add_outer=add_outer.address,
        )

    def write(self, logits: Tensor) -> Command:
        return commands.write_sequence, transfer(self.logits, self.classes, logits, ahead=1)

    def read_gradient(self, gradient: Tensor) -> Command:
        return commands.read_sequence, transfer(self.gradient, self.classes, gradient)

    def gradients(self, totals: Tensor) -> Sequence[Tensor]:
        """Return the gradients of the weight, the bias and the decay."""
        weight = outer_total(totals, self.weight_total, self.width, self.classes).T
        return weight, *(totals[n : n + self.classes] for n in (self.bias_total, self.decay_total))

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
            multiply=multiplier(self.width, self.classes).address,
        )
