"""The one comparison that holds every fast path to the plain loop."""

import torch

import neurobench_temporal as ntb
from neurobench_temporal.runs.grid import expand
from neurobench_temporal.runs.runner import prepare

TINY = {"steps": 12, "train_size": 60, "valid_size": 30, "test_size": 30, "batch_size": 20}
TINY_FLAGS = "--task binary-adding " + " ".join(f"--set {k}={v}" for k, v in TINY.items())


def coarse(tensor):
    """Sums of such numbers are exact in any order, so rounding cannot flip a spike."""
    return (tensor * 64).round() / 64


def coarsen_weights(module, gain=2.0):
    with torch.no_grad():
        for part in module.modules():
            if isinstance(part, torch.nn.Linear):
                for parameter in part.parameters():
                    parameter.copy_(coarse(gain * parameter))


def assert_same(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        torch.testing.assert_close(
            found[name],
            value,
            rtol=0,
            atol=tolerance * max(1.0, float(value.detach().abs().max())),
            msg=lambda text, name=name: f"{name}: {text}",
        )


def gradients(loss, tensors):
    found = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True)
    return {f"grad.{name}": gradient for name, gradient in zip(tensors, found, strict=True)}


def layer_outcome(layer, x, state, cuts=()):
    """Spikes, final state and every gradient, with the sequence split at `cuts`."""
    torch.manual_seed(1)
    final, pieces = state, []
    for piece in x.tensor_split(list(cuts)):
        spikes, final = layer(piece, final)
        pieces.append(spikes)
    outputs = {"spikes": torch.cat(pieces), **{k: v for k, v in final.items() if k != "t"}}
    weights = torch.Generator().manual_seed(2)
    loss = sum(
        (value * torch.randn(value.shape, generator=weights)).sum()
        for name, value in outputs.items()
        if not name.endswith("_trace")
    )
    return outputs | gradients(loss, {"x": x, **state, **dict(layer.named_parameters())})


def random_call(layer, steps, batch):
    features = layer.spec.in_features or layer.width
    # Transposed, so that no axis has the stride that a kernel might assume.
    x = coarse(torch.randn(features, batch, steps)).permute(2, 1, 0).requires_grad_()
    state = {
        name: coarse(torch.rand(value.shape) if name != "s" else torch.rand(value.shape).round())
        for name, value in layer.initial_state(batch).items()
    }
    return x, {name: value.requires_grad_() for name, value in state.items()}


def assert_layer_twins(layer, steps=19, batch=7):
    coarsen_weights(layer)
    x, state = random_call(layer, steps, batch)
    outcomes = []
    for backend in ("numba", "torch"):
        layer.backend = backend
        outcomes.append(layer_outcome(layer, x, state))
        assert layer.backend_used == backend
    assert_same(*outcomes)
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
    # Scaled up, since a mean over the batch would hide errors under the tolerance.
    return {"loss": loss} | {name: 100 * grad for name, grad in found.items()}


def assert_network_twins(network, batch):
    coarsen_weights(network)
    expected = network_outcome(network, batch, "torch")
    assert_same(network_outcome(network, batch, "numba"), expected)
    return expected
