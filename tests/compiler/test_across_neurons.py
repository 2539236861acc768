"""Sums and ranks over a layer's neurons, random numbers and masks, against the plain loop."""

import pytest
import torch
from cuda_emulator import emulate
from torch import nn
from twins import (
    assert_layer_twins,
    assert_network_twins,
    assert_same,
    layer_outcome,
    random_call,
    tiny_trainer,
)

import neurobench_temporal as ntb
from neurobench_temporal import compiler
from ntb_backends.cupy_cuda.driver import Limits

slow = pytest.mark.slow


@pytest.fixture(params=["numba", "cupy"])
def backend(request, monkeypatch):
    if request.param == "cupy":
        emulate(monkeypatch)
    return request.param


class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 0.5

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 0.5] = 0
        return gradient


def neuron_with(function):
    """A leaky neuron whose potential passes `function(neuron, v)`."""

    class Mixed(ntb.Neuron):
        name = "mixed"

        def build(self):
            self.norm = nn.LayerNorm(self.size)
            nn.init.normal_(self.norm.weight)

        def initial_state(self, batch):
            return {"v": 0.0}

        def step(self, current, state):
            v = function(self, 0.5 * state.v * (1 - state.s) + current)
            return self.spike(v - 0.3), ntb.State(v=v)

    return Mixed


def winners(self, v):
    return v * (v >= v.detach().topk(min(3, self.size)).values[:, -1:])


def noisy(self, v):
    return v * torch.bernoulli(v.sigmoid()) + torch.randn_like(v) * 0.25 - torch.rand_like(v)


STEPS = {
    "inhibition": lambda self, v: v - self.norm.weight * v.mean(-1, keepdim=True),
    "layer norm": lambda self, v: self.norm(v),
    "winners": winners,
    "noise": noisy,
    "mask": lambda self, v: Masked.apply(v),
    "deviation": lambda self, v: v / v.std(1)[:, None] + v.var(-1, correction=0, keepdim=True),
    "softmax": lambda self, v: 9 * v.softmax(-1),
    "extremes": lambda self, v: v - v.amax(1, True) / 4 + v.detach().min(1).values[:, None] / 8,
    "median": lambda self, v: v - v.detach().kthvalue(5, keepdim=True).values,
}


@pytest.mark.parametrize("backend", [pytest.param("numba", marks=slow), "cupy"], indirect=True)
def test_a_step_with_all_of_them_matches_the_plain_loop(backend):
    def step(self, v):
        return noisy(self, self.norm(Masked.apply(v) + winners(self, v)))

    layer = ntb.spiking_layer(neuron_with(step), 19, in_features=3)
    assert assert_layer_twins(layer, 6, 5, backend)["grad.neuron.norm.weight"].any()


@slow
@pytest.mark.parametrize("name", STEPS)
def test_each_matches_the_plain_loop_whole_and_split(name, backend):
    layer = ntb.spiking_layer(neuron_with(STEPS[name]), 37, recurrent=name == "winners")
    assert assert_layer_twins(layer, 7, 5, backend)["grad.x"].any()
    x, state = random_call(layer, 7, 3)
    whole = layer_outcome(layer, x, state)
    layer.backend = backend
    assert_same(layer_outcome(layer, x, state, cuts=(1, 4)), whole)


@slow
@pytest.mark.parametrize("size", [1, 3, 130])
def test_awkward_widths_match_the_plain_loop(size):
    neuron = neuron_with(lambda self, v: winners(self, v) - v.sum(1, keepdim=True) / 256)
    assert_layer_twins(ntb.spiking_layer(neuron, size, in_features=3), 5, 3)


@slow
@pytest.mark.parametrize("reverse", [False, True])
def test_ranks_that_several_blocks_share_match_the_plain_loop(reverse, monkeypatch):
    driver = emulate(monkeypatch, Limits(multiprocessors=7, shared_bytes=4_000), reverse)
    layer = ntb.spiking_layer(neuron_with(winners), 45, in_features=3, recurrent=True)
    assert_layer_twins(layer, 4, 19, "cupy")
    assert driver.launched[0][0].cooperative


def test_ranks_of_the_current_alone_put_nan_first_as_pytorch_does(backend):
    class Second(ntb.Neuron):
        name = "second"

        def initial_state(self, batch):
            return {}

        def step(self, current, state):
            return torch.ones_like(current) * current.detach().topk(2).values[:, 1:], {}

    nan = torch.nan
    x = torch.tensor([[[1, nan, 3, 3], [nan, 0, nan, 5], [2, 2, 2, -torch.inf]]])
    found, _ = ntb.spiking_layer(Second, 4, backend=backend)(x)
    torch.testing.assert_close(found[0, :, 0], torch.tensor([3, nan, 2]), equal_nan=True)


@slow
@pytest.mark.parametrize(("name", "body"), [("noise", "layers"), ("layer norm", "stack")])
def test_a_network_matches_the_plain_loop(name, body):
    trainer = tiny_trainer([neuron_with(STEPS[name])], hidden=(19, 7))
    assert trainer.plan().body == body
    assert_network_twins(trainer.network, next(trainer.data.train.batches(5)))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, v: v - v[:, :3].sum(1, keepdim=True), "part of a layer"),
        (lambda self, v: v - v.amax(0), "several samples"),
        (lambda self, v: v - v.topk(2).values[:, 1:], "int64"),
        (lambda self, v: v + torch.poisson(v.abs()), "draw others in `signals`"),
    ],
)
def test_what_has_no_kernel_is_declined_with_the_reason(function, reason):
    with pytest.raises(compiler.Unsupported, match=reason):
        compiler.compile_layer(ntb.spiking_layer(neuron_with(function), 6), torch.device("cpu"))
