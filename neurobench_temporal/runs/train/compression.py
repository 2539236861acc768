"""Training with quantised and pruned synapses.

The network holds the rounded weights as ordinary parameters, so kernels, checkpoints and exports
need to know nothing. What rounding took off is kept here, and is added back for each step of the
optimiser. That is the straight-through estimator.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...base.memory import FLOAT_BITS
from ...network.network import Network
from ...network.weights import Weights, synaptic_weights
from ..config.keys import RunKeys

_CLIPS = [n / 20 for n in range(20, 0, -1)]
"""The places that are tried for the highest level, as shares of the largest weight."""


def pruning_epochs(keys: RunKeys) -> int:
    """How many epochs pass before the network has the run's sparsity."""
    return keys.epochs // 2 if keys.sparsity else 0


def sparsity_after(keys: RunKeys, done: int) -> float:
    """The share of pruned synapses after `done` epochs: Zhu and Gupta's cubic schedule."""
    ramp = pruning_epochs(keys)
    return keys.sparsity * (1 - (1 - done / ramp) ** 3 if done < ramp else 1)


class Compressor:
    """Keeps a network's weights rounded and pruned while an optimiser trains them."""

    def __init__(self, network: Network, keys: RunKeys, optimizer: torch.optim.Optimizer) -> None:
        self.keys = keys
        is_asked = keys.weight_bits < FLOAT_BITS or keys.sparsity
        found = synaptic_weights(network) if is_asked else []
        self.tensors = [_Compressed(weights, keys.weight_bits) for weights in found]
        if self.tensors:
            optimizer.register_step_pre_hook(lambda *_: self._release())
            optimizer.register_step_post_hook(lambda *_: self._compress())

    @property
    def remainders(self) -> list[Tensor]:
        """What rounding has taken off each tensor. Resuming needs no other state."""
        return [tensor.remainder for tensor in self.tensors]

    @torch.no_grad()
    def restore(self, remainders: Sequence[Tensor]) -> None:
        for own, stored in zip(self.remainders, remainders, strict=True):
            own.copy_(stored)

    @torch.no_grad()
    def start_epoch(self, done: int) -> None:
        """Prune as far as the schedule has come, and choose each tensor's levels."""
        self._release()
        if self.keys.sparsity:
            self._prune(sparsity_after(self.keys, done))
        for tensor in self.tensors:
            tensor.choose_clip()
        self._compress()

    def end_epoch(self) -> None:
        """Take in what a rule has changed without the optimiser."""
        self._release()
        self._compress()

    def _prune(self, share: float) -> None:
        scores = [tensor.scores() for tensor in self.tensors]
        places = sum(len(own) for own in scores)
        synapses = sum(int(tensor.weights.exists.sum()) for tensor in self.tensors)
        best = torch.cat(scores).argsort(descending=True, stable=True)
        kept = torch.zeros(places, dtype=torch.bool)
        kept[best[: int(round((1 - share) * synapses, 6))]] = True
        for tensor, own in zip(self.tensors, kept.split(list(map(len, scores))), strict=True):
            tensor.kept.copy_(own.view_as(tensor.kept) | tensor.indispensable().cpu())

    @torch.no_grad()
    def _release(self) -> None:
        for tensor in self.tensors:
            tensor.release()

    @torch.no_grad()
    def _compress(self) -> None:
        for tensor in self.tensors:
            tensor.compress()


class _Compressed:
    """One tensor of weights. Its levels are whole multiples of one scale, symmetric around 0."""

    def __init__(self, weights: Weights, bits: int) -> None:
        self.weights, self.values = weights, weights.values
        self.highest = 2 ** (bits - 1) - 1 if bits < FLOAT_BITS else None
        self.kept, self.clip = weights.exists.clone(), _CLIPS[0]
        self.remainder = torch.zeros_like(self.values)

    def release(self) -> None:
        if self.highest:
            self.values.add_(self.remainder)

    def compress(self) -> None:
        self.values.mul_(self.kept)
        if self.highest:
            rounded = self._rounded(self.values, self.clip)
            torch.sub(self.values, rounded, out=self.remainder)
            self.values.copy_(rounded)

    def choose_clip(self) -> None:
        """Place the highest level where rounding has the least squared error."""
        if self.highest:
            exact = self.values * self.kept
            errors = [(self._rounded(exact, clip) - exact).square().sum() for clip in _CLIPS]
            self.clip = _CLIPS[int(torch.stack(errors).argmin())]

    def _rounded(self, exact: Tensor, clip: float) -> Tensor:
        assert self.highest
        scale = (exact.abs().max() * (clip / self.highest)).clamp_(min=torch.finfo().tiny)
        levels = (exact / scale).round_().clamp_(-self.highest, self.highest)
        if self.weights.is_normed:
            levels = levels.where((levels != 0) | ~_largest_in_rows(exact), exact.sign())
        return levels.mul_(scale)

    def indispensable(self) -> Tensor:
        """Where pruning must stop: at the largest weight of each normed row."""
        return _largest_in_rows(self.values) & self.weights.is_normed

    def scores(self) -> Tensor:
        """Each weight's square, as a share of those that are at least as large in its tensor.

        This is LAMP (Lee et al., ICLR 2021). It compares tensors of any scale, and spares the
        small ones.
        """
        exists = self.weights.exists.flatten().cpu()
        squares = self.values.flatten().cpu().double().square() * exists
        falling, order = squares.sort(descending=True, stable=True)
        shares = (falling / falling.cumsum(0)).nan_to_num()
        scores = torch.empty_like(shares).scatter_(0, order, shares).masked_fill(~exists, -1)
        return scores.masked_fill(self.indispensable().flatten().cpu(), 2)


def _largest_in_rows(values: Tensor) -> Tensor:
    rows = values.reshape(len(values), -1).abs()
    largest = torch.zeros_like(rows, dtype=torch.bool).scatter_(1, rows.argmax(1, True), True)
    return largest.view(values.shape)
