"""A batch norm inside the kernels, against the same norm before the plain loop."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from twins import assert_same, coarsen_weights, network_outcome, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.checking.plans import plan_fault
from neurobench_temporal.runs.config.assembly import check_fit
from ntb_plugins.normalizations.layernorm import LayerNorm
from ntb_plugins.normalizations.tdbn import TDBN


def outcome(network, batch, backend):
    network = copy.deepcopy(network)
    found = network_outcome(network.train(), batch, backend)
    found = {name if name == "loss" else f"grad.{name}": value for name, value in found.items()}
    with torch.no_grad():
        found["logits"] = network.eval().predict(batch)[0]
    return found | {name: value.float() for name, value in network.named_buffers()}


def network_and_batch(plugins, hidden=(9, 5), steps=19, **settings):
    trainer = tiny_trainer(plugins, hidden=hidden, steps=steps, **settings)
    coarsen_weights(trainer.network)
    return trainer.network, next(trainer.data.train.batches(11))


@pytest.mark.parametrize(
    ("plugins", "settings"),
    [
        (["adlif"], {"recurrent": True}),
        pytest.param(["pmsn"], {}, marks=pytest.mark.slow),
        (["tdbn"], {"hidden": (7, 19, 5), "rate_penalty": 0.1}),
        (["tdbn"], {"hidden": (1, 3)}),  # Narrower than its input.
        (["tebn"], {"readout": "mean", "steps": 131}),
        (["tebn", "sdbp"], {"steps": 131}),  # Several windows.
        pytest.param(["tdbn", "asgl"], {}, marks=pytest.mark.slow),  # No whole numbers.
        pytest.param(["tdbn", "dhlif"], {"branches": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_folded_norm_gives_the_same_loss_gradients_and_statistics(plugins, settings):
    network, batch = network_and_batch(plugins, **settings)
    assert {a.layer.input_place for a in network.plan(batch).layers.values()} == {"folded"}
    assert_same(outcome(network, batch, "numba"), outcome(network, batch, "torch"), cancelling="")


def test_a_copy_of_a_folded_network_has_its_own_weights_and_is_freed():
    network, batch = network_and_batch(["tdbn"])
    expected = network.predict(batch)[0]
    twin = pickle.loads(pickle.dumps(network))
    twin.body.layers[1].input.weight.data.neg_()
    assert not torch.equal(twin.predict(batch)[0], expected)
    assert torch.equal(network.predict(batch)[0], expected)
    layer = weakref.ref(twin.body.layers[0])
    del twin
    gc.collect()
    assert layer() is None


class Squashed(TDBN):
    name = "squashed"

    def forward(self, current, t, mask):
        return super().forward(current, t, mask).tanh()


@pytest.mark.parametrize("plugins", [[], pytest.param(["ottt"], marks=pytest.mark.slow)])
def test_a_layer_norm_runs_inside_the_stack(plugins):
    network, batch = network_and_batch(["layernorm", *plugins])
    batch, rule = batch._replace(lengths=torch.arange(11) + 2), network.body.layers[0].rule
    plan = network.plan(batch, rule)
    assert (plan.body, plan.layers["layers.0"].layer.input_place) == ("stack", "normed")
    assert plan_fault(network, batch, rule)[0] is None


class SquashedRows(LayerNorm):
    name = "squashed-rows"

    def forward(self, current, t, mask):
        return super().forward(current, t, mask).tanh()


@pytest.mark.parametrize(
    "plugins", [[Squashed], [SquashedRows], ["tdbn", "adlif"], ["tdbn", "ottt"]]
)
def test_a_stage_that_is_not_affine_is_not_folded(plugins):
    network, batch = network_and_batch(plugins)
    assert "stack" in network.plan(batch).declined


def test_padding_keeps_a_norm_outside():
    network, batch = network_and_batch(["tdbn"])
    plan = network.plan(batch._replace(lengths=torch.full((11,), 7)))
    assert "padding" in plan.declined["stack"]


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False, "track_running_stats": False}]
)
def test_scale_and_shift_follow_the_options_of_the_norm(options):
    plain, fast = (ntb.SequenceBatchNorm(3, **options) for _ in range(2))
    for training in (True, True, False):
        x = torch.randn(5, 4, 3) + 2
        moments = ntb.Moments(x.mean((0, 1)), x.var((0, 1), correction=0), 20)
        scale, shift = fast.train(training).scale_and_shift(lambda found=moments: found)
        torch.testing.assert_close(x * scale + shift, plain.train(training)(x))


def test_a_folded_network_is_not_refused_for_spikes_that_it_never_stores(monkeypatch):
    settings = {"hidden": (40, 40), "steps": 100, "train_size": 100}
    fused, unfused = (tiny_trainer([norm], **settings) for norm in ("tdbn", SquashedRows))
    padded = replace(fused.data.train, lengths=torch.full((len(fused.data.train),), 70))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2_000_000))
    check_fit(fused.network, fused.data, 100)
    with pytest.raises(ntb.UserError, match="GB of memory"):
        check_fit(unfused.network, unfused.data, 100)
    with pytest.raises(ntb.UserError, match="GB of memory"):
        check_fit(fused.network, replace(fused.data, train=padded), 100)
