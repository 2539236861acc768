"""Steps on which a kernel could silently differ from the plain loop."""

import pytest
import torch
from cuda_emulator import emulate
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import assert_layer_twins, coarse, coarsen_weights

import neurobench_temporal as ntb
from neurobench_temporal import compiler

CPU = torch.device("cpu")


@pytest.fixture(params=["numba", "cupy", "spikingjelly"])
def backend(request, monkeypatch):
    if request.param == "cupy":
        emulate(monkeypatch)
    if request.param == "spikingjelly":
        pytest.importorskip("spikingjelly.activation_based.neuron.flexsn")
    return request.param


class Watched(ntb.Neuron):
    """Has variables that no loss reads, with derivatives that are not finite after a reset."""

    name = "watched"

    def initial_state(self, batch):
        return dict.fromkeys(("v", "root", "logs", "ratio", "huge", "detached"), 0.0)

    def step(self, current, state):
        v = 0.5 * state.v + current + 0.25 * state.detached.detach()
        s = self.spike(v - 0.5)
        v = v * (1 - s)
        return s, ntb.State(
            v=v,
            root=(v * v).sqrt(),
            logs=0.5 * state.logs + v.abs().log() * current,
            ratio=current / v + v**-2,
            huge=(state.huge + 1e30) * 1e30 * (v + 9),
            detached=(v.abs() ** 0.3).clamp(max=1),
        )


class Rooted(ntb.Neuron):
    """The next step reads `w`, whose derivative is not finite where the current is zero."""

    name = "rooted"

    def initial_state(self, batch):
        return {"v": 0.0, "w": 0.0}

    def step(self, current, state):
        v = 0.5 * state.v + current + state.w
        return v, ntb.State(v=v, w=(current**2) ** 0.25)


def input_gradient(layer, backend, x, loss):
    layer.backend = backend
    return torch.autograd.grad(loss(*layer(x.requires_grad_())), x)[0]


def test_unread_variables_leave_the_gradient_finite(backend):
    layer, x = ntb.spiking_layer(Watched, 9), coarse(torch.randn(6, 3, 9))
    found, expected = (
        input_gradient(layer, name, x, lambda spikes, _: spikes.sum())
        for name in (backend, "torch")
    )
    assert expected.any()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reads_w", [False, True])
def test_the_last_step_gives_nan_only_if_the_loss_reads_the_singular_variable(reads_w):
    layer, x = ntb.spiking_layer(Rooted, 9), torch.rand(4, 3, 9) + 0.5
    x[-1] = 0

    def loss(output, state):
        return state.w.sum() if reads_w else output.sum()

    found, expected = (input_gradient(layer, name, x, loss) for name in ("numba", "torch"))
    assert expected.isnan().any() == reads_w
    torch.testing.assert_close(found, expected, equal_nan=True)


def neuron_with_gain(function):
    """Return a neuron whose current is multiplied by `function(parameter, batch)`."""

    class Gained(ntb.Neuron):
        name = "gained"

        def build(self):
            self.gain = nn.Parameter(torch.zeros(self.size))

        def initial_state(self, batch):
            return {"v": 0.0}

        def step(self, current, state):
            v = 0.5 * state.v + current * function(self.gain, len(current))
            return v, ntb.State(v=v)

    return Gained


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-100, 100)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda gain, batch: gain * torch.arange(batch)[:, None], "another batch size"),
        (lambda gain, batch: gain.expand(batch, -1).cumsum(0), "treats samples differently"),
        (lambda gain, batch: gain[:batch, None], "treats samples differently"),
        (lambda gain, batch: ClippedGradient.apply(gain), "gradient nonlinearly"),
        (lambda gain, batch: gain.max().item(), "tensor's value"),
    ],
)
def test_a_step_that_is_right_only_for_todays_parameters_is_refused(function, reason):
    with pytest.raises(compiler.Unsupported, match=reason):
        compiler.compile_layer(ntb.spiking_layer(neuron_with_gain(function), 6), CPU)


def test_a_parameter_that_is_copied_for_each_sample_compiles():
    def gain(parameter, batch):
        return (parameter.repeat(batch, 1) + torch.ones(batch, 1)).sigmoid()

    layer = ntb.spiking_layer(neuron_with_gain(gain), 6)
    nn.init.normal_(layer.neuron.gain)
    assert assert_layer_twins(layer, steps=3)["grad.neuron.gain"].any()


def test_operations_equal_their_names():
    assert all(op == op.name.lower() for op in compiler.Op)


@pytest.mark.parametrize("source", ["x", "v", "input.weight", "neuron.coupling_logit", "scale"])
def test_a_second_derivative_raises(source, backend):
    layer = ntb.spiking_layer("tclif", 8, in_features=3, surrogate="sigmoid", backend=backend)
    x = torch.rand(3, 2, 4).permute(2, 1, 0).requires_grad_()
    name = next(name for name in layer.initial_state(2, x) if name != "s")
    v, scale = torch.rand(2, 8, requires_grad=True), torch.ones((), requires_grad=True)
    sources = {"x": x, "v": v, "scale": scale, **dict(layer.named_parameters())}
    total = (scale * layer(x, {name: v})[0]).sum()
    (slope,) = torch.autograd.grad(total, v, create_graph=True)
    penalized = total + slope.square().sum()
    with pytest.raises(ntb.UserError, match='backend="torch"'):
        torch.autograd.grad(penalized, sources[source], retain_graph=True)
    with pytest.raises(ntb.UserError, match='backend="torch"'):
        penalized.backward()


def test_create_graph_alone_gives_the_first_derivative(backend):
    layer = ntb.spiking_layer("tclif", 8, in_features=3, surrogate="sigmoid", backend=backend)
    coarsen_weights(layer)
    x = torch.rand(4, 2, 3, requires_grad=True)
    sources = [x, *layer.parameters()]
    expected = torch.autograd.grad(layer(x)[0].sum(), sources)
    total = checkpoint(lambda: layer(x)[0].sum(), use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(total, sources, create_graph=True), expected)


def test_a_public_name_that_loads_during_the_step_does_not_make_it_impure(monkeypatch):
    layer = ntb.spiking_layer("lif", 6)
    monkeypatch.delitem(vars(ntb), "State", raising=False)
    assert compiler.compile_layer(layer, CPU).crosses_time
