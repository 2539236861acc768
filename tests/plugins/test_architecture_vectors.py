"""Single blocks against outputs and gradients computed with the authors' classes."""

import json

import numpy as np
import pytest
import torch
from bodies import EachStep, network_for
from places import TESTS

from ntb_plugins.architectures.delays import Delays

FOLDER = TESTS / "vectors" / "architectures"
backends = pytest.mark.parametrize("backend", ["torch", "numba"])


def load(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        arrays = {key: torch.from_numpy(file[key]) for key in file if key != "options"}
        return arrays, json.loads(str(file["options"]))


def assert_matches(vector, function, parameters, arrange=lambda value: value):
    assert {f"param.{name}" for name in parameters} == {k for k in vector if "param." in k}
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(arrange(vector[f"param.{name}"]).view_as(parameter))
    x = vector["x"].requires_grad_()
    output = function(x)
    output.backward(vector["cotangent"])
    pairs = [(output, vector["output"]), (x.grad, vector["grad.x"])]
    pairs += [(p.grad, arrange(vector[f"grad.{n}"]).view_as(p)) for n, p in parameters.items()]
    for found, expected in pairs:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def affine(suffix, module, names=("W", "b")):
    return {f"{names[0]}_{suffix}": module.weight, f"{names[1]}_{suffix}": module.bias}


@backends
def test_gsn(backend):
    vector, _ = load("gsn")
    (layer,) = network_for(["gsn"], shape=(3, 2, 12), hidden=5, backend=backend).body.layers
    parameters = {"W": layer.input.weight, "b_W": layer.input.bias}
    parameters |= {"R": layer.recurrent.weight, "b_R": layer.recurrent.bias}

    def interleave(halves):
        return torch.stack(halves.chunk(2), 1)

    assert_matches(vector, lambda x: layer(x)[0], parameters, interleave)
    torch.testing.assert_close(layer(vector["x"])[1].c, vector["state.c"][-1])
    assert layer.backend_used == backend


@backends
@pytest.mark.parametrize("name", ["spiking-tcn", "spiking-tcn_tin4"])
def test_spiking_tcn(name, backend):
    vector, options = load(name)
    settings = {"hidden": (3, 4), "t_in": options["t_in"], "backend": backend}
    block = network_for(["spiking-tcn"], **settings).body.blocks[1]
    parameters = affine("skip", block.skip)
    for number, conv in enumerate((block.first, block.second), 1):
        g, v = conv.parametrizations.weight.parameters()
        parameters |= {f"g_{number}": g, f"V_{number}": v, f"b_{number}": conv.bias}
    assert_matches(vector, block, parameters)


@backends
@pytest.mark.parametrize("variant", ["", "_causal", "_tin1"])
def test_spike_driven_transformer(variant, backend):
    vector, options = load(f"spike-driven-transformer{variant}")
    task = EachStep if options["causal"] else "binary-adding"
    settings = {"hidden": 8, "feedforward": 12, "t_in": options["t_in"], "backend": backend}
    (block,) = network_for(["spike-driven-transformer"], task, (8, 2, 9), **settings).body.blocks
    parameters = affine("O", block.output) | affine(2, block.narrow)
    for suffix, layer in {"Q": block.q, "K": block.k, "V": block.v, 1: block.widen}.items():
        parameters |= affine(suffix, layer.input)
    for number, norm in enumerate((block.first_norm, block.second_norm), 1):
        parameters |= affine(number, norm, ("gamma", "beta"))
    assert_matches(vector, lambda x: block(x, None), parameters)


@pytest.mark.parametrize("most_direct_taps", [0, 100])
@pytest.mark.parametrize("name", ["dcls-delays_kernel", "dcls-delays_kernel_even"])
def test_a_layer_of_delays(name, most_direct_taps, monkeypatch):
    monkeypatch.setattr("ntb_plugins.architectures.filters.MOST_DIRECT_TAPS", most_direct_taps)
    vector, options = load(name)
    layer = Delays(3, 4, options["max_delay"])
    assert_matches(vector, layer, dict(layer.named_parameters()))
    by_lag = layer.synapses().unflatten(0, (layer.taps, 4))
    torch.testing.assert_close(by_lag.flip(0).permute(1, 2, 0), vector["kernel"])


@backends
def test_the_delay_network(backend):
    vector, _ = load("dcls-delays")
    settings = {"hidden": (4, 4), "max_delay": 5, "backend": backend}
    body = network_for(["dcls-delays"], shape=(2, 3, 8), **settings).body
    parameters = {
        f"{name}_{number}": parameter
        for number, layer in enumerate(body.all_delays, 1)
        for name, parameter in layer.named_parameters()
    }
    for number, norm in enumerate(body.norms, 1):
        parameters |= affine(number, norm, ("gamma", "beta"))
    assert_matches(vector, lambda x: body.all_logits(x, None), parameters)
