import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

import neurobench_temporal as ntb

from ..neurons.bandpass import Bandpass
from .relevance import group_scales
from .ridge import PENALTIES, Ridge, centred, strongest_features

_CHOOSING_SAMPLES, _CHOOSING_STEPS, _CHOOSING_VALUES = 2048, 1 << 20, 1 << 26
_SOLVING_SAMPLES = 1 << 16
_CALIBRATING_STEPS = 4096
_LEAST_CHOOSING_PENALTY = 0.1
_DEVIATION_FLOOR = 0.3
_WEIGHING_SAMPLES, _BANDS = 768, 4
# Slow neurons resemble each other, and timed ones miss what moves, so both start with less weight.
_POWER_OF_FREQUENCY, _TIMED_SCALE, _LATE_SCALE = 0.15, 0.5, 0.15
_PENALTIES_FOR_LOGITS = [penalty for penalty in PENALTIES if penalty <= 1]
"""With one sample of a class, leave-one-out would take the largest, which blurs all classes."""
_LOGIT_SCALES = torch.logspace(0, 1.5, 16).tolist()


class Bank(ntb.Architecture):
    """One layer of `bandpass` neurons, chosen from many random ones, with a ridge readout.

    Each candidate listens to a few channels, and takes its level from one training sample. The
    data decide how much each band of frequencies counts, and how much the timed neurons do. Ridge
    regression on the firing rates weeds the candidates out, and then gives the decoder.
    """

    name = "bank"
    citation = "After Dempster et al., KDD 2021 (MiniRocket), and Uribarri et al. 2024"
    uses = ("neuron", "surrogate", "rule")
    default_methods: ClassVar[Mapping[str, str]] = {"neuron": Bandpass.name}
    default_options: ClassVar[Mapping[str, Any]] = {"bandpass.timed_share": 0.4}
    training_keys: ClassVar[Mapping[str, Any]] = {
        "hidden": (512,),
        "lr": 1e-3,
        "readout": "mean",
        "readout_decay": 0.0,
    }
    takes_recurrent = False
    streams = solves = True

    draws: int = ntb.option(8, "Candidates for each neuron", ge=1, le=64)

    @classmethod
    def check(cls, neuron: type[ntb.Neuron] | None, recurrent: bool) -> None:
        super().check(neuron, recurrent)
        if neuron and not issubclass(neuron, Bandpass):
            raise ntb.Incompatible(f"{cls.name} is made of {Bandpass.name}, not of {neuron.name}.")

    def build(self, blueprint: ntb.Blueprint) -> None:
        (self.out_features,) = blueprint.hidden
        size, count = self.out_features, self.draws * self.out_features
        ntb.require_memory(
            32 * size**2 + 12 * count * max(_CALIBRATING_STEPS, blueprint.in_features),
            f"Choosing {size:,} neurons from {count:,}",
            "Lower hidden or draws.",
        )
        self.layer = blueprint.spiking_layer(self.out_features, blueprint.in_features)

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        return self.layer(x, state, lengths)

    def chain(self) -> list[Any]:
        return [self.layer]

    def solve(self, network: ntb.Network, batches: ntb.Batches) -> None:
        size, objective = self.out_features, network.task.target_objective
        meter = _RateMeter(self, network)
        some = [*_first(batches(True), _CHOOSING_SAMPLES, _CHOOSING_STEPS, _CHOOSING_VALUES)]
        (candidates, drawn), rates = self._draw(some), []
        for rows in torch.arange(self.draws * size).split(size):
            self._take(candidates, rows)
            own, targets = meter.measure(some)
            rates.append(own)
        x = torch.cat(rates, 1)
        deviation = x.std(0, correction=0)
        # The floor keeps a neuron that barely varies from being magnified.
        floor = _DEVIATION_FLOOR * deviation[deviation > 0].median().nan_to_num(1)
        # A late neuron's rate is small because it is briefly open, so its floor is as small.
        x /= (spread := deviation + floor * drawn.open_share.where(drawn.is_late, 1))
        few = slice(_WEIGHING_SAMPLES)
        problem = _centred_problem(x[few], targets[few], objective)
        scales = group_scales(*problem, *_groups(drawn), _penalties(objective))
        x *= scales

        # Neurons that were chosen by the targets would flatter leave-one-out, so this comes first.
        penalty, logit_scale = _penalty_and_scale(x[few], targets[few], network.task)
        choosing = max(penalty, _LEAST_CHOOSING_PENALTY)
        chosen = strongest_features(*_centred_problem(x, targets, objective), size, choosing)
        self._take(candidates, chosen)
        size_of_chosen = x[:, chosen].var(0, correction=0).mean().sqrt()
        factors = (scales / spread)[chosen] / size_of_chosen.where(size_of_chosen > 0, 1)

        x, targets = meter.measure(_first(batches(True), _SOLVING_SAMPLES))
        wanted, weights = objective.least_squares(targets)
        decoder = network.decoder
        for columns, own in _alike(weights):
            slopes, bias = Ridge(x * factors, wanted[:, columns], own).solution(penalty * size)
            decoder.weight[columns] = (logit_scale * slopes.T * factors).to(decoder.weight)
            decoder.bias[columns] = (logit_scale * bias).to(decoder.bias)

    def _draw(self, batches: list[ntb.Batch]) -> tuple[dict[str, Tensor], Bandpass]:
        """Return the `state_dict` of a layer that holds all candidates, and its neurons."""
        count, own = self.draws * self.out_features, self.layer.neuron
        sequences = [x.cpu() for batch in batches for x in batch.sequences()]
        steps = torch.tensor([len(x) for x in sequences])
        options = {name: getattr(own, name) for name in own.options.model_fields}
        neuron = type(own)(ntb.LayerSpec(count, max_steps=int(steps.float().mean())), **options)

        channels = sequences[0].shape[1]
        heard = ((channels + 1) ** torch.rand(count, 1)).floor()  # Log-uniform, from one to all.
        is_heard = torch.rand(count, channels).argsort(1) < heard
        weight = torch.randn(count, channels) * is_heard / heard.sqrt()

        sample = torch.randint(len(sequences), (count,))
        lengths = steps[sample].clamp(max=_CALIBRATING_STEPS)
        currents = torch.zeros(int(lengths.max()), count)
        for number in sample.unique().tolist():
            x, listeners = sequences[number], sample == number
            start = int(torch.randint(max(1, len(x) - _CALIBRATING_STEPS), ()))
            x = x[start : start + _CALIBRATING_STEPS]
            currents[: len(x), listeners] = x @ weight[listeners].T
        neuron.calibrate(currents, lengths)
        return {"input.weight": weight, **neuron.state_dict(prefix="neuron.")}, neuron

    def _take(self, candidates: Mapping[str, Tensor], rows: Tensor) -> None:
        taken = {name: values[rows] for name, values in candidates.items()}
        self.layer.load_state_dict(self.layer.state_dict() | taken)


class _RateMeter:
    """A network around a body whose outputs are its firing rates, so that they are fused too."""

    def __init__(self, body: Bank, network: ntb.Network) -> None:
        identity = ntb.Synapses(body.out_features, body.out_features, bias=False)
        torch.nn.init.eye_(identity.weight)
        self.network = ntb.Network(
            network.task,
            None,
            body,
            identity.to(network.decoder.weight),
            readout="mean",
            readout_filter=None,
            readout_skip=0,
            rate_penalty=0,
        ).eval()

    def measure(self, batches: Iterable[ntb.Batch]) -> tuple[Tensor, Tensor]:
        """Return the rates [n, neurons] and the targets, on the CPU."""
        rates, targets, _ = zip(*map(self.network.predict, batches), strict=True)
        return torch.cat(rates).cpu(), torch.cat(targets).cpu()


def _first(
    batches: Iterable[ntb.Batch], samples: int, steps: float = torch.inf, values: float = torch.inf
) -> Iterator[ntb.Batch]:
    """Yield batches until they hold that many samples, steps or input values."""
    for batch in batches:
        yield batch
        length, size, channels = batch.inputs.shape
        samples, steps = samples - size, steps - length * size
        values -= length * size * channels
        if min(samples, steps, values) <= 0:
            return


def _alike(weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each set of outputs that weigh the samples alike, with those weights [n]."""
    patterns, which = weights.unique(dim=1, return_inverse=True)
    for number, pattern in enumerate(patterns.T):
        yield (which == number).nonzero()[:, 0], pattern


def _groups(neuron: Bandpass) -> tuple[Tensor, Tensor]:
    """Return each neuron's group and first scale: by band and timing, or as a late one."""
    slowness = math.log(math.pi) - neuron.log_frequency.detach()
    bands = (_BANDS * slowness / slowness.max()).long().clamp(0, _BANDS - 1)
    groups = (2 * bands + neuron.is_timed).masked_fill(neuron.is_late, 2 * _BANDS)
    scales = torch.where(neuron.is_timed, _TIMED_SCALE, 1).masked_fill(neuron.is_late, _LATE_SCALE)
    return groups, scales * (-_POWER_OF_FREQUENCY * slowness).exp()


def _centred_problem(x: Tensor, targets: Tensor, objective: ntb.Objective) -> tuple[Tensor, Tensor]:
    """Return the features and the wanted outputs of an unweighted regression without a bias."""
    wanted, weights = objective.least_squares(targets)
    y = torch.empty_like(wanted)
    for columns, own in _alike(weights):
        y[:, columns] = centred(wanted[:, columns], own)[0]
    return centred(x, weights.mean(1))[0], y


def _penalties(objective: ntb.Objective) -> list[float]:
    return _PENALTIES_FOR_LOGITS if objective.gives_logits else PENALTIES


def _penalty_and_scale(x: Tensor, targets: Tensor, task: ntb.Task) -> tuple[float, float]:
    """Return the penalty of least leave-one-out error, and the factor that makes outputs logits."""
    objective, count = task.target_objective, x.shape[1]
    (wanted, weights), penalties = objective.least_squares(targets), _penalties(objective)
    # No more columns than rows, with the same distances between the rows.
    x = torch.linalg.qr(x.double().T, mode="r").R.T
    errors = torch.empty(len(penalties), *wanted.shape)
    for columns, own in _alike(weights):
        ridge = Ridge(x, wanted[:, columns], own)
        errors[..., columns] = ridge.left_out_errors([p * count for p in penalties]).float()
    best = int(errors.square().sum((1, 2)).argmin())
    if not objective.gives_logits:
        return penalties[best], 1.0
    left_out = wanted - errors[best] / weights.sqrt().where(weights > 0, 1)
    scale = min(_LOGIT_SCALES, key=lambda factor: float(task.loss(factor * left_out, targets)))
    return penalties[best], scale


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(Bank)
