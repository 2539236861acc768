"""Counting a chain of layers from its spikes gives what watching every operator gives."""

import pytest
import torch
from strangers import Ternary
from twins import coarse, coarsen_weights, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.energy.measurement import Measurement


class Ramp(ntb.Neuron):
    name = "ramp"

    def initial_state(self, batch):
        return {}

    def step(self, current, state):
        return current.clamp(0, 1), ntb.State()


class OutsideTheKernel(ntb.Normalization):
    name = "outside"

    def build(self, width, neuron):
        pass

    def forward(self, current, t, mask):
        return 2 * current


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(
    ("plugins", "in_kernel"),
    [
        (["lif"], True),
        (["lif", "delta"], True),
        (["lif", OutsideTheKernel], False),
        ([Ternary], False),
        pytest.param([Ramp], False, marks=pytest.mark.slow),
        pytest.param(["lif", "delrec"], True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_chain_has_the_counts_of_the_watched_network(plugins, in_kernel, is_padded, monkeypatch):
    network = tiny_trainer(plugins, hidden=(19, 7), recurrent=True, device="cpu").network
    coarsen_weights(network)
    with torch.no_grad():
        for weight in (p for p in network.parameters() if p.dim() == 2):
            weight *= torch.rand_like(weight) < 0.6  # So that it matters which neuron fires.
    lengths = torch.tensor([90, 3, 0, 85, 1, 90, 90]) if is_padded else None
    split = ntb.TensorSplit(coarse(torch.randn(7, 90, 2)), torch.zeros(7).long(), lengths)
    watched, watch = [], Measurement._watch
    monkeypatch.setattr(Measurement, "_watch", lambda *a: watched.append(a) or watch(*a))

    found = ntb.estimate_energy(network, split, 7)
    assert bool(watched) == (not (in_kernel or is_padded))
    watched.clear()
    network.decoder.register_forward_hook(lambda *_: None)
    assert found == ntb.estimate_energy(network, split, 7)
    assert watched
    assert all(0 < row["firing_rate"] < 1 for row in found["layers"] if "layers" in row["name"])
