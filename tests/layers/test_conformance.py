"""Every installed backend, on every device here: the reference's results, or a refusal."""

import re

import pytest
import torch
from strangers import STRANGERS
from twins import (
    TINY,
    assert_same,
    coarsen_weights,
    layer_outcome,
    random_call,
    tiny_trainer,
)

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed

BACKENDS = installed().of_kind("backend")
NEURONS = list(installed().of_kind("neuron"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[name for name in BACKENDS if name != "torch"])
def backend(request, device):
    backend = BACKENDS[request.param]()
    layer, x = ntb.spiking_layer("lif", 3).to(device), torch.zeros(1, 1, 3, device=device)
    if reason := backend.unavailable() or backend.refusal(layer, x):
        pytest.skip(f"{backend.name} on {device}: {reason}")
    return backend


class OnDevice(torch.nn.Module):
    """A layer on its device, with arguments and results on the CPU."""

    def __init__(self, layer, device):
        super().__init__()
        self.layer, self.device = layer.to(device), device

    def run(self, x, state):
        spikes, final = self.layer.run(
            x.to(self.device), {name: value.to(self.device) for name, value in state.items()}
        )
        return spikes.cpu(), {name: final[name].cpu() for name in sorted(final)}


def conform(backend, device, layer, x, state, cuts=()):
    """Return the reference's outcome."""
    moved = OnDevice(layer, device)
    layer.backend = "torch"
    torch.cuda.manual_seed(1)
    expected = layer_outcome(moved, x, state, cuts)
    torch.cuda.manual_seed(1)
    layer.backend = backend.name
    if reason := backend.refusal(layer, x.to(device)):
        with pytest.raises(ntb.UserError, match=re.escape(reason)):
            moved.run(x, state)
        return expected
    assert_same(layer_outcome(moved, x, state, cuts), expected)
    assert layer.backend_used == backend.name
    with torch.no_grad():
        torch.manual_seed(1)
        first = moved.run(x.tensor_split(list(cuts))[0], state)[0]
    assert_same({"spikes": first}, {"spikes": expected["spikes"][: len(first)]})
    return expected


def conform_at_random(backend, device, neuron, size=13, steps=37, batch=3, cuts=(), **options):
    layer = ntb.spiking_layer(neuron, size, max_steps=steps, **options)
    coarsen_weights(layer)
    x, state = random_call(layer, steps, batch)
    state = {name: value.detach().mT.contiguous().mT for name, value in state.items()}
    state = {name: value.requires_grad_() for name, value in state.items()}
    return conform(backend, device, layer, x, state, cuts)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("neuron", [*NEURONS, *map(slow, STRANGERS)])
def test_feed_forward(backend, device, neuron):
    lively = {"threshold": 0.25} if neuron == "brf" else {}
    outcome = conform_at_random(backend, device, neuron, in_features=5, cuts=(1, 3), **lively)
    assert outcome["spikes"].any()
    assert outcome["grad.x"].any()


@pytest.mark.parametrize(
    "neuron",
    [
        name if name in ("lif", "plif", "glif") else slow(name)
        for name in NEURONS
        if installed().components[name].stepwise
    ],
)
def test_recurrent(backend, device, neuron):
    outcome = conform_at_random(backend, device, neuron, steps=11, in_features=5, recurrent=True)
    assert outcome["grad.layer.recurrent.weight"].any()


@pytest.mark.parametrize(("steps", "batch", "size"), [(1, 1, 1), (2, 7, 1), (65, 1, 67)])
@pytest.mark.parametrize("neuron", ["lif", slow("spsn"), slow("glif"), slow("tclif")])
def test_odd_sizes_of_a_transposed_current(backend, device, neuron, steps, batch, size):
    conform_at_random(backend, device, neuron, size, steps, batch)


@pytest.mark.parametrize(
    ("neuron", "options"),
    [
        ("lif", {"decay": 0.0}),
        ("lif", {"decay": 1.0}),
        ("lif", {"decay": 0.9, "threshold": 0.3}),
        ("lif", {"reset": "soft"}),
        ("lif", {"detach_reset": True}),
        ("lif", {"rule": "tstbp", "truncation": 4}),
        ("lif", {"rule": "eprop", "in_features": 5, "recurrent": True}),
        ("lif", {"surrogate": "asgl", "asgl_init_p": 0.5}),
        slow("lif", {"normalization": "tdbn"}),
        ("plif", {"decay_logit_init": 1.3}),
        ("spsn", {"kernel_size": 1}),
        slow("lif", {"rule": "notd"}),
        slow("lif", {"rule": "ottt", "in_features": 5}),
        slow("plif", {"detach_reset": True, "surrogate": "multi-gaussian"}),
        slow("clif", {"benchmark_variant": True}),
        slow("clif", {"detach_reset": True}),
        slow("glif", {"detach_reset": True}),
        slow("glif", {"surrogate": "asgl"}),
        slow("spsn", {"surrogate": "asgl", "kernel_size": 5}),
        slow("alif", {"rule": "ottt", "trace_decay": 0.5, "in_features": 5}),
    ],
    ids=str,
)
def test_options_rules_and_surrogates(backend, device, neuron, options):
    assert conform_at_random(backend, device, neuron, steps=11, **options)["grad.x"].any()


@pytest.mark.parametrize(
    ("neuron", "options"),
    [
        ("lif", {}),
        ("lif", {"surrogate": "sigmoid", "surrogate_width": 0.7}),
        ("plif", {"surrogate": "triangle", "surrogate_width": 0.7}),
        ("lif", {"reset": "soft"}),
        ("spsn", {"kernel_size": 1}),
        slow("clif", {}),
        slow("glif", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
def test_a_potential_at_the_threshold_does_not_fire(backend, device, neuron, options, training):
    layer = ntb.spiking_layer(neuron, 31, max_steps=6, **options).train(training)
    for parameter in layer.parameters() if neuron == "glif" else ():
        parameter.data.zero_()  # Every gate is a half, so its arithmetic is exact too.
    x = (torch.randint(-1, 5, (6, 5, 62)) / 4)[..., ::2].requires_grad_()
    expected = conform(backend, device, layer, x, {})
    layer.backend = "torch"
    just_above = layer(x.to(device) + 1e-5)[0].cpu()
    assert (just_above[0] > expected["spikes"][0]).any()


def test_another_precision(backend, device):
    layer = ntb.spiking_layer("plif", 5).double()
    conform(backend, device, layer, torch.rand(7, 3, 5).double().requires_grad_(), {})


def test_a_checkpoint_moves_between_backends(backend, device, tmp_path):
    keys = {"hidden": (9, 7), "threshold": 0.25, "device": device}
    for source, target in [(backend.name, "torch"), ("torch", backend.name)]:
        result = ntb.run(
            "binary-adding", "plif", backend=source, epochs=1, out=tmp_path, **TINY, **keys
        )
        assert set(result.backends.values()) == {source}
        weights = torch.load(result.folder / "checkpoint.pt", weights_only=True)["model"]
        assert weights["body.layers.0.neuron.decay_logit"] != 0
        logits = []
        for name in (source, target):
            trainer = tiny_trainer(["plif"], backend=name, seed=1, **keys)
            trainer.network.load_state_dict(weights)
            batch = next(trainer.data.test.batches(30)).to(device)
            logits.append({"logits": trainer.network.eval().predict(batch)[0]})
        assert logits[0]["logits"].std(0).any()
        assert_same(*logits)
