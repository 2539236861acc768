"""A whole network in one pass of kernels, against the plain loop."""

import pytest
import torch
from bodies import EachStep, network_for
from strangers import STRANGERS
from twins import assert_network_twins, assert_same, coarse, network_outcome, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.checking.plans import plan_fault
from neurobench_temporal.layers.activity import recording
from neurobench_temporal.layers.agreement import coarsen_weights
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


STEPWISE = [
    (EachStep, {}, "fused"),
    (EachStep, {"readout_decay": 0.75, "step_dropout": 0.5, "recurrent": True}, "fused"),
    (EachStep, {"readout_filter": "learned-tau", "readout_bias": "none"}, "fused"),
    (EachStep, {"readout_filter": "double", "rate_penalty": 0.5}, "task"),
    ("binary-adding", {"dropout": 0.5, "step_dropout": 0.5, "readout": "mean"}, "fused"),
    ("binary-adding", {"readout": "step-loss", "readout_decay": 0.5, "dropout": 0.5}, "task"),
    ("binary-adding", {"readout": "max", "readout_filter": "learned-tau"}, "task"),
]


@pytest.mark.parametrize("number", range(len(STEPWISE)))
def test_logits_at_every_step_and_dropout_stay_in_the_stack(number):
    task, settings, loss = STEPWISE[number]
    classes, steps = (3, 19)[number % 2], (70, 9)[number > 1]
    network = network_for([], task, (2, classes, steps), hidden=(37, 5), threshold=0.1, **settings)
    network.task.label_smoothing = 0.25 * (number % 2)
    batch = random_batch(steps, padded=number % 3 == 1)
    targets = torch.randint(classes, (steps, 9) if network.task.per_step else (9,))
    targets[0] = ntb.UNLABELLED
    batch = batch._replace(targets=targets)
    plan = network.plan(batch, ntb.LearningRule())
    assert (plan.body, plan.loss) == ("stack", loss)
    network.switched_off = frozenset(["loss chunks", "time chunks"])
    assert plan_fault(network, batch, ntb.LearningRule())[0] is None


@pytest.mark.parametrize(
    ("plugins", "task", "settings"),
    [
        ([], EachStep, {"readout_decay": 0.75, "step_dropout": 0.5}),
        ([], EachStep, {"readout_filter": "double", "rate_penalty": 0.5}),
        (["sdbp"], "binary-adding", {"readout": "last"}),
        (["delrec"], "binary-adding", {"readout": "mean", "recurrent": True}),
    ],
)
@pytest.mark.parametrize("window_rows", [22, 512])
def test_samples_that_end_in_any_window(monkeypatch, window_rows, plugins, task, settings):
    monkeypatch.setattr("ntb_backends.numba_cpu.sweep._WINDOW_ROWS", window_rows)
    network = network_for(plugins, task, (2, 10, 140), hidden=(19, 5), threshold=0.1, **settings)
    lengths = torch.tensor([1, 2, 3, 22, 23, 44, 64, 65, 139])
    targets = torch.randint(10, (140, 9) if network.task.per_step else (9,))
    batch = ntb.Batch(coarse(torch.rand(140, 9, 2)).requires_grad_(), targets, lengths)
    assert network.plan(batch, ntb.LearningRule()).body == "stack"
    coarsen_weights(network)
    outcomes = []
    for backend in ("numba", "torch"):
        batch.inputs.grad = None
        outcomes.append(network_outcome(network, batch, backend) | {"x": batch.inputs.grad})
    assert_same(*outcomes)
    assert outcomes[0]["x"].any()


def test_a_per_step_task_gives_its_state_to_whoever_may_go_on():
    network = network_for([], EachStep, (2, 3, 9), hidden=(5,))
    batch = random_batch(9)._replace(targets=torch.zeros(9, 9, dtype=torch.int64))
    assert network.backward(batch)[1].body[0].t == network.predict(batch)[2].body[0].t == 9


def test_a_label_outside_the_classes_is_an_error():
    network = tiny_trainer(["lif"]).network
    with pytest.raises(IndexError, match="Target 10 is out of bounds"):
        network.backward(ntb.Batch(torch.rand(5, 2, 2), torch.tensor([3, 10])))
