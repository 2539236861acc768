"""Synapses with delays: against their authors' code, and each kernel against the plain loop."""

import pytest
import torch
from cuda_emulator import emulate
from strangers import Branched
from test_vectors import files, read, section
from twins import (
    TINY,
    assert_layer_twins,
    assert_network_twins,
    assert_same,
    gradients,
    layer_outcome,
    random_call,
    tiny_trainer,
)

import neurobench_temporal as ntb
from neurobench_temporal.energy import estimate_energy
from ntb_backends.cupy_cuda.driver import Limits

slow = pytest.mark.slow
SHORT = {"synapses": "delrec", "recurrent": True, "sigma": 1.5, "delay_scale": 3}


@pytest.fixture
def backend(request, monkeypatch):
    if request.param == "cupy":
        emulate(monkeypatch)
    return request.param


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


@on("torch", pytest.param("numba", marks=slow), pytest.param("cupy", marks=slow))
@files("synapses/delrec*.npz")
def test_delrec_matches_its_authors_code(path, backend):
    options, tensors = read(path)
    x, stored = tensors["x"].requires_grad_(), section(tensors, "param.")
    options |= {"learn_spread": "spread_logit" in stored, "per_synapse": stored["delay"].dim() > 1}
    layer = ntb.spiking_layer(
        options.pop("plugin"), 8, synapses="delrec", backend=backend, **options
    )
    parameters = {name.removeprefix("synapses."): p for name, p in layer.named_parameters()}
    assert parameters.keys() == stored.keys()
    for name, value in stored.items():
        parameters[name].data.copy_(value)
    if options["per_synapse"] and backend != "torch":
        with pytest.raises(ntb.UserError, match="a delay for each synapse"):
            layer(x)
        return

    spikes, state = layer(x)

    assert torch.equal(spikes, tensors["spikes"])
    found = gradients((spikes * tensors["cotangent"]).sum(), {"x": x, **parameters})
    found |= {"final.s": state.s, "final.v": state.v}
    assert_same(found, {k: v for k, v in tensors.items() if k.startswith(("grad.", "final."))})


@files("synapses/axonal.npz")
def test_axonal_matches_its_authors_code(path):
    options, tensors = read(path)
    layer = ntb.spiking_layer("lif", 5, in_features=8, synapses="axonal", **options)
    x = tensors["x"].requires_grad_()
    parameters = {"weight": layer.input.weight, "position": layer.synapses.position}
    for name, value in section(tensors, "param.").items():
        parameters[name].data.copy_(value)
    output, _ = layer.feed(torch.cat([x, torch.zeros(3, 3, 8)]), layer.initial_state(3))
    found = gradients((output * tensors["cotangent"]).sum(), {"x": x, **parameters})
    assert_same(
        found | {"output": output},
        {k: v for k, v in tensors.items() if k.startswith(("grad.", "output"))},
    )


@on("numba", "cupy")
@pytest.mark.parametrize(
    ("neuron", "options"),
    [
        ("lif", SHORT),
        pytest.param("lif", {"synapses": "axonal", "max_delay": 6}, marks=slow),
        pytest.param("adlif", SHORT | {"recurrent_dropout": 0.5}, marks=slow),
        pytest.param("ltc", SHORT, marks=slow),
        pytest.param(Branched, SHORT, marks=slow),
    ],
)
def test_kernels_match_the_plain_loop_whole_and_split(neuron, options, backend):
    layer = ntb.spiking_layer(neuron, 37, in_features=5, **options)
    outcome = assert_layer_twins(layer, 29, 5, backend)
    assert all(g.any() for name, g in outcome.items() if "synapses" in name or "history" in name)
    if layer.streams:
        x, state = random_call(layer, 29, 5)
        whole = layer_outcome(layer, x, state)
        for layer.backend in (backend, "torch"):
            assert_same(layer_outcome(layer, x, state, cuts=(1, 4, 23)), whole)


@slow
@pytest.mark.parametrize("reverse", [False, True])
def test_a_history_that_several_blocks_share_matches_the_plain_loop(reverse, monkeypatch):
    driver = emulate(monkeypatch, Limits(multiprocessors=7, shared_bytes=4_000), reverse)
    assert_layer_twins(ntb.spiking_layer("lif", 45, in_features=3, **SHORT), 17, 19, "cupy")
    assert driver.launched[0][0].cooperative


def test_a_stack_with_delays_matches_the_plain_loop_over_several_windows():
    trainer = tiny_trainer(["delrec"], recurrent=True, hidden=(35, 9), steps=150, threshold=0.1)
    assert trainer.plan().body == "stack"
    batch = next(trainer.data.train.batches(7))
    assert assert_network_twins(trainer.network, batch)["body.layers.0.synapses.delay"].any()
    (layer, _), logits = trainer.network.eval().spiking_layers().values(), []
    for layer.backend in ("numba", "torch"):
        logits.append({"logits": trainer.network.predict(batch)[0]})
    assert_same(*logits)


def test_a_state_still_fits_after_the_longest_delay_has_changed():
    layer = ntb.spiking_layer("lif", 4, backend="torch", **SHORT)
    _, state = layer(torch.ones(3, 2, 4))
    layer.synapses.delay.data += 5
    _, after = layer(torch.zeros(1, 2, 4), state)
    assert after.history.shape[1] == state.history.shape[1] + 5
    assert torch.equal(after.history[:, 1:3], state.history[:, :2])


def test_delrec_narrows_and_rounds_between_epochs_at_a_rate_of_its_own():
    trainer = tiny_trainer(["delrec"], recurrent=True, backend="torch", hidden=(6,))
    (layer,) = trainer.network.spiking_layers().values()
    assert [group["lr"] for group in trainer.optimizer.param_groups][1:] == [0.05]
    layer.synapses.start_epoch(1, 50)
    assert layer.state_dict()["synapses.spread"] == pytest.approx(10 * 0.95**2)
    assert torch.equal(layer.synapses.delay, layer.synapses.delay.round())


def test_energy_counts_each_lag_and_leaves_spikes_on_their_way_out_of_neurobench():
    trainer = tiny_trainer(["delrec"], recurrent=True, backend="torch", hidden=(6,), sigma=1)
    (layer,) = trainer.network.spiking_layers().values()
    layer.input.bias.data.fill_(100)  # Every neuron fires at each of the 12 steps.
    layer.synapses.delay.data.fill_(4)  # Spikes arrive after 4, 5 and 6 steps.
    found = estimate_energy(trainer.network, trainer.data.test)
    assert found["layers"][0]["parts"]["recurrent"]["acs"] == 3 * 6 * 6
    layer.recurrent.weight.data.zero_()
    without = estimate_energy(trainer.network, trainer.data.test)
    counts = [e["neurobench"]["SynapticOperations"]["Effective_ACs"] for e in (found, without)]
    assert counts[0] - counts[1] == pytest.approx((8 + 7 + 6) * 6 * 6)


@pytest.mark.parametrize(
    ("plugins", "settings", "message"),
    [
        (["delrec"], {}, "Pass --recurrent"),
        (["delrec", "ottt"], {"recurrent": True}, "back-propagation through time"),
        (["axonal", "lstm"], {}, "no place for the synapses"),
        (["delrec"], {"recurrent": True, "delay_range": (5, 1)}, "a low and a high end"),
    ],
)
def test_delays_that_cannot_apply_are_refused(plugins, settings, message):
    with pytest.raises(ntb.UserError, match=message):
        tiny_trainer(plugins, **settings)


@slow
def test_a_stack_with_delays_and_a_folded_batch_norm_matches_the_plain_loop():
    trainer = tiny_trainer(["adlif", "delrec"], recurrent=True, hidden=(9, 7), delay_scale=2)
    assert trainer.plan().body == "stack"
    assert_network_twins(trainer.network, next(trainer.data.train.batches(20)))


@pytest.mark.parametrize("name", ["delrec", "axonal"])
def test_a_stored_run_with_delays_streams_and_is_not_exported_without_them(name, tmp_path):
    settings = {**TINY, "steps": 40, "hidden": (6,), "threshold": 0.1, "backend": "torch"}
    result = ntb.run("binary-adding", [name], recurrent=True, epochs=2, out=tmp_path, **settings)
    model, x, state = ntb.load_model(result.folder), torch.rand(40, 3, 2), None
    for row in x:
        logits, state = model.step(row, state)
    assert_same({"logits": logits}, {"logits": model(x)})
    pytest.importorskip("nir")
    with pytest.raises(ntb.UserError, match="no NIR form"):
        ntb.export_nir(result.folder, tmp_path / "network.nir")
