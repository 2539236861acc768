"""What the compiler lowers agrees with PyTorch, and what it cannot lower is named."""

import pytest
import torch
from strangers import neuron_with
from torch.nn import functional as F
from twins import assert_layer_twins, assert_same

import neurobench_temporal as ntb

OPERATORS = {
    "arithmetic": lambda x, v: torch.addcmul(2 - x, x, v, value=0.25) / (3 + v * v) - (-x) / 3,
    "powers": lambda x, v: x**3 / 9 + (v * v + 1) ** -1 + (x * x + 1) ** 0.5 + (x * x + 1) ** 0.3,
    "roots": lambda x, v: (x * x + 1).rsqrt() + (v.abs() + 1).sqrt() + (x * x + 1).reciprocal(),
    "logs": lambda x, v: (x * x + 1).log() + v.abs().log1p() + (-x.abs()).expm1() + (-x * x).exp(),
    "waves": lambda x, v: x.sin() + v.cos() / 2 + x.atan() + x.erf() + (x / 9).tanh() + x.tanh(),
    "rounding": lambda x, v: x.floor() + x.ceil() + x.round() + x.trunc() + x.sign() + x + v / 2,
    "division": lambda x, v: x % 0.75 + x.fmod(-0.75) + x.detach() // 0.75 + x % -0.75 + v / 2,
    "extremes": lambda x, v: x.maximum(v / 2) + x.minimum(v / 4) + x.clamp(min=0.5) + x.relu(),
    "logic": lambda x, v: x * (((x > 0) & (x <= 1)) | ~(x >= -1) ^ (x == 0.5)) + v * (x != 0) / 2,
    "filling": lambda x, v: v.masked_fill(x < 0, 2.0) / 2 + torch.full_like(x, 0.3) + x.bool() * x,
    "activations": lambda x, v: F.softplus(x) + F.elu(x) + F.silu(v) / 2 + F.gelu(x),
    "piecewise": lambda x, v: F.leaky_relu(x) + F.hardtanh(x) + F.hardsigmoid(v),
    "slices": lambda x, v: torch.cat([x, v], 1)[:, 21:] / 2 + torch.stack([x, v])[0],
    "constant": lambda x, v: (
        x + torch.ones(x.shape, device=x.device) * torch.linspace(0, 1, 21, device=x.device)
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_agree_with_pytorch(name):
    assert_layer_twins(ntb.spiking_layer(neuron_with(OPERATORS[name]), 21), steps=4)


def test_exp_is_accurate_over_its_whole_range():
    x = torch.cat([torch.linspace(-86, 88.7, 5000), torch.tensor([-1e30, 89, 1e30, torch.nan])])
    layer = ntb.spiking_layer(neuron_with(lambda x, v: x.exp()), len(x), backend="numba")
    found, _ = layer(x[None, None])
    torch.testing.assert_close(found[0, 0], x.exp(), rtol=3e-7, atol=0, equal_nan=True)


LEARNED_ELSEWHERE = torch.ones(6, requires_grad=True)


@torch.library.custom_op("stranger::relu", mutates_args=())
def foreign_relu(x: torch.Tensor) -> torch.Tensor:
    return x + 1


foreign_relu.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, v: (x + v).cumsum(-1), "`cumsum` has no kernel"),
        (lambda x, v: x + v.roll(1, -1), "mixes different neurons"),
        (lambda x, v: x - v.sum(0), "sums over the batch"),
        (lambda x, v: x - v[:, 1:].sum(1, keepdim=True), "part of a layer"),
        (lambda x, v: x + torch.arange(len(x))[:, None], "at another batch size"),
        (lambda x, v: x + 0 * torch.rand(6), "random numbers"),
        (lambda x, v: x if v.max() > 0 else -x, "reads a tensor's value"),
        (lambda x, v: x * LEARNED_ELSEWHERE, "not a parameter"),
        (lambda x, v: x + foreign_relu(v.detach()), "`foreign_relu`"),
        (lambda x, v: x + (x > 0.5).view(torch.uint8), "torch.uint8, not float32"),
        (lambda x, v: x + (4 * x).long() // 2, "torch.int64, not float32"),
    ],
)
def test_the_plain_loop_takes_over_and_says_why_once(function, reason, caplog):
    x = torch.rand(5, 4, 6)
    layer = ntb.spiking_layer(neuron_with(function), 6)
    found, _ = layer(x)
    layer(x)
    assert layer.backend_used == "torch"
    assert sum(reason in message for message in caplog.messages) == 1
    assert_same({"first": found[0]}, {"first": function(x[0], torch.zeros(4, 6))})
    with pytest.raises(ntb.UserError, match=reason):
        ntb.spiking_layer(neuron_with(function), 6, backend="numba")(x)


def test_float64_runs_on_the_plain_loop():
    layer = ntb.spiking_layer("alif", 6, in_features=2).double()
    spikes, _ = layer(torch.rand(5, 4, 2, dtype=torch.float64))
    assert (spikes.dtype, layer.backend_used) == (torch.float64, "torch")


def test_a_step_of_the_wrong_shape_is_named():
    layer = ntb.spiking_layer(neuron_with(lambda x, v: x[:, :2]), 6)
    with pytest.raises(ntb.UserError, match=r"Custom.step returned 's' with shape"):
        layer(torch.rand(5, 4, 6))
