"""The checks of a neuron, surrogate, normalization, learning rule or architecture."""

import io
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..base.errors import Incompatible
from ..energy import estimate_energy
from ..layers.agreement import coarse, coarsen_weights, difference, disagreement
from ..layers.backend_choice import AUTO, choose_backend, plain_loop
from ..layers.layer import SpikingLayer
from ..layers.own_kernels import with_own_kernel
from ..network.network import Network
from ..plugin.registry import installed
from ..runs.train.training import Trainer
from .outcomes import CheckFailed, NotApplicable, require
from .subject import Noise, Subject

_GRADIENT_ROUNDS = 6
_TIMED_ROUNDS = 5


def _forms(subject: Subject) -> Iterator[Trainer]:
    """Feed-forward, and recurrent if that has a meaning."""
    yield subject.trainer()
    with suppress(Incompatible):
        yield subject.trainer(recurrent=True)


def backends_agree_with_the_plain_loop(subject: Subject) -> str:
    layers = {
        (layer.spec.recurrent, layer.fuses_input, type(layer.neuron)): layer
        for trainer in _forms(subject)
        for layer in trainer.network.spiking_layers().values()
    }
    if not layers:
        raise NotApplicable("it has no spiking layer")
    notes: dict[str, None] = {}
    for name, component in installed().of_kind("backend").items():
        backend = component()
        if backend.priority == 0 or backend.unavailable():
            continue
        like = torch.empty(0, device=backend.device_type or "cpu")
        for layer in layers.values():
            layer.backend = name
            if reason := with_own_kernel(backend, layer.to(like), like).refusal(layer, like):
                notes |= {f"{name} refuses: {reason}": None} if backend.priority > 0 else {}
            elif fault := disagreement(layer, name, like.device):
                raise CheckFailed(f"On {name}, in a {_form(layer)} layer, {fault}.")
            else:
                notes[name] = None
    return ", ".join(notes)


def _form(layer: SpikingLayer) -> str:
    return "recurrent" if layer.spec.recurrent else "feed-forward"


def gradients_reach_every_parameter(subject: Subject) -> str:
    count = 0
    for trainer in _forms(subject):
        unreached = _without_gradient(trainer)
        if not trainer.rule.keeps_state:  # Then nothing recurs, and nothing decays.
            unreached = [name for name in unreached if ".neuron." not in name]
        require(not unreached, f"No gradient reached {', '.join(unreached)}.")
        count = max(count, len(trainer.parameters))
    return f"{count} tensors"


def _without_gradient(trainer: Trainer) -> list[str]:
    network = trainer.network.train()
    unreached = {name: p for name, p in network.named_parameters() if p.requires_grad}

    def inspect() -> None:
        for name, parameter in network.named_parameters():
            if parameter.grad is not None:
                require(parameter.grad.isfinite().all(), f"The gradient of {name} is not finite.")
                if parameter.grad.any():
                    unreached.pop(name, None)
        network.zero_grad()

    for _ in range(_GRADIENT_ROUNDS):
        if unreached:
            trainer.rule.train_step(network, next(trainer.data.train.batches(8)), None, inspect)
            _shake(network)  # A parameter that starts at zero may hide another's gradient.
    return list(unreached)


@torch.no_grad()
def _shake(network: Network) -> None:
    for parameter in network.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))


def _evaluating(subject: Subject) -> tuple[Network, Tensor]:
    """A network with an output at every step, and an input that makes that output vary."""
    try:
        trainer = subject.trainer(Noise)
    except Incompatible as error:
        raise NotApplicable(str(error)) from None
    network, x = trainer.network, coarse(next(trainer.data.test.batches(4)).inputs)
    for _ in range(_GRADIENT_ROUNDS):
        coarsen_weights(network)
        for _ in range(3):  # Lets the statistics of batch norms settle.
            _output(network.train(), x)
        output = _output(network.eval(), x)
        if (output != output[:, :1]).any():
            return network, x
        _shake(network)
    raise CheckFailed("Its output does not depend on the input. Does it ever fire?")


@torch.no_grad()
def _output(network: Network, x: Tensor, cuts: tuple[int, ...] = ()) -> Tensor:
    torch.default_generator.manual_seed(1)
    pieces, state = [], None
    for piece in x.tensor_split(cuts):
        output, state = network(piece, state)
        pieces.append(output)
    return torch.cat(pieces)


def _require_same(found: Tensor, expected: Tensor, situation: str) -> None:
    if fault := difference({"the output": found}, {"the output": expected}):
        raise CheckFailed(f"{situation}, {fault}.")


def state_carries_over_a_split_sequence(subject: Subject) -> str:
    network, x = _evaluating(subject)
    if not network.body.streams:
        raise NotApplicable(f"{network.body.name} declares streams = False")
    for layer in network.spiking_layers().values():
        for flag in ("carries_state", "stepwise"):
            if not getattr(layer.neuron, flag):
                raise NotApplicable(f"{layer.neuron.name} declares {flag} = False")
        if _draws_noise(layer):
            raise NotApplicable("its signals are random, and each piece draws its own")
    cuts = (1, len(x) // 2)
    _require_same(_output(network, x, cuts), _output(network, x), "Run in three pieces")
    return ""


def _draws_noise(layer: SpikingLayer) -> bool:
    first, second = (layer.plan(2, 2, None, torch.empty(0)).signals for _ in range(2))
    return difference(first, second, tolerance=0) is not None


def no_look_ahead(subject: Subject) -> str:
    network, x = _evaluating(subject)
    expected = _output(network, x)
    for cut in (len(x) // 3, len(x) // 2, len(x) - 1):
        found = _output(network, torch.cat([x[:cut], 8 - 2 * x[cut:]]))
        _require_same(
            found[:cut], expected[:cut], f"Before step {cut}, with other inputs from there"
        )
    return ""


def the_last_output_ends_the_whole_sequence(subject: Subject) -> str:
    network, x = _evaluating(subject)
    with torch.no_grad():
        for piece in (x, x[1:], x[:1]):
            expected = network.body(piece, None, None)[0][-1]
            _require_same(network.body.last_output(piece), expected, f"On {len(piece)} steps")
    return ""


def samples_are_independent_in_evaluation(subject: Subject) -> str:
    network, x = _evaluating(subject)
    found = _output(network, torch.cat([x[:, :1], 8 - 2 * x[:, 1:]], 1))
    _require_same(found[:, 0], _output(network, x)[:, 0], "Beside other samples")
    return ""


def checkpoints_round_trip(subject: Subject) -> str:
    trained, fresh = subject.trainer(), subject.trainer(seed=1)
    list(trained.train_steps(torch.Generator()))
    coarsen_weights(trained.network)
    stored = io.BytesIO()
    torch.save(trained.checkpoint(), stored)
    try:
        fresh.restore(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    except Exception as error:
        raise CheckFailed(f"Its checkpoint does not load: {error}") from error
    x = next(trained.data.test.batches(4)).inputs
    found, expected = (_output(trainer.network.eval(), x) for trainer in (fresh, trained))
    _require_same(found, expected, "Is every tensor a parameter or a buffer? After loading")
    return ""


def operations_are_counted(subject: Subject) -> str:
    trainer = subject.trainer()
    uncounted = estimate_energy(trainer.network, trainer.data.test)["uncounted"]
    require(not uncounted, f"Not counted: {'; '.join(uncounted)}.")
    return ""


def speed_up(subject: Subject) -> str | None:
    """A training step under `auto` against one on the plain loop, if they differ."""
    size: dict[str, Any] = {"width": 128, "steps": 100, "samples": 64}
    sides = [subject.trainer(backend=name, **size) for name in (AUTO, plain_loop().name)]
    layers = sides[0].network.spiking_layers().values()
    used = {choose_backend(layer, torch.empty(0)).name for layer in layers} - {plain_loop().name}
    if not used:
        return None
    seconds: list[list[float]] = [[], []]
    for _ in range(1 + _TIMED_ROUNDS):
        for trainer, times in zip(sides, seconds, strict=True):
            started = time.perf_counter()
            next(trainer.train_steps(torch.Generator()))
            times.append(time.perf_counter() - started)
    fast, plain = (1000 * statistics.median(times[1:]) for times in seconds)
    return (
        f"{plain / fast:.1f}× the plain loop: a training step takes {fast:.1f} ms on "
        f"{', '.join(sorted(used))}, against {plain:.1f} ms"
    )


CHECKS = [
    backends_agree_with_the_plain_loop,
    gradients_reach_every_parameter,
    state_carries_over_a_split_sequence,
    no_look_ahead,
    samples_are_independent_in_evaluation,
    checkpoints_round_trip,
    operations_are_counted,
]
