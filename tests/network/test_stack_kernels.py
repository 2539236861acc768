"""A whole network in one pass of kernels, against the plain loop."""

import pytest
import torch
from strangers import STRANGERS
from twins import assert_network_twins, assert_same, coarse, network_outcome, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.layers.activity import recording
from ntb_tasks.binary_adding import BinaryAdding


def random_batch(steps=15, size=9, *, padded=False):
    lengths = torch.randint(1, steps + 1, (size,)) if padded else None
    return ntb.Batch(coarse(torch.rand(steps, size, 2)), torch.randint(10, (size,)), lengths)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("readout", ["last", "mean", "sum"])
@pytest.mark.parametrize("recurrent", [False, True])
def test_readouts(readout, recurrent, padded):
    network = tiny_trainer(
        ["tclif"], hidden=(37, 70, 5), readout=readout, recurrent=recurrent
    ).network
    batch = random_batch(padded=padded)
    assert network.plan(batch).body == "stack"
    outcome = assert_network_twins(network, batch)
    assert outcome["body.layers.0.neuron.coupling_logit"].any()


@pytest.mark.parametrize("neuron", STRANGERS)
def test_strangers(neuron):
    network = tiny_trainer([neuron], hidden=(18, 9), recurrent=True, readout="mean").network
    assert assert_network_twins(network, random_batch())["body.layers.0.input.weight"].any()


class SquaredError(BinaryAdding):
    name = "squared-error"

    def loss(self, logits, targets):
        return (logits - targets[:, None]).square().mean()


def test_a_task_with_its_own_loss():
    network = tiny_trainer(["lif"], SquaredError, hidden=(20, 20), readout="mean").network
    assert assert_network_twins(network, random_batch(steps=70))["loss"] > 5


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_padding_changes_neither_gradients_nor_rates(backend):
    network = tiny_trainer(["lif"], hidden=(20, 20), readout="mean", threshold=0.1).network
    short = random_batch(steps=66)
    padded = torch.cat([short.inputs, torch.ones(70, 9, 2)])
    found = []
    for batch in (short, ntb.Batch(padded, short.targets, torch.full((9,), 66))):
        with recording(network.body.chain()) as activities:
            found.append((network_outcome(network, batch, backend), activities))
    assert_same(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]
    assert found[0][1][1].output.nonzero > 0


def test_a_label_outside_the_classes_is_an_error():
    network = tiny_trainer(["lif"]).network
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        network.backward(ntb.Batch(torch.rand(5, 2, 2), torch.tensor([3, 10])))
