"""A step that is replayed from a tape gives the very bits of one that is not."""

import copy
import dataclasses
import itertools
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn
from twins import tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.base import recording
from neurobench_temporal.base.torch_private import SGD, quick_step
from neurobench_temporal.network.plan import REPLAY
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.train import taping, training
from neurobench_temporal.runs.train.progress import Progress
from neurobench_temporal.runs.train.training import seed_everything
from ntb_backends.numba_cpu.plan import workspace
from ntb_plugins.architectures.mlp import MLP
from ntb_plugins.neurons.lif import LIF
from ntb_tasks.binary_adding import BinaryAdding

SMALL = {"hidden": (6,), "batch_size": 4, "train_size": 64, "lr": 0.02, "device": "cpu"}
SMALL |= {"valid_size": 4, "test_size": 4}
LIVELY = {"threshold": 0.1}
SETTINGS = {"gain": 1.0}


@pytest.fixture(autouse=True)
def early_tapes(monkeypatch):
    """Step 2 is followed, step 3 recorded and step 4 compared, so that step 5 is a replay."""
    monkeypatch.setattr(taping, "PLAIN_STEPS", 1)
    monkeypatch.setattr(training, "SHORTEST_RUN", 0)


def pair(plugins=(), task="binary-adding", **settings):
    settings = SMALL | (settings if plugins else LIVELY | settings)
    taped = tiny_trainer(list(plugins), task, **settings)
    return taped, tiny_trainer(list(plugins), task, cuda_graph=False, **settings)


def replays(trainer):
    """How many steps the present tapes have taken alone."""
    return sum(max(0, step.replays - 1) for step in trainer.tapes.steps.values())


def bits(trainer):
    tensors = {**trainer.network.state_dict(), "random": torch.get_rng_state()}
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def outcome(trainer, steps=7, change=lambda trainer: None):
    """The losses and the weights, where `change` comes after the fifth step."""
    losses = trainer.train_steps(seed_everything(0, 1))
    found = list(itertools.islice(losses, 5))
    before = replays(trainer)
    change(trainer)
    found += itertools.islice(losses, steps - 5)
    return (found, bits(trainer)), before


def assert_replayed_alike(taped, plain):
    assert outcome(taped, 8)[0] == outcome(plain, 8)[0]
    assert (taped.plan().declined.get(REPLAY), replays(taped) > 1) == (None, True)
    assert not replays(plain)


def with_loss(extra):
    """A task whose loss is multiplied by `extra(task, logits)`."""

    class Scaled(BinaryAdding):
        name = "scaled"

        def __init__(self, **options):
            super().__init__(**options)
            self.calls, self.seen, self.table = 0, [], np.ones(2, np.float32)
            self.rng, self.own = np.random.default_rng(0), torch.Generator().manual_seed(0)
            self.factor = torch.ones((), requires_grad=True)

        def loss(self, logits, targets):
            return super().loss(logits, targets) * extra(self, logits)

    return Scaled


def counts(task, _):
    task.calls += 1
    return task.calls


def reseeds(*_):
    torch.manual_seed(1)
    return torch.rand(())


class Peeks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * gradient.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden": (6, 5), "dropout": 0.3, "step_dropout": 0.2, "grad_clip": 0.5},
        {"readout": "max", "readout_filter": "learned-decay", "readout_random_state": True},
        {"rate_penalty": 0.1, "class_weights": "balanced", "optimizer": "sgd", "momentum": 0.5},
        {"encoder": "rate", "weight_bits": 4},
    ],
    ids="-".join,
)
def test_replayed_steps_equal_plain_ones(settings):
    assert_replayed_alike(*pair(**settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugin",
    [
        name
        for kind in ("neuron", "surrogate", "rule", "normalization")
        for name, method in installed().of_kind(kind).items()
        if getattr(method, "stepwise", True)
    ],
)
def test_every_stepwise_built_in_is_replayed(plugin):
    assert_replayed_alike(*pair([plugin], hidden=(8, 8), steps=16))


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugins",
    [["tcn"], ["spiking-tcn"], ["transformer"], ["ssm"], ["lif", "axonal"], ["adlif"]],
    ids="-".join,
)
def test_other_bodies_are_replayed(plugins):
    assert_replayed_alike(*pair(plugins, hidden=(8, 8)))


class Cumulative(MLP):
    name = "cumulative"

    def forward(self, x, state, lengths):
        features, state = super().forward(x, state, lengths)
        return features.cumsum(0), state


def test_a_body_with_its_own_forward_is_replayed():
    assert_replayed_alike(*pair([Cumulative], **LIVELY))


@pytest.mark.parametrize("plugins", [[], [Cumulative]], ids=["stack", "layers"])
def test_what_a_first_state_reads_is_guarded(plugins):
    class Driven(LIF):
        name = "driven"

        def initial_state(self, batch):
            return {"v": SETTINGS["gain"] / 20}

    def run(trainer):
        try:
            return outcome(trainer, 6, CHANGES["global"])
        finally:
            SETTINGS["gain"] = 1.0

    (found, replayed), (expected, _) = map(run, pair([Driven, *plugins], **LIVELY))
    assert (found, replayed) == (expected, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (torch.compiler.disable, "the module `time`"),
        (lambda f: torch.compile(lambda *_: 1.0, backend="eager"), "torch.compile"),
    ],
)
def test_code_under_dynamo_is_not_overlooked(wrap, reason):
    taped, _ = pair(task=with_loss(wrap(lambda *_: 1 + 0 * time.time())))
    outcome(taped)
    assert reason in taped.plan().declined[REPLAY]


def test_samples_with_lengths_are_replayed():
    trainers, lengths = pair(), torch.randint(1, 13, (64,))
    for trainer in trainers:
        train = dataclasses.replace(trainer.data.train, lengths=lengths)
        trainer.data = dataclasses.replace(trainer.data, train=train)
    assert_replayed_alike(*trainers)


def test_tapes_outlive_epochs_and_a_resumed_run_agrees():
    def epochs(trainer, count):
        progress = Progress(quiet=True)
        with progress.training(0, 5, 4):
            return [trainer.run_epoch(progress)["train_loss"] for _ in range(count)], bits(trainer)

    settings = {"train_size": 14, "step_dropout": 0.2, "schedule": "cosine", "epochs": 5}
    (taped, plain), (resumed, _) = pair(**settings), pair(**settings)
    assert epochs(taped, 3) == epochs(plain, 3)
    resumed.restore(copy.deepcopy(taped.checkpoint()))
    assert epochs(taped, 2) == epochs(plain, 2) == epochs(resumed, 2)
    assert [step.replays for step in taped.tapes.steps.values()] == [12, 3]


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (counts, "changes"),
        (lambda task, x: task.seen.append(x.detach()) or len(task.seen), "changes `seen`"),
        (lambda _, x: x.sum() * 0 + (print(end="") or 1), "calls `print`"),
        (lambda *_: 1 + 0 * time.time(), "the module `time`"),
        (lambda *_: random.random(), "the module `random`"),
        (lambda *_: np.random.rand(), "random"),
        (lambda task, _: task.rng.random(), "a random generator"),
        (lambda task, _: torch.rand((), generator=task.own), "generator"),
        (lambda *_: torch.initial_seed() % 7, "`initial_seed`"),
        (reseeds, "sets PyTorch's random state"),
        (lambda _, x: x.tolist()[0][0], "`tolist`"),
        (lambda _, x: float(np.abs(np.asarray(x.detach())).max()), "`__array__`"),
        (lambda _, x: torch.tensor([x.detach().max()])[0], "a list of tensors"),
        (lambda _, x: Peeks.apply(x.sum()), "`tolist`"),
        (lambda _, x: x[x > 0].sum(), "depends on values"),
        (lambda task, _: task.factor, "no parameter of the network"),
    ],
)
def test_code_that_a_tape_cannot_repeat_is_run_at_every_step(extra, reason):
    taped, plain = pair(task=with_loss(extra))
    assert outcome(taped)[0] == outcome(plain)[0]
    assert reason in taped.plan().declined[REPLAY]
    assert not taped.tapes.steps


def test_a_value_that_python_reads_is_checked_after_random_draws_and_statistics():
    task = with_loss(lambda *_: 2 if torch.rand(()) < 0.25 else 1)
    taped, plain = pair(task=task, readout_filter="learned-decay")
    assert outcome(taped, 16)[0] == outcome(plain, 16)[0]
    assert taped.tapes.patience > 1


def test_a_value_that_is_new_at_every_step_ends_the_attempts():
    taped, plain = pair(task=with_loss(lambda _, x: x.max().item()), train_size=72)
    assert outcome(taped, 18)[0] == outcome(plain, 18)[0]
    assert "changes from step to step" in taped.plan().declined[REPLAY]


def test_a_replay_that_differs_from_the_step_is_not_used(monkeypatch):
    monkeypatch.setattr(recording, "_UNSEEN_READS", ())
    taped, plain = pair(task=with_loss(lambda _, x: x.tolist()[0][0]))
    assert outcome(taped)[0] == outcome(plain)[0]
    assert "another result" in taped.plan().declined[REPLAY]


def test_a_derivative_that_differs_under_a_mode_does_not_reach_the_weights():
    taped, plain = pair(task=with_loss(lambda _, x: (1 + x / 7).cumprod(1).prod(0).mean()))
    assert outcome(taped)[0] == outcome(plain)[0]


def test_a_step_with_large_tensors_is_not_kept(monkeypatch):
    monkeypatch.setattr(recording, "MOST_BYTES", 100)
    taped, plain = pair()
    assert outcome(taped)[0] == outcome(plain)[0]
    assert "its tensors take over" in taped.plan().declined[REPLAY]


def first_layer(trainer):
    return trainer.network.body.layers[0]


def set_data(trainer):
    weight = first_layer(trainer).input.weight
    weight.data = weight.data * 2


def negate(parameter):
    parameter.grad.neg_()


def move_workspace(_):
    workspace.memory, move_workspace.old = torch.empty(0), workspace.memory.fill_(torch.nan)


CHANGES = {
    "option": lambda t: setattr(first_layer(t).neuron, "decay", 0.9),
    "dropout": lambda t: setattr(t.network.body.output_dropout, "p", 0.6),
    "readout": lambda t: setattr(t.network, "readout", "sum"),
    "task": lambda t: setattr(t.network.task, "label_smoothing", 0.3),
    "array": lambda t: t.network.task.table.fill(3),
    "global": lambda _: SETTINGS.update(gain=2.0),
    "eval": lambda t: t.network.eval(),
    "backend": lambda t: setattr(first_layer(t), "backend", "torch"),
    "frozen": lambda t: first_layer(t).input.weight.requires_grad_(False),
    "data": set_data,
    "parameter": lambda t: setattr(t.network.decoder, "bias", nn.Parameter(torch.arange(10.0))),
    "loaded": lambda t: t.network.load_state_dict(
        {name: value / 2 for name, value in t.network.state_dict().items()}
    ),
    "gradient": lambda t: setattr(t.network.decoder.bias, "grad", torch.ones(10)),
    "forward": lambda t: setattr(t.network.body.output_dropout, "forward", torch.sin),
    "module hook": lambda t: t.network.decoder.register_forward_hook(lambda *a: 2 * a[2]),
    "tensor hook": lambda t: t.network.decoder.bias.register_hook(torch.neg),
    "later hook": lambda t: t.network.decoder.bias.register_post_accumulate_grad_hook(negate),
    "threads": lambda _: torch.set_num_threads(3 - min(2, torch.get_num_threads())),
    "workspace": move_workspace,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_has_its_usual_effect(change):
    def run(trainer):
        threads = torch.get_num_threads()
        try:
            return outcome(trainer, 7, CHANGES[change])
        finally:
            torch.set_num_threads(threads)
            SETTINGS["gain"] = 1.0

    task = with_loss(lambda task, _: SETTINGS["gain"] * float(task.table[0]))
    (found, replayed), (expected, _) = map(run, pair(task=task, step_dropout=0.2))
    assert (found, replayed) == (expected, 1)


@pytest.mark.slow
def test_a_schedule_in_after_update_is_followed():
    class Fading(LIF):
        name = "fading"
        updates = 0

        def after_update(self):
            self.updates += 1

        def initial_state(self, batch):
            return {"v": 1 / (1 + self.updates)}

    taped, plain = pair([Fading], **LIVELY)
    assert outcome(taped, 10)[0] == outcome(plain, 10)[0]


def test_an_attribute_of_a_parameter_is_guarded():
    class Boosted(MLP):
        name = "boosted"

        def forward(self, x, state, lengths):
            gain = getattr(self.layers[0].input.bias, "gain", 1)
            return super().forward(gain * x, state, lengths)

    def boost(trainer):
        first_layer(trainer).input.bias.gain = 3

    (found, replayed), (expected, _) = (outcome(t, 7, boost) for t in pair([Boosted], **LIVELY))
    assert (found, replayed) == (expected, 1)


def test_a_gradient_that_is_kept_is_not_overwritten():
    def kept(trainer):
        found, bias = [], trainer.network.decoder.bias
        trainer.optimizer.register_step_post_hook(lambda *_: found.append(bias.grad))
        outcome(trainer)
        return torch.stack(found)

    taped, plain = pair()
    assert torch.equal(kept(taped), kept(plain))
    assert replays(taped) == 3


@pytest.mark.parametrize("part", ["_written", "Operation", "Tape"])
def test_a_run_goes_on_if_a_recording_fails(part, monkeypatch):
    monkeypatch.setattr(recording, part, None)
    taped, plain = pair()
    assert outcome(taped)[0] == outcome(plain)[0]
    assert "recording failed with TypeError" in taped.plan().declined[REPLAY]


def test_a_rule_with_its_own_step_is_not_replayed():
    class Twice(ntb.LearningRule):
        name = "twice"

        def train_step(self, network, batch, state, update):
            super().train_step(network, batch, state, update)
            return super().train_step(network, batch, state, update)

    taped, plain = pair([Twice], **LIVELY)
    assert outcome(taped) == outcome(plain)
    assert "a training step of its own" in taped.plan().declined[REPLAY]


def test_a_bad_label_raises_its_usual_error_in_a_replay():
    taped, _ = pair()
    with pytest.raises(IndexError, match="Target 10 is out of bounds"):
        outcome(taped, 7, lambda trainer: trainer.data.train.targets.fill_(10))


@pytest.mark.parametrize(
    "settings",
    [{}, {"optimizer": "adam"}, {"optimizer": "sgd"}, {"optimizer": "sgd", "momentum": 0.9}],
    ids=str,
)
def test_the_quick_step_of_an_optimiser_equals_its_own(settings):
    def run(trainer, step):
        torch.manual_seed(0)
        for number in range(4):
            for parameter in trainer.parameters[number == 2 :]:
                parameter.grad = torch.randn_like(parameter)
            step(trainer.optimizer)
        state = trainer.optimizer.state_dict()["state"].values()
        return bits(trainer), [{key: v.tolist() for key, v in own.items()} for own in state]

    quick, plain = pair(weight_decay=0.1, weight_bits=4, **settings)
    assert run(quick, quick_step) == run(plain, lambda optimizer: optimizer.step())


def test_the_quick_step_takes_weights_whose_channels_come_last():
    values = torch.randn(5, 4, 3, 2)
    quick = nn.Parameter(values.to(memory_format=torch.channels_last))
    plain = nn.Parameter(values)
    plain.grad = torch.randn_like(values)
    quick.grad = plain.grad.to(memory_format=torch.channels_last)
    quick_step(torch.optim.AdamW([quick], fused=True))
    torch.optim.AdamW([plain], fused=True).step()
    torch.testing.assert_close(quick, plain)
    assert quick.stride(1) == 1


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("laid_out", [lambda g: g.T.contiguous().T, lambda g: g[:1].expand_as(g)])
def test_a_rule_may_set_a_gradient_of_any_layout(optimizer, laid_out):
    trainers = pair(optimizer=optimizer, grad_clip=0.1)
    gradient = laid_out(torch.randn_like(trainers[0].network.decoder.weight))
    for trainer, given in zip(trainers, (gradient.contiguous(), gradient), strict=True):
        trainer.network.decoder.weight.grad = given
        trainer.update()
    assert bits(trainers[0]) == bits(trainers[1])


def test_momentum_starts_when_a_parameter_first_has_a_gradient():
    early, late = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    optimizer = SGD([early, late], 1.0, momentum=0.5, fused=True)
    for learning in ([early], [early, late]):
        for parameter in learning:
            parameter.grad = torch.ones(1)
        quick_step(optimizer)
    assert (early.item(), late.item()) == (-2.5, -1)


@pytest.mark.slow
def test_a_run_does_not_import_torch_compile(tmp_path):
    code = (
        "import sys, neurobench_temporal as ntb\n"
        f"ntb.run('binary-adding', 'lif', out='runs', epochs=4, steps=12, **{SMALL})\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
