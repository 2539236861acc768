"""Times a training step beside its peers, each of which must first compute the same."""

import copy
import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peers import PEERS, OwnLoop, PlainPyTorch, outcome_of
from timing import FAR_BEHIND, Row, Session, median_milliseconds, trainer_for

import neurobench_temporal as ntb
from neurobench_temporal.data.batches import padding_mask
from neurobench_temporal.data.downloads import data_directory
from neurobench_temporal.plugin.registry import PluginRef
from neurobench_temporal.runs.studies.timing import advance, training_steps
from neurobench_temporal.runs.train.training import Trainer

_TRIALS, _CHECKED_STEPS, _CHECKED_SAMPLES = 5, 40, 4
_CHECKED_SAMPLES_WITH_NORM = 52  # Enough rows for a batch norm to go into the kernels.
_STEPS_BEFORE_A_REPLAY, _WARM_UP_SECONDS = 8, 0.3  # Unequal lengths need more steps.
_SMOKE = {"batch_size": 4}


@dataclass(frozen=True)
class Training:
    """A training step of `ntb run`. A task that is a `Path` lies in the data folder."""

    task: PluginRef
    plugins: tuple[str, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    peers: tuple[str, ...] = ("JAX",)
    own_loop: bool = False
    """Calls the layers one by one, as a user of `ntb.spiking_layer` does."""
    training: tuple[int, int] | None = None
    """To time it again when trained: the number of updates, and their batch size."""

    def trainer(self, session: Session, **settings: Any) -> Trainer:
        task = data_directory(None) / self.task if isinstance(self.task, Path) else self.task
        settings = {
            **self.settings,
            "device": "cpu",
            **settings,
            **(_SMOKE if session.smoke else {}),
        }
        return trainer_for(task, list(self.plugins), **settings)

    def __call__(self, session: Session) -> Iterator[Row]:
        torch.compiler.reset()
        ours = self.trainer(session)
        names = [name for name in self.peers if name in session.peers] or self.peers
        peers = {name: PEERS[name](plain_copy(ours)) for name in names}
        steps = OwnLoop(ours).training_steps() if self.own_loop else training_steps(ours)
        shape = _shape(ours)
        ms = _race(ours, steps, peers, session)
        yield Row(ms, "ms", shape)
        if self.training:
            updates, batch = self.training
            learner = self.trainer(session, batch_size=batch)
            advance(training_steps(learner), 2 if session.smoke else updates)
            ours.network.load_state_dict(learner.network.state_dict())
            best = min(ms[name] for name in peers)
            peers = {name: peer for name, peer in peers.items() if ms[name] < FAR_BEHIND * best}
            note = f"{shape}, after {updates} updates of batch {batch}"
            yield Row(_race(ours, steps, peers, session), "ms", note, trained=True)


def _shape(trainer: Trainer) -> str:
    keys, steps = trainer.keys, trainer.network.body_steps(trainer.data.steps)
    widths = "-".join(map(str, keys.hidden))
    return f"widths {widths}, {steps:,} steps, batch {keys.batch_size}"


def plain_copy(ours: Trainer) -> Trainer:
    """Return a trainer of the same network and data on the `torch` backend."""
    network, rule = copy.deepcopy((ours.network, ours.rule))
    for module in network.modules():
        if isinstance(module, ntb.SpikingLayer | ntb.Synapses | ntb.ConvSynapses):
            module.backend = "torch"
    plain = Trainer(network, rule, ours.data, ours.keys.model_copy(update={"backend": "torch"}))
    plain.tapes = None
    return plain


def _warm_up(ours: Trainer, steps: Iterator[Any]) -> None:
    """Take the steps after which a run replays its step, and then put the weights back."""
    weights = copy.deepcopy(ours.network.state_dict())
    advance(steps, _STEPS_BEFORE_A_REPLAY)
    end = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < end:
        advance(steps, 1)
    ours.network.load_state_dict(weights)
    ours.optimizer.state.clear()


def _race(ours: Trainer, steps: Iterator[Any], peers: Any, session: Session) -> dict[str, float]:
    if not session.smoke:
        _warm_up(ours, steps)
    # Uncompiled: the check is small, and another size would only compile again.
    with torch.compiler.set_stance("force_eager"):
        for name, peer in peers.items():
            require_agreement(ours, peer, name)
    sides = {"ntb": steps} | {name: peer.training_steps() for name, peer in peers.items()}
    return median_milliseconds(sides, session.rounds, race=True)


def require_agreement(ours: Trainer, peer: Any, name: str) -> None:
    """Fail unless both give the same spikes and gradients. Leaves both with our weights."""
    networks, weights = (ours.network, peer.network), copy.deepcopy(ours.network.state_dict())
    for network in networks:
        network.load_state_dict(weights)
        # Sums of such numbers are exact in any order, so rounding cannot flip a spike.
        for parameter in network.parameters():
            parameter.detach().copy_((parameter.detach() * 1024).round() / 1024)
        # Each side draws its own masks, so dropout is off. Attention has its own built in.
        network.train(not isinstance(peer, PlainPyTorch))
        for module in network.modules():
            if isinstance(module, torch.nn.Dropout | ntb.LockedDropout):
                module.eval()
    # A norm or a sigmoid still rounds, which flips a spike now and then. A bug fails every trial.
    for batch in itertools.islice(_small_batches(ours), _TRIALS):
        if not (differing := _differing(ours, peer, batch)):
            break
    else:
        raise ValueError(f"{name} differs from ntb in {', '.join(differing)}")
    for network in networks:
        network.train().load_state_dict(weights)


def _small_batches(trainer: Trainer) -> Iterator[ntb.Batch]:
    network = trainer.network
    has_norm = any(isinstance(module, ntb.SequenceBatchNorm) for module in network.modules())
    size = _CHECKED_SAMPLES_WITH_NORM if has_norm else _CHECKED_SAMPLES
    steps = _CHECKED_STEPS * trainer.data.steps // network.body_steps(trainer.data.steps)
    for x, targets, lengths in trainer.data.train.batches(size):
        x = (x[:steps] * 16).round() / 16 if x.is_floating_point() else x[:steps]
        targets = targets[:steps] if network.task.per_step else targets
        yield ntb.Batch(x, targets, None if lengths is None else lengths.clamp(max=steps))


def _differing(ours: Trainer, peer: Any, batch: ntb.Batch) -> list[str]:
    torch.manual_seed(0)
    found = outcome_of(ours, batch)
    torch.manual_seed(0)
    expected = peer.outcome(batch)
    if (
        mask := padding_mask(ours.network.outline(batch).lengths, len(found["output"]))
    ) is not None:
        found["output"], expected["output"] = found["output"][mask], expected["output"][mask]
    sizes = {name: value.abs().max() for name, value in found.items()}
    largest = max(size for name, size in sizes.items() if name != "output")
    # A batch norm cancels the bias before it, whose gradient is then rounding alone.
    for name in [name for name in sizes if name.endswith(("input.bias", "conv.bias"))]:
        sizes[name] = sizes[name].maximum(sizes[name.replace("bias", "weight")])
    return [
        name
        for name, value in found.items()
        if not (value - expected[name]).abs().max() <= 1e-3 * sizes[name] + 1e-6 * largest
    ]
