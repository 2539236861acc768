"""A body's shorter way to its last step, against the whole sequence."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from bodies import EachStep, small
from twins import assert_same, gradients, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.base.precision import without_tf32
from neurobench_temporal.layers.activity import recording
from neurobench_temporal.runs.config.assembly import check_fit
from ntb_plugins.architectures.tcn import TCN

VARIANTS = [
    ("tcn", {"hidden": (6, 5, 5)}),
    ("tcn", {"kernel_size": 1}),
    ("tcn", {"kernel_size": 4}),
    ("spiking-tcn", {"hidden": (6, 5, 5)}),
    ("spiking-tcn", {"t_in": 3}),
    ("transformer", {"hidden": (6, 5)}),
    ("transformer", {"hidden": (6,)}),
    ("spike-driven-transformer", {}),
    ("spike-driven-transformer", {"t_in": 1}),
]


def batch_of(steps, dtype=torch.float32):
    return ntb.Batch(torch.randn(steps, 3, 3, dtype=dtype), torch.tensor([0, 1, 2]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("steps", [1, 2, 11, 24, 70])
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_last_output_equals_the_whole_sequence(name, options, steps, dtype, tolerance, device):
    network = small(name, backend="auto", **options).to(device, dtype)
    batch = batch_of(steps, dtype).to(torch.device(device))
    assert network.plan(batch).body == "last step"
    sources = {"x": batch.inputs.requires_grad_(), **dict(network.named_parameters())}
    weights = 100 * torch.randn(3, 4).to(device)
    with without_tf32(torch.device(device)):
        short, whole = (
            {"logits": logits} | gradients((logits * weights).sum(), sources)
            for logits in (network.predict(batch)[0], network(batch.inputs)[0])
        )
    assert_same(short, whole, tolerance=tolerance)
    assert whole["grad.x"].any()


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({"readout": "mean"}, None),
        ({"readout_decay": 0.5}, None),
        ({"rate_penalty": 1.0}, None),
        ({"task": EachStep}, None),
        ({}, torch.tensor([24, 7, 15])),
    ],
    ids=str,
)
def test_last_output_is_declined_where_other_steps_count(settings, lengths):
    batch = batch_of(24)._replace(lengths=lengths)
    assert "last step" in small("spiking-tcn", **settings).plan(batch).declined


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_the_memory_check_counts_no_more_than_last_output_keeps(name, options):
    body, kept = small(name, backend="auto", **options).body, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        body.last_output(torch.randn(200, 50, 3))
    assert 4 * 50 * body.kept_for_last(200) <= sum(storage.nbytes() for storage in kept.values())


def test_the_memory_check_allows_for_last_output_and_for_counting_energy(monkeypatch):
    settings = {"hidden": (30, 30), "steps": 1000, "train_size": 20, "test_size": 20}
    last, mean = (tiny_trainer(["tcn"], readout=r, **settings) for r in ("last", "mean"))
    memory = SimpleNamespace(total=10_000_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    check_fit(last.network, last.data, 20)
    with pytest.raises(ntb.UserError, match="GB of memory"):
        check_fit(mean.network, mean.data, 20)
    memory.total = 2_000_000
    with pytest.raises(ntb.UserError, match="GB of memory"):
        check_fit(last.network, last.data, 20)


def test_firing_rates_are_still_over_all_steps():
    network = small("spiking-tcn")
    with recording(list(network.spiking_layers().values())) as activities:
        network.predict(batch_of(24))
    assert {activity.output.values for activity in activities} == {24 * 3 * 6}


class Negated(TCN):
    name = "negated-tcn"

    def forward(self, x, state, lengths):
        return -super().forward(x, state, lengths)[0], None


class Forgetful(Negated):
    name = "forgetful-tcn"
    last_output = TCN.last_output


def test_a_subclass_that_changes_forward_does_not_inherit_last_output():
    network, batch = small(Negated), batch_of(24)
    assert torch.equal(network.predict(batch)[0], network(batch.inputs)[0])


def test_ntb_check_finds_a_wrong_last_output():
    (check,) = (check for check in ntb.checks(Forgetful) if "last output" in check.title)
    with pytest.raises(ntb.CheckFailed, match="steps, the output differs"):
        check()
