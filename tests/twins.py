"""Assertions that a fast path agrees with the plain loop."""

import torch

import neurobench_temporal as ntb
from neurobench_temporal.layers import agreement
from neurobench_temporal.layers.agreement import coarse as coarse
from neurobench_temporal.layers.agreement import coarsen_weights, layer_outcome, random_call
from neurobench_temporal.layers.agreement import gradients as gradients
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.runner import prepare

TINY = {"steps": 12, "train_size": 60, "valid_size": 30, "test_size": 30, "batch_size": 20}
TINY_FLAGS = "--task binary-adding " + " ".join(f"--set {k}={v}" for k, v in TINY.items())


def assert_same(found, expected, tolerance=agreement.TOLERANCE, **options):
    problem = agreement.difference(found, expected, tolerance, **options)
    assert problem is None, problem


def assert_layer_twins(layer, steps=19, batch=7, backend="numba", device="cpu"):
    coarsen_weights(layer.to(device))
    x, state = random_call(layer, steps, batch, device)
    outcomes = []
    for name in (backend, "torch"):
        layer.backend = name
        outcomes.append(layer_outcome(layer, x, state))
        assert layer.backend_used == name
    # A neuron's own batch norm also cancels the scale of a normalization before it.
    twice = ("norm.norm.weight", "norm.scale") if hasattr(layer.neuron, "norm") else ()
    assert_same(*outcomes, cancelling=("bias", *twice))
    return outcomes[1]


def tiny_trainer(plugins, task="binary-adding", **settings):
    return prepare(expand([task], plugins, TINY | settings).cells[0], None)


def network_outcome(network, batch, backend, rule=None):
    for layer in network.spiking_layers().values():
        layer.backend = backend
    torch.manual_seed(1)
    network.zero_grad()
    loss, _ = (rule or ntb.LearningRule()).train_step(network, batch, None, lambda: None)
    found = {name: 0 * p if p.grad is None else p.grad for name, p in network.named_parameters()}
    return {"loss": loss} | {name: grad.clone() for name, grad in found.items()}


def assert_network_twins(network, batch):
    coarsen_weights(network)
    expected = network_outcome(network, batch, "torch")
    assert_same(network_outcome(network, batch, "numba"), expected)
    return expected
