"""PyTorch's own tools give the plain layer's result, or refuse by name."""

import copy
import functools
import gc
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint
from twins import assert_same, coarse, coarsen_weights, gradients

import neurobench_temporal as ntb
from neurobench_temporal.layers import compiled
from neurobench_temporal.plugin.registry import installed

slow = pytest.mark.slow
pytestmark = [
    pytest.mark.filterwarnings(f"ignore::{kind}")
    for kind in ("torch.jit.TracerWarning", "FutureWarning", "DeprecationWarning")
]


def make(neuron="lif", seed=0, **options):
    torch.manual_seed(seed)
    recurrent = installed().find(neuron, "neuron").stepwise
    options = {"in_features": 5, "recurrent": recurrent, "max_steps": 12} | options
    layer = ntb.spiking_layer(neuron, 6, **options)
    coarsen_weights(layer, 4)
    return layer


def sequence(steps=4, batch=3, seed=0):
    return coarse(2 * torch.rand(steps, batch, 5, generator=torch.Generator().manual_seed(seed)))


def outcome(call, layer, **arguments):
    """Every output, gradient and buffer of two chained calls."""
    torch.manual_seed(1)
    x = sequence().requires_grad_()
    spikes, state, *recorded = call(x, call(x)[1], **arguments)
    found = {"spikes": spikes, **state, **{f"all {k}": v for r in recorded for k, v in r.items()}}
    loss = sum(value.sum() for value in found.values())
    return found | gradients(loss, {"x": x, **dict(layer.named_parameters())}) | layer.state_dict()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "compiler", ["aot_eager", *(pytest.param(c, marks=slow) for c in ("eager", "inductor"))]
)
def test_a_compiled_layer_is_one_graph_and_stays_fused(compiler):
    layer, call = make(), {"lengths": torch.tensor([4, 1, 2]), "record": "v"}
    found = outcome(torch.compile(layer, fullgraph=True, backend=compiler), layer, **call)
    assert layer.backend_used == "numba"
    plain = make(backend="torch")
    assert_same(found, outcome(plain, plain, **call))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_a_compiled_layer_draws_and_updates_its_statistics_once(compiler):
    layer, plain = (make("adlif", surrogate="asgl", backend="torch") for _ in range(2))
    found = outcome(torch.compile(layer, fullgraph=True, backend=compiler), layer)
    assert_same(found, outcome(plain, plain))


@slow
def test_layers_copies_and_lengths_of_sequence_share_a_few_graphs():
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    first = make(backend="torch")
    layers = [make(seed=n, decay=n / 10, backend="torch") for n in range(10)]
    for n, layer in enumerate([*layers, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]):
        x = sequence(steps=2 + n)
        found = torch.compile(layer, fullgraph=True, backend=compiler)(x)[1]
        assert torch.equal(found.v, layer(x)[1].v)
    assert len(graphs) <= 2


def test_a_compiled_call_frees_its_autograd_graph():
    run = torch.compile(make(backend="torch"), fullgraph=True, backend="aot_eager")
    gc.collect()
    before = len(compiled._graphs)
    spikes = run(sequence())[0]
    assert len(compiled._graphs) == before + 1
    spikes.sum().backward()
    assert len(compiled._graphs) == before


@slow
def test_a_compiled_layer_follows_autocast():
    layer, x = make("adlif", backend="torch").eval(), torch.rand(4, 3, 5)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(x)[1], layer(x)[1])


@slow
@pytest.mark.parametrize("cause", ["delays", "hook"])
def test_what_cannot_be_one_operator_breaks_the_graph_or_is_refused(cause):
    options = {"backend": "torch", "synapses": "delrec" if cause == "delays" else None}
    layer, plain = make(**options), make(**options)
    if cause == "hook":
        for each in (layer, plain):
            each.input.register_forward_hook(lambda _, __, current: 2 * current)
    with pytest.raises(Exception, match=f"cannot be one operator.*{cause}"):
        torch.compile(layer, fullgraph=True, backend="eager")(sequence())
    torch.compiler.reset()
    assert_same(outcome(torch.compile(layer, backend="eager"), layer), outcome(plain, plain))


class Streaming(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, v, t, lengths):
        spikes, state = self.layer(x, {"v": v, "t": t}, lengths)
        return spikes, state["v"], state["t"]


def reloaded(save, load, program):
    save(program, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def exported(model, example, strict=False):
    program = torch.export.export(model, example, strict=strict)
    assert "ops.ntb" not in program.graph_module.code
    return reloaded(torch.export.save, torch.export.load, program).module()


def strictly_exported(model, example):
    return exported(model, example, strict=True)


def traced(model, example):
    return reloaded(torch.jit.save, torch.jit.load, torch.jit.trace(model, example))


@pytest.mark.parametrize(
    "convert", [exported, *(pytest.param(c, marks=slow) for c in (traced, strictly_exported))]
)
def test_a_saved_graph_has_the_spikes_the_clock_and_the_surrogate(convert):
    model, plain = Streaming(make("celif")), Streaming(make("celif", backend="torch"))
    example = torch.zeros(3, 3, 5), torch.zeros(3, 6), torch.tensor(0), torch.tensor([3, 3, 3])
    x = sequence(steps=3).requires_grad_()
    given = x, torch.rand(3, 6), torch.tensor(7), torch.tensor([1, 3, 2])

    def results(module):
        spikes, v, t = module(*given)
        return {"spikes": spikes, "v": v, "t": t} | gradients(spikes.sum(), {"x": x})

    assert_same(results(convert(model, example)), results(plain))


@slow
def test_an_export_takes_any_batch_and_the_layers_own_state():
    layer, batch, x = make(), torch.export.Dim("batch", min=2), sequence(batch=7)
    shapes = {1: batch}, [{0: batch}, {0: batch}, None]
    example = sequence(), layer(sequence())[1]
    program = torch.export.export(layer, example, dynamic_shapes=shapes, strict=False)
    state = layer(x)[1]
    assert_same(program.module()(x, state)[1], layer(x, state)[1])


def test_scripting_and_exporting_delays_are_refused():
    with pytest.raises(ntb.UserError, match=r"torch\.jit\.script cannot"):
        torch.jit.script(nn.Sequential(make()))
    with pytest.raises(ntb.UserError, match="cannot take a layer with delays"):
        torch.export.export(make(synapses="delrec"), (sequence(),), strict=False)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_activation_checkpointing_gives_the_same_gradients(backend):
    layer = make(backend=backend)
    recomputed = functools.partial(checkpoint, layer, use_reentrant=False)
    assert_same(outcome(recomputed, layer), outcome(layer, layer))


def test_a_named_backend_refuses_to_be_traced():
    layer = make(backend="numba", return_state=False)
    with pytest.raises(ntb.UserError, match=r"torch\.jit\.trace.*Choose the backend"):
        torch.jit.trace(layer, sequence())


@pytest.mark.parametrize("options", [{}, {"rule": "eprop"}, {"surrogate": "asgl"}], ids=str)
def test_torch_func_gives_each_samples_gradient(options):
    layer, x = make(**options).eval(), sequence()
    parameters = {name: 2 * value.detach() for name, value in layer.named_parameters()}

    def loss(values, sample):
        return torch.func.functional_call(layer, values, sample[:, None])[0].sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 1))(parameters, x)
    layer.load_state_dict(parameters)
    layer.backend = "torch"
    for b in range(x.shape[1]):
        expected = gradients(layer(x[:, b : b + 1])[0].sum(), dict(layer.named_parameters()))
        assert_same({f"grad.{name}": value[b] for name, value in found.items()}, expected)


@slow
def test_torch_func_gives_the_second_derivatives_of_autograd():
    layer, x = make(surrogate="sigmoid", backend="torch"), sequence(steps=3, batch=1)

    def loss(values):
        return layer(values)[0].sum()

    expected = torch.autograd.functional.hessian(loss, x)
    assert expected.any()
    assert_same({"hessian": torch.func.hessian(loss)(x)}, {"hessian": expected})


class Rounded(nn.Module):
    def forward(self, weight):
        return weight + ((8 * weight).round() / 8 - weight).detach()


TOOLS = {
    "prune": lambda module: prune.l1_unstructured(module, "weight", 0.5),
    "parametrize": lambda m: parametrize.register_parametrization(m, "weight", Rounded()),
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "older weight norm": nn.utils.weight_norm,
    "older spectral norm": nn.utils.spectral_norm,
}


@pytest.mark.parametrize("part", ["input", "recurrent"])
@pytest.mark.parametrize("tool", TOOLS)
def test_computed_weights_stay_fused_and_are_computed_once_a_call(tool, part):
    layer, plain, x = make(), make(backend="torch"), sequence()
    TOOLS[tool](module := getattr(layer, part))
    twin = nn.Linear(module.in_features, 6)
    TOOLS[tool](twin)
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    for _ in range(2):
        twin.load_state_dict(module.state_dict())
        weight = (twin(torch.eye(twin.in_features)) - twin.bias).T
        given = {f"{part}.weight": weight, f"{part}.bias": twin.bias}
        expected = torch.func.functional_call(plain, given, x)[1].v
        optimizer.zero_grad()
        found = layer(x)[1].v
        found.sum().backward()
        assert (layer.backend_used, getattr(layer, part)) == ("numba", module)
        assert_same(
            {"v": found} | {f"grad.{name}": p.grad for name, p in module.named_parameters()},
            {"v": expected} | gradients(expected.sum(), dict(twin.named_parameters())),
        )
        optimizer.step()


@slow
@pytest.mark.parametrize("tool", ["prune", "spectral norm"])
def test_computed_weights_compile(tool):
    layer, plain = make(), make(backend="torch")
    for each in (layer, plain):
        torch.manual_seed(0)
        TOOLS[tool](each.recurrent)
    found = outcome(torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)
    assert_same(found, outcome(plain, plain))


def test_a_pruned_parameter_of_the_neuron_is_never_stale():
    layer, other, x = make("celif"), make("celif", seed=1), sequence()
    for each in (layer, other):
        prune.l1_unstructured(each.neuron, "context", 0.5)
    other.load_state_dict(layer.state_dict())
    assert_same(other(x)[1], layer(x)[1])


@pytest.mark.parametrize("dtype", [pytest.param(torch.float16, marks=slow), torch.bfloat16])
@pytest.mark.parametrize("neuron", installed().of_kind("neuron"))
def test_sixteen_bits_give_the_float32_layers_spikes(neuron, dtype):
    layer, x = make(neuron, backend="torch").to(dtype), sequence()
    plain = make(neuron, backend="torch").to(dtype).float()
    results = []
    for module, values in ((layer, x.to(dtype)), (plain, x)):
        torch.manual_seed(0)
        spikes = module(values)[0]
        found = gradients(spikes.sum(), dict(module.named_parameters()))
        results.append({"spikes": spikes, **found, **module.state_dict()})
    assert results[0]["spikes"].dtype == dtype
    for name, value in results[0].items():
        assert torch.equal(value, results[1][name].to(value.dtype)), name


def test_sixteen_bits_stay_fused():
    layer = make().bfloat16()
    layer(sequence().bfloat16())
    assert layer.backend_used == "numba"


@pytest.mark.filterwarnings("ignore:.*quantize:UserWarning")
@pytest.mark.parametrize("recurrent", [False, True])
def test_dynamic_quantisation_replaces_the_synapses(recurrent):
    layer, x = make(recurrent=recurrent), sequence()
    small = torch.ao.quantization.quantize_dynamic(layer, {nn.Linear})
    assert small.input.weight().dtype == torch.qint8
    neurons = ntb.spiking_layer("lif", 6, backend="torch")
    state = neurons.initial_state(3)
    for current in small.input(x):
        _, state = neurons(current + (small.recurrent(state.s) if recurrent else 0), state)
    assert_same(small(x)[1], state)
    assert small.backend_used == ("torch" if recurrent else "numba")


def test_static_quantisation_is_refused():
    layer = make()
    layer.qconfig = torch.ao.quantization.default_qconfig
    observed = torch.ao.quantization.prepare(layer)
    observed(sequence())
    with pytest.raises(ntb.UserError, match="statically quantised"):
        torch.ao.quantization.convert(observed)(sequence())


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 1 / 64)
    for _ in range(3):
        optimizer.zero_grad()
        model(x)[0].sum((0, 2)).mean().backward()
        optimizer.step()


@slow
def test_two_processes_train_as_one_on_their_joint_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    commands = ([sys.executable, __file__, tmp_path, rank] for rank in "01")
    assert [process.wait(300) for process in [*map(subprocess.Popen, commands)]] == [0, 0]
    train(plain := make(backend="torch"), sequence(batch=4))
    for rank in "01":
        assert_same(torch.load(tmp_path / rank), plain.state_dict())


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    own = make(seed=rank, backend="numba")
    train(nn.parallel.DistributedDataParallel(own), sequence(batch=4)[:, rank::2])
    torch.save(own.state_dict(), folder / str(rank))
    torch.distributed.destroy_process_group()


def test_nested_transforms_give_higher_derivatives_as_autograd_does():
    layer = ntb.spiking_layer(
        "lif", 3, in_features=1, surrogate="sigmoid", backend="torch"
    ).double()
    x = torch.rand(4, 2, 1, dtype=torch.float64)

    def function(gain):
        return layer(gain * x)[0].sum()

    gain = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    expected, nested = function(gain), function
    for transform in (torch.func.grad, torch.func.jacfwd, torch.func.grad, torch.func.grad):
        (expected,) = torch.autograd.grad(expected, gain, create_graph=True)
        nested = transform(nested)
        torch.testing.assert_close(nested(gain.detach()), expected)
        assert expected != 0
