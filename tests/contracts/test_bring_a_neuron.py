"""The examples: a library's neuron as a plugin, and a plugin's own kernel and mapping."""

import copy
import json

import pytest
import torch
from places import ROOT
from torch import nn
from twins import TINY_FLAGS, assert_layer_twins, assert_same, layer_outcome, random_call

import neurobench_temporal as ntb
from neurobench_temporal.layers.backend_choice import plan_layer
from neurobench_temporal.plugin.registry import installed

EXAMPLES = ROOT / "examples"


@pytest.fixture(params=["spikingjelly", "snntorch"])
def example(request):
    pytest.importorskip(request.param)
    return EXAMPLES / f"from_{request.param}.py"


def test_a_wrapped_neuron_fires_as_in_its_library(example):
    layer = ntb.spiking_layer(example, 31)
    node, x = layer.neuron.make_node(), torch.randint(-2, 5, (12, 5, 31)) / 4
    expected = torch.stack([out[0] if isinstance(out, tuple) else out for out in map(node, x)])
    first, state = layer(x[:5])
    layer(torch.ones(3, 2, 31))  # Leaves nothing behind.
    rest, state = copy.deepcopy(layer)(x[5:], state)
    assert expected.any()
    assert torch.equal(torch.cat([first, rest]), expected)
    hidden = state.keys() - {"s", "t"}
    assert hidden in ({"v", "w"}, {"syn", "mem"})
    assert_same({k: state[k] for k in hidden}, {k: getattr(node, k) for k in hidden})
    assert layer.backend_used == "numba"


def test_a_wrapped_neuron_trains_with_any_method(cli, example):
    layer = ntb.spiking_layer(example, 9, in_features=4, recurrent=True, rule="tstbp", truncation=3)
    assert assert_layer_twins(layer, steps=7)["grad.recurrent.weight"].any()
    backend = example.stem.removeprefix("from_")
    result = cli(
        f"run {TINY_FLAGS} --epochs 1 --backend {backend} --match-params --json --plugin",
        str(example),
    )
    assert json.loads(result.stdout)["methods"]["neuron"] == layer.neuron.name


class Accumulator(nn.Module):
    def __init__(self, at_zero=False):
        super().__init__()
        self.spike_grad = lambda z: (z >= 0 if at_zero else z > 0).float()
        self.s = 0.25

    def forward(self, x):
        self.s += x
        return self.spike_grad(self.s - 1)


def wrapped(make, **options):
    class Wrapped(ntb.WrappedNeuron):
        name = "wrapped"

        def make_node(self):
            return make()

    return ntb.spiking_layer(Wrapped, 1, backend="torch", **options)


@pytest.mark.parametrize("at_zero", [False, True])
def test_a_node_keeps_its_ties_and_takes_the_layers_surrogate(at_zero):
    layer = wrapped(lambda: Accumulator(at_zero), surrogate="triangle", surrogate_width=0.5)
    x, start = torch.tensor([[[0.5]]], requires_grad=True), torch.tensor([[0.5]])
    spikes, state = layer(x, {"s_": start})
    assert (spikes.item(), state.s_.item(), start.item()) == (at_zero, 1, 0.5)
    assert torch.autograd.grad(spikes, x)[0].item() == 2
    assert layer(x)[1].s_.item() == 0.75


class Counts(Accumulator):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x)


class Queues(Accumulator):
    def __init__(self):
        super().__init__()
        self.queue = []

    def forward(self, x):
        self.queue.append(x)
        return super().forward(x)


class StartsLate(Accumulator):
    def forward(self, x):
        self.trace = getattr(self, "trace", 0) + x
        return super().forward(x)


class Narrow(Accumulator):
    def forward(self, x):
        return x @ torch.ones(3, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Counts, "'steps' cannot be a state variable"),
        (Queues, "'queue' cannot be a state variable"),
        (StartsLate, "'trace' cannot be a state variable"),
        (Narrow, r"fails on a step of shape \[batch, 1\]"),
        (nn.ReLU, "none in surrogate_function or spike_grad"),
        (lambda: Accumulator, "must return a module"),
    ],
)
def test_a_node_that_would_run_as_something_else_is_refused(make, message):
    with pytest.raises(ntb.UserError, match=message):
        wrapped(make)


@pytest.fixture(scope="module")
def integrator():
    return installed().resolve(EXAMPLES / "own_implementations.py", "neuron")[0]


@pytest.mark.parametrize("backend", ["numba", "spikingjelly"])
def test_a_plugins_own_implementation_replaces_its_step(integrator, monkeypatch, backend):
    if reason := installed().components[backend]().unavailable():
        pytest.skip(reason)
    layer = ntb.spiking_layer(integrator, 13, surrogate="sigmoid", backend="torch")
    x, state = random_call(layer, 37, 3)
    expected = layer_outcome(layer, x, state)
    layer.backend = backend
    monkeypatch.setattr(integrator, "step", None)
    assert_same(layer_outcome(layer, x, state), expected)
    assert expected["spikes"].any()


def test_a_run_uses_the_kernel(integrator, monkeypatch, tmp_path):
    monkeypatch.setattr(integrator, "step", None)
    sizes = {"steps": 12, "train_size": 20, "valid_size": 10, "test_size": 10}
    result = ntb.run("binary-adding", integrator, epochs=1, out=tmp_path, device="cpu", **sizes)
    assert set(result.backends.values()) == {"numba"}


@pytest.mark.parametrize("options", [{"recurrent": True}, {"rule": "sdbp"}, {"surrogate": "asgl"}])
def test_a_kernel_is_left_out_where_it_would_be_wrong(integrator, options):
    layer = ntb.spiking_layer(integrator, 5, **options)
    assert isinstance(
        plan_layer(layer, torch.zeros(1, 1, 1)).backend, installed().components["numba"]
    )


def test_a_kernel_that_forgets_state_is_reported(integrator, monkeypatch):
    monkeypatch.setattr(integrator, "scan", lambda self, call, current: (current, {}))
    with pytest.raises(ntb.UserError, match=r"numba kernel of integrate-and-fire.*'v'"):
        ntb.spiking_layer(integrator, 5)(torch.rand(3, 2, 5))
