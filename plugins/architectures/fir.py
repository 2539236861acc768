from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

import neurobench_temporal as ntb

from .ridge import PENALTIES, Ridge

_DECAY = 0.98
_DEVIATIONS_IN_RANGE = 4.0
_MOST_WEIGHTS = 2048
_MOST_VALUES = 1 << 25
_BLOCKS = 4
_FEWEST_NEURONS = 8
_NEURONS_A_FILTER = 4


class SigmaDelta(ntb.Neuron):
    """Integrate-and-fire without a leak: its spikes add up to its input, to within one."""

    name = "sigma-delta neuron"

    def build(self) -> None:
        self.level = nn.Buffer(torch.rand(self.size))

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        v = state.v - state.s.detach() + current
        return self.spike(v - self.level), ntb.State(v=v)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=0, acs=1 + rate)


class FIR(ntb.Architecture):
    """A linear forecast, solved by ridge regression and carried by integrate-and-fire neurons.

    Causal filters give the principal components of the forecast. Each drives a few neurons with
    staggered levels, whose spikes the leaky readout turns back into that component. If every input
    channel is forecast, each is forecast from its own past, and all share the filters.
    """

    name = "fir"
    citation = "After Zeng et al., AAAI 2023 (DLinear)"
    uses = ("surrogate",)
    training_keys: ClassVar[Mapping[str, Any]] = {
        "hidden": (512,),
        "lr": 1e-5,
        "readout": "last",
        "readout_decay": _DECAY,
    }
    takes_recurrent = False
    streams = solves = True

    def build(self, blueprint: ntb.Blueprint) -> None:
        (size,) = blueprint.hidden
        self.copies = blueprint.in_features if blueprint.forecasts_inputs else 1
        channels = blueprint.in_features // self.copies
        neurons = max(size // self.copies, _FEWEST_NEURONS)
        filters = min(blueprint.classes // self.copies, neurons // _NEURONS_A_FILTER)
        self.receptive_field = self.taps = max(1, min(blueprint.steps, _MOST_WEIGHTS // channels))
        self.filters = nn.Conv1d(channels, filters, self.taps + 1, bias=False)
        self.centre = nn.Buffer(torch.zeros(blueprint.in_features))
        self.source = nn.Buffer(torch.arange(neurons) % filters)
        """The filter that drives each neuron of a copy."""
        self.out_features = self.copies * neurons
        self.layer = blueprint.spiking_layer(self.out_features, neuron=SigmaDelta)

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        past, inner = state or (x.new_zeros(self.taps, *x.shape[1:]), None)
        seen = torch.cat([past, x - self.centre])
        drives = self.filters(self._by_copy(seen)).permute(2, 0, 1) + 0.5  # At rest, a rate of ½.
        currents = drives.contiguous().gather(2, self.source.expand(*drives.shape[:2], -1))
        spikes, inner = self.layer(currents.view(*x.shape[:2], -1), inner, lengths)
        return spikes, (seen[len(x) :], inner)

    def _by_copy(self, x: Tensor) -> Tensor:
        """From [T, B, features] to [B × copies, channels, T]."""
        return x.permute(1, 2, 0).reshape(-1, self.filters.in_channels, len(x))

    def solve(self, network: ntb.Network, batches: ntb.Batches) -> None:
        sequences = (x for batch in batches(False) for x in batch.sequences())
        means = [x.mean(0) for x in sequences]
        self.centre.copy_(torch.stack(means).mean(0))
        x, y, weights = self._examples(network.task, batches)
        penalty = _penalty(x, y, weights)
        # Inputs and targets are both centred, so the intercept is left out.
        slopes = Ridge(x, y, weights).solution(penalty)[0].float()
        forecasts = (x @ slopes).double()
        axes = torch.linalg.svd(forecasts, full_matrices=len(x) < y.shape[1]).Vh.float()
        axes = axes[: self.filters.out_channels]
        self._encode(network.decoder, x, axes @ slopes.T, axes)

    def _examples(self, task: ntb.Task, batches: ntb.Batches) -> tuple[Tensor, ...]:
        """Return the last steps, the targets and the weight of each sample and copy."""
        parts: list[tuple[Tensor, ...]] = []
        share = 1.0
        for batch in batches(False):
            sequences = batch._replace(inputs=batch.inputs - self.centre).sequences()
            ends = [functional.pad(x, (0, 0, self.taps - len(x), 0)) for x in sequences]
            y, weights = (
                values.unflatten(1, (-1, self.copies)).transpose(1, 2).flatten(0, 1)
                for values in task.target_objective.least_squares(batch.targets)
            )
            x = self._by_copy(torch.stack(ends, 1)).flatten(1)
            parts.append(_thinned((x, y, weights.mean(1) * (weights > 0).all(1)), share))
            if len(parts) * (x.numel() + y.numel()) * share > _MOST_VALUES:
                parts, share = [_thinned(part, 0.5) for part in parts], share / 2
        x, y, weights = map(torch.cat, zip(*parts, strict=True))
        if not weights.any():
            raise ntb.UserError(
                f"{self.name} learns from samples whose targets are all known, and there are none. "
                "Fill the gaps, or choose a neuron, as in --plugin adlif."
            )
        return x, y, weights

    def _encode(self, decoder: nn.Linear, x: Tensor, kernels: Tensor, axes: Tensor) -> None:
        """Set all weights so that the outputs come close to `x @ kernels.T @ axes`."""
        variances = (x @ kernels.T).square().mean(0)
        kernels = kernels.view(len(kernels), -1, self.taps)
        # These undo the readout's leaky integrator.
        drives = functional.pad(kernels, (1, 0)) - _DECAY * functional.pad(kernels, (0, 1))
        drives /= 1 - _DECAY
        deviations = (x @ drives[..., 1:].flatten(1).T).square().mean(0).sqrt()
        spans = (2 * _DEVIATIONS_IN_RANGE * deviations).clamp(min=1e-12)
        counts, trust = _allot(variances, (1 - _DECAY) * spans, len(self.source))
        source = torch.repeat_interleave(counts)
        place = torch.arange(len(source)) - (counts.cumsum(0) - counts)[source]
        self.source.copy_(source)
        self.filters.weight.copy_(drives / spans[:, None, None])
        self.layer.neuron.level.copy_(((place + 0.5) / counts[source]).repeat(self.copies))

        weight = (axes.T * spans * trust)[:, source] / counts[source]
        apart = torch.einsum("on,cd->ocdn", weight, torch.eye(self.copies))
        decoder.weight.copy_(apart.reshape(decoder.weight.shape))
        decoder.bias.copy_((-weight.sum(1) / 2).repeat_interleave(self.copies))


def _penalty(x: Tensor, y: Tensor, weights: Tensor) -> float:
    """Cross-validate on blocks of time. Windows overlap, so leave-one-out would be too kind."""
    blocks, errors = torch.arange(len(x)) * _BLOCKS // len(x), torch.zeros(len(PENALTIES))
    for block in range(_BLOCKS):
        out = blocks == block
        ridge, held = Ridge(x[~out], y[~out], weights[~out]), x[out]
        for n, penalty in enumerate(PENALTIES):
            slopes = ridge.solution(penalty * len(x))[0].float()
            errors[n] += weights[out] @ (held @ slopes - y[out]).square().sum(1)
    return PENALTIES[int(errors.argmin())] * len(x)


def _thinned(tensors: tuple[Tensor, ...], share: float) -> tuple[Tensor, ...]:
    kept = torch.rand(len(tensors[0])) < share
    return tuple(tensor.cpu()[kept] for tensor in tensors)


def _allot(variances: Tensor, steps: Tensor, neurons: int) -> tuple[Tensor, Tensor]:
    """Share neurons among components for the least error. Also return the Wiener gain of each.

    One spike is worth `steps`, and m neurons round a component to 1 / m of that.
    """
    numbers = torch.arange(neurons + 1)[:, None]
    signal = variances * numbers**2
    gains = signal / (signal + steps**2 / 12)
    counts = torch.zeros(len(steps), dtype=torch.long)
    while (left := neurons - int(counts.sum())) > 0:
        more = numbers - counts  # A component may only pay from its second or third neuron on.
        saved = variances * (gains - gains.gather(0, counts[None])) / more
        counts[saved.where((more > 0) & (more <= left), -1).amax(0).argmax()] += 1
    return counts, gains.gather(0, counts[None])[0]


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(FIR)
