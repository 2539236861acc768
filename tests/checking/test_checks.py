"""`ntb check`: built-ins pass, and each check catches a planted fault."""

import collections
import contextlib
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import neurobench_temporal as ntb
from neurobench_temporal.plugin.ownership import METHOD_KINDS
from neurobench_temporal.plugin.registry import installed
from ntb_backends.torch_loop import TorchLoop
from ntb_plugins.architectures.mlp import MLP

QUICK = ("lif", "notd", "lstm", "conv3", "binary-adding")
BUILT_IN = [*installed().of_kind(*METHOD_KINDS, "backend", "study"), "binary-adding"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in BUILT_IN]
)
def test_a_built_in_passes(name):
    outcomes = [check.outcome() for check in ntb.checks(name)]
    assert name == "cupy" or any(applies for applies, _ in outcomes)


def test_a_method_declares_what_it_cannot_do():
    (check,) = (c for c in ntb.checks("spsn") if "split" in c.title)
    assert check.outcome() == (False, "spsn declares carries_state = False")


class Sound(ntb.Neuron):
    name = "sound"

    def initial_state(self, batch):
        return {"v": 0.0}

    def step(self, current, state):
        v = 0.75 * state.v + current
        s = self.spike(v - 0.5)
        return s, ntb.State(v=v - 0.5 * s)

    def operations(self, rate):
        return ntb.Operations(1, rate)


def planted(base, **members):
    return type("Planted", (base,), {"name": "planted", **members})


def staged(function):
    return planted(Sound, prepare=lambda self, current, state, mask: function(self, current, state))


def wrong_kernel(self):
    def run(call, current):
        return call.layer.surrogate(current), {"v": current[-1]}

    return {"numba": ntb.Kernel(run, "cpu")}


class Unsaved(Sound):
    name = "unsaved"

    def build(self):
        self.offset = torch.rand(self.size)

    def prepare(self, current, state, mask):
        return current + self.offset, state


class Reversed(MLP):
    name = "reversed"

    def forward(self, x, state, lengths):
        return super().forward(x.flip(0), state, lengths)


class Forgetful(TorchLoop):
    name = "forgetful"
    priority = -1

    def run_layer(self, call, x):
        spikes, state = super().run_layer(call, x)
        return spikes, ntb.State(state, s=0 * state.s)


class Bits(ntb.Task):
    name = "bits"

    def split(self, seed, classes=2):
        random = torch.Generator().manual_seed(seed)
        return ntb.TensorSplit(torch.rand(8, 5, 3, generator=random), torch.arange(8) % classes)

    def load(self, data_dir):
        return ntb.Data(*map(self.split, range(3)), features=3, classes=2, steps=5)


SEEDS = itertools.count()
FAULTS = {
    "backends agree": planted(Sound, implementations=wrong_kernel),
    "gradients reach": planted(
        Sound, build=lambda self: setattr(self, "unused", nn.Parameter(torch.ones(1)))
    ),
    "state carries": staged(lambda self, x, state: (x, ntb.State(state, v=0 * state.v))),
    "no look ahead": staged(lambda self, x, state: (x - x.mean(0), state)),
    "no look": Reversed,
    "samples are independent": staged(lambda self, x, state: (x - x.mean(1, True), state)),
    "checkpoints": Unsaved,
    "operations": planted(Sound, operations=ntb.Neuron.operations),
    "agrees with": Forgetful,
    "loads the same": planted(Bits, split=lambda self, _: Bits.split(self, next(SEEDS))),
    "batches are": planted(Bits, split=lambda self, seed: Bits.split(self, seed, classes=3)),
    "held out": planted(Bits, split=lambda self, _: Bits.split(self, 0)),
    "a network trains": planted(Bits, score=lambda self, logits, targets: logits),
    "every cell": planted(
        ntb.Study, cells=lambda self: [ntb.Cell("1", "binary-adding", "lif", False, {"dcay": 1})]
    ),
}


@pytest.mark.parametrize("title", FAULTS)
def test_a_planted_fault_is_caught(title):
    (check,) = (c for c in ntb.checks(FAULTS[title]) if c.title.startswith(title))
    with pytest.raises(ntb.CheckFailed):
        check()


@pytest.mark.parametrize("component", [Sound, Bits])
def test_without_the_faults_all_checks_apply_and_pass(component):
    assert all(check.outcome()[0] for check in ntb.checks(component))


def test_the_command_reports_each_check_and_fails_if_one_does(cli, tmp_path):
    cli("new-plugin ntb-mine")
    file = tmp_path / "ntb-mine" / "ntb_mine.py"
    result = cli(f"check {file} --set threshold=0.25")
    assert (result.exit_code, result.stdout.count("  ok ")) == (0, 8)
    assert "× the plain loop" in result.stdout

    file.write_text(file.read_text().replace("def operations", "def costs"))
    result = cli(f"check {file}")
    assert result.exit_code == 1
    assert "FAILED operations are counted" in result.stdout
    assert cli("check tclfi").exit_code == 2


class Bernoulli(Sound):
    name = "bernoulli"

    def step(self, current, state):
        v = 0.75 * state.v + current
        s = self.spike(v - torch.bernoulli(torch.full_like(v, 0.5)))
        return s, ntb.State(v=v - 0.5 * s)


class DelayLine(Sound):
    name = "delay-line"

    def initial_state(self, batch):
        self.line = collections.deque([0.0])
        return {"v": 0.0}

    def step(self, current, state):
        self.line.append(current)
        return super().step(self.line.popleft() + current, state)


def test_a_random_neuron_passes():
    assert sum(check.outcome()[0] for check in ntb.checks(Bernoulli)) == len(ntb.checks(Sound)) - 1


def test_state_in_a_container_fails_only_the_split_sequence():
    for check in ntb.checks(DelayLine):
        with pytest.raises(ntb.CheckFailed) if "split" in check.title else contextlib.nullcontext():
            assert check.outcome()[0]


def test_the_command_takes_one_name_of_a_file_and_a_data_file(cli, tmp_path):
    cli("new-plugin ntb-mine --kind study")
    labels = np.arange(40) % 2
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).normal(size=(40, 6)), y=labels)
    result = cli("check ntb-mine/ntb_mine.py:mine data.npz")
    assert (result.exit_code, result.stdout.count("  ok ")) == (0, 5)
