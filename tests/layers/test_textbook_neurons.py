"""Neurons from outside the paper, written as their equations read, and mistakes in writing one."""

import pytest
import torch
from strangers import neuron_with
from torch import nn
from twins import TINY_FLAGS, assert_layer_twins, assert_same

import neurobench_temporal as ntb


class Izhikevich(ntb.Neuron):
    name = "izhikevich"

    def initial_state(self, batch):
        return {"v": -65.0, "u": -13.0}

    def step(self, current, state):
        v = state.v + 0.5 * (0.04 * state.v**2 + 5 * state.v + 140 - state.u + 20 * current)
        u = state.u + 0.5 * 0.02 * (0.2 * v - state.u)
        s = self.spike((v - 30) / 100)
        return s, ntb.State(v=torch.where(s > 0, -65.0, v), u=u + 8 * s)


class AdEx(ntb.Neuron):
    name = "adex"

    def initial_state(self, batch):
        return {"v": 0.0, "w": 0.0}

    def step(self, current, state):
        v = state.v + (-state.v + 0.2 * torch.exp((state.v - 0.6) / 0.2) - state.w) / 5 + current
        s = self.spike(v - 1)
        return s, ntb.State(v=v * (1 - s), w=state.w + (0.5 * state.v - state.w) / 30 + 0.1 * s)


class Resonator(ntb.Neuron):
    name = "resonator"

    def build(self):
        self.omega = nn.Parameter(torch.rand(self.size))
        self.damping = nn.Parameter(torch.full((self.size,), 0.1))

    def initial_state(self, batch):
        return {"z": 0j}

    def step(self, current, state):
        z = state.z * torch.exp(-self.damping + 1j * self.omega) + current
        s = self.spike(z.imag - 0.3)
        return s, ntb.State(z=z - 0.3j * s)


class TernarySpike(ntb.Neuron):
    name = "ternary-spike"

    def initial_state(self, batch):
        return {"v": 0.0}

    def step(self, current, state):
        v = 0.5 * state.v * (1 - state.s.abs()) + current
        return self.spike(v - 0.5) - self.spike(-v - 0.5), ntb.State(v=v)


class EscapeNoise(ntb.Neuron):
    name = "escape-noise"

    def initial_state(self, batch):
        return {"v": 0.0}

    def signals(self, t, batch):
        return {"chance": torch.rand(len(t), batch, self.size)}

    def step(self, current, state):
        v = 0.9 * state.v * (1 - state.s) + current
        return self.spike(torch.sigmoid(4 * (v - 0.5)) - state.chance), ntb.State(v=v)


@pytest.mark.parametrize("neuron", [Izhikevich, AdEx, Resonator, TernarySpike, EscapeNoise])
def test_it_runs_fused_and_agrees(neuron):
    layer = ntb.spiking_layer(neuron, 19, in_features=5, recurrent=True)
    outcome = assert_layer_twins(layer, steps=9)
    assert outcome["spikes"].any()
    assert all(outcome[f"grad.{name}"].any() for name, _ in layer.named_parameters())


def test_a_complex_state_follows_its_equation():
    layer = ntb.spiking_layer(Resonator, 4)
    _, state = layer(torch.tensor([0.1, 0, 0, 0])[:, None, None].expand(4, 1, 4))
    expected = 0.1 * torch.exp(3 * (-0.1 + 1j * layer.neuron.omega))
    assert_same({"z": state.z[0]}, {"z": torch.view_as_real(expected)}, tolerance=1e-6)


def test_complex_operators_agree_with_pytorch():
    def mixed(x, v):
        z = torch.complex(x, v / 4)
        w = torch.where(x > 0, z.conj() / (2 + 1j * v), 1 - (z / 4).exp()) + torch.polar(x * x, v)
        return ((w + 3).abs() - w.real + (-w).imag) / 4

    assert_layer_twins(ntb.spiking_layer(neuron_with(mixed), 7), steps=3)
    layer = ntb.spiking_layer(neuron_with(lambda x, v: (x + 1j).log().real), 7, backend="numba")
    with pytest.raises(ntb.UserError, match="`log` has no kernel for complex numbers"):
        layer(torch.rand(2, 2, 7))


FILE = """import torch
import neurobench_temporal as ntb

class Mine(ntb.Neuron):
    name = "mine"
    def build(self):
        self.decay = torch.nn.Parameter(torch.rand(self.size))
    def initial_state(self, batch):
        return {"v": 0.0, "w": 0.0}
    def step(self, current, state):
        v = self.decay * state.v + current
        s = self.spike(v - 0.5)
        return s, ntb.State(v=v, w=state.w)
"""


@pytest.mark.parametrize(
    ("right", "wrong", "line", "message"),
    [
        ("rand(self.size)", "rand(self.size + 1)", 11, "must match the size"),
        ("rand(self.size)", "rand(self.width)", 7, "no attribute 'width'"),
        ("self.spike(v - 0.5)", "1.0 if v > 0.5 else 0.0", 12, "Use torch.where"),
        ("self.spike(v - 0.5)", "v > 0.5", 13, "expected floats"),
        ("state.v + current", "state.u + current", 11, "The state has no 'u'"),
        (", w=state.w", "", 13, "initial_state declares ['v', 'w']"),
        ("v=v,", "v=v.sum(0),", 13, "returned 'v' with shape [128]"),
        ("v=v,", "v=1j * v,", 13, "a complex one starts as 0j"),
        ("s, ntb.State(v=v, w=state.w)", "s", 13, "must return (spikes"),
        ('"w": 0.0', '"w": torch.zeros(7)', 9, "returned 'w' with shape [7]"),
    ],
)
def test_a_mistake_is_shown_at_its_line(right, wrong, line, message, cli, tmp_path, caplog):
    source = FILE.replace(right, wrong)
    (tmp_path / "mine.py").write_text(source)
    result = cli(f"run --plugin mine.py {TINY_FLAGS}")
    assert result.exit_code == 2
    assert f"mine.py, line {line}: " in result.stderr
    assert message in result.stderr
    assert source.splitlines()[line - 1].strip() in result.stderr
    assert not any(caplog.messages)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("offset", "advice"), [(1, "neurobench-temporal"), (-1, "the plugin")])
def test_a_plugin_for_another_contract_is_told_so(offset, advice, cli, tmp_path):
    line = f"ntb.require_contract({ntb.CONTRACT + offset})\nclass"
    (tmp_path / "mine.py").write_text(FILE.replace("class", line))
    result = cli(f"run --plugin mine.py {TINY_FLAGS}")
    assert result.exit_code == 2
    assert f"has contract {ntb.CONTRACT}. Upgrade {advice}." in result.stderr
