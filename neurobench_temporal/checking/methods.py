"""The checks of a neuron, synapses, a surrogate, normalization, rule or architecture."""

import io
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from ..base.errors import Incompatible, UserError
from ..base.snapshot import undoing
from ..contracts.shortcuts import lapse
from ..energy import estimate_energy
from ..layers.agreement import coarse, coarsen_weights, difference, disagreement
from ..layers.backend_choice import AUTO, Refused, plain_loop
from ..layers.layer import SpikingLayer
from ..network.network import Network
from ..network.plan import TIME_CHUNKS
from ..plugin.registry import installed
from ..runs.train.training import Trainer
from .outcomes import CheckFailed, NotApplicable, require
from .plans import plan_fault
from .subject import LabelledNoise, Noise, Subject

_GRADIENT_ROUNDS = 6
_TIMED_ROUNDS = 5
_STEP_KINDS: list[tuple[Any, dict[str, Any]]] = [
    (LabelledNoise, {"readout": "last"}),
    (LabelledNoise, {"readout": "sum", "rate_penalty": 0.5}),  # With padding.
    (LabelledNoise, {"recurrent": True}),
    (Noise, {}),
]


def _forms(subject: Subject) -> Iterator[Trainer]:
    """Trainers of a feed-forward network and, if the method allows one, a recurrent network."""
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
            layer.to(like).backend = name
            try:
                fault = disagreement(layer, name, like.device)
            except Refused as refusal:
                notes |= dict.fromkeys(refusal.args if backend.priority > 0 else ())
                continue
            require(not fault, f"On {name}, in a {_form(layer)} layer, {fault}.")
            notes[name] = None
    return ", ".join(notes)


def every_plan_agrees_with_the_plain_one(subject: Subject) -> str:
    count, refusals = 0, list[str]()
    for task, settings in _STEP_KINDS:
        try:
            trainer = subject.trainer(task, **settings)
        except Incompatible:
            continue
        network, batch = trainer.network, next(trainer.data.train.batches(8))
        if settings.get("readout") == "sum":
            batch = batch._replace(lengths=len(batch.inputs) - torch.arange(len(batch.targets)))
        if _is_random(network, batch.inputs):  # Each chunk would draw numbers of its own.
            network.switched_off |= {TIME_CHUNKS}
        try:
            fault, plans = plan_fault(network, batch, trainer.rule)
        except UserError as refusal:  # Such as that of a rule which is for one kind of task.
            refusals.append(str(refusal))
            continue
        require(not fault, f"{fault}.")
        count += plans
    return "; refused: ".join([f"{count} plans", *dict.fromkeys(refusals)])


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

    for attempt in range(2 * _GRADIENT_ROUNDS):
        if unreached:
            if attempt >= _GRADIENT_ROUNDS:  # Some neurons fire only once their weights are large.
                coarsen_weights(network, gain=4)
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
    for _ in range(2 * _GRADIENT_ROUNDS):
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
    with undoing(network):  # So that other random generators repeat too.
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
    if _is_random(network, x):
        raise NotApplicable("it draws random numbers, and each chunk draws its own")
    cuts = (1, len(x) // 2)
    _require_same(_output(network, x, cuts), _output(network, x), "Run in three chunks")
    return ""


@torch.no_grad()
def _is_random(network: Network, x: Tensor) -> bool:
    """Whether a second pass in evaluation gives other spikes or outputs than the first."""
    seen: list[Tensor] = []
    with ExitStack() as hooks:
        for module in (network, *network.spiking_layers().values()):
            hooks.enter_context(module.register_forward_hook(lambda *a: seen.append(a[2][0])))
        network.eval()(x)
        first = len(seen)
        network(x)
    return not all(map(torch.equal, seen[:first], seen[first:]))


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
    if reason := lapse(network.body, "last_output"):
        raise NotApplicable(reason)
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
    """Time a training step under `auto` against the plain loop. None if no kernel runs."""
    size: dict[str, Any] = {"width": 128, "steps": 100, "samples": 64}
    sides = [subject.trainer(backend=name, **size) for name in (AUTO, plain_loop().name)]
    plan = sides[0].plan()
    used = {layer.backend.name for layer in plan.layers.values()} - {plain_loop().name}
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
    every_plan_agrees_with_the_plain_one,
    gradients_reach_every_parameter,
    state_carries_over_a_split_sequence,
    no_look_ahead,
    samples_are_independent_in_evaluation,
    checkpoints_round_trip,
    operations_are_counted,
]
