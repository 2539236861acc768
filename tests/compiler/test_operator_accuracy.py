"""Each pointwise operator and its derivative against PyTorch, by relative error."""

import itertools

import pytest
import torch
from cuda_emulator import emulate
from torch.nn import functional as F

import neurobench_temporal as ntb

MAGNITUDES = [1e-12, 1e-6, 1e-3, 0.15, 0.5, 0.9, 1.0, 1.25, 2.5, 3.0, 7.0, 30.0]
POINTS = [0.0, *MAGNITUDES, *(-size for size in MAGNITUDES)]

UNARY = {
    name: getattr(torch, name)
    for name in (
        *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "square"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
        *("atanh", "erf", "erfc", "logit", "frac", "deg2rad", "sigmoid"),
    )
}
ACTIVATIONS = {
    **{
        name: getattr(F, name)
        for name in (
            *("logsigmoid", "mish", "hardswish", "softsign", "selu", "celu", "relu6", "softplus"),
            *("hardshrink", "softshrink", "silu"),
        )
    },
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "prelu": lambda x: F.prelu(x, x.new_full((1,), 0.25)),
    "bounded_logit": lambda x: x.logit(0.01),
    "nan_to_num": lambda x: (1 / x).nan_to_num(posinf=5.0) + x.detach().log().nan_to_num(2.0, 3, 4),
    "isfinite": lambda x: x * x.log().isfinite() + x.log().isinf() + x.signbit(),
    "power_of_a_number": lambda x: 1.5**x + 2**x,
    "in_place": lambda x: x * x.clone().fill_(2) + torch.empty_like(x).copy_(x) + x.clone().zero_(),
    "new_tensors": lambda x: x.new_zeros(x.shape) + x * x.new_ones(x.shape[1]),
}
BINARY = {
    **{
        name: getattr(torch, name)
        for name in ("atan2", "hypot", "logaddexp", "fmax", "fmin", "copysign")
    },
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y.abs() + 1),
    "xlogy": torch.xlogy,
    "pow": torch.pow,
    "heaviside": lambda x, y: x * torch.heaviside(x.detach(), y.detach()),
    "lerp_by_number": lambda x, y: torch.lerp(x, y, 0.25),
    "lerp_by_tensor": lambda x, y: torch.lerp(x, y, torch.linspace(0, 1, x.shape[1]).to(x.device)),
    "lerp_by_sample": lambda x, y: torch.lerp(x * x, y * y, y.abs() / 30),
    "floor_divide": lambda x, y: (x.detach() * 8).round() // (y.detach() * 8).round(),
    "clamp_to_nan": lambda x, y: x.clamp(min=y.detach().sqrt()),
    "fmax_of_nan": lambda x, y: torch.fmax(x, y.detach().sqrt()),
}


def neuron_applying(functions, arity):
    """Return a neuron in which each function has state variables of its own as arguments."""

    class Table(ntb.Neuron):
        name = "table"

        def initial_state(self, batch):
            return {f"{name}_{k}": 0.0 for name in functions for k in range(arity)}

        def step(self, current, state):
            new = {name: state[name] for name in self.initial_state(1)}
            for name, function in functions.items():
                new[f"{name}_0"] = function(*(state[f"{name}_{k}"] for k in range(arity)))
            return current, ntb.State(new)

    return Table


@pytest.mark.parametrize(
    "backend", ["numba", pytest.param("cupy", marks=pytest.mark.slow), "spikingjelly"]
)
@pytest.mark.parametrize(
    ("functions", "arity"),
    [(UNARY, 1), (ACTIVATIONS, 1), (BINARY, 2)],
    ids=["unary", "activations", "binary"],
)
def test_values_and_derivatives_match_pytorch(functions, arity, backend, monkeypatch):
    if backend == "cupy":
        emulate(monkeypatch)
    if backend == "spikingjelly":
        pytest.importorskip("spikingjelly.activation_based.neuron.flexsn")
    arguments = torch.tensor(list(itertools.product(POINTS, repeat=arity))).T[:, None]
    size = arguments.shape[-1]
    layer = ntb.spiking_layer(neuron_applying(functions, arity), size, backend=backend)
    state = {
        f"{name}_{k}": arguments[k].clone().requires_grad_()
        for name in functions
        for k in range(arity)
    }
    _, final = layer(torch.zeros(1, 1, size), state)
    sum(final[f"{name}_0"].sum() for name in functions).backward()

    found, expected, slopes, expected_slopes = {}, {}, {}, {}
    for name, function in functions.items():
        leaves = [argument.clone().requires_grad_() for argument in arguments]
        found[name], expected[name] = final[f"{name}_0"], function(*leaves)
        total = expected[name].sum() + 0 * sum(leaves).sum()
        for k, slope in enumerate(torch.autograd.grad(total, leaves)):
            slopes[name, k], expected_slopes[name, k] = state[f"{name}_{k}"].grad, slope
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-37, equal_nan=True)
    # PyTorch's formulas for derivatives cancel, as 1 - tanh² does, which leaves an absolute error.
    torch.testing.assert_close(slopes, expected_slopes, rtol=1e-5, atol=1e-6, equal_nan=True)
