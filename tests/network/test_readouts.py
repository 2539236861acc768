"""The filters and pools of the readout: their vectors, every plan, padding and loaded models."""

import json
import math

import numpy as np
import pytest
import torch
from bodies import EachStep, network_for
from places import TESTS
from torch import nn
from twins import TINY, TINY_FLAGS, assert_same, coarse, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.checking.plans import plan_fault
from neurobench_temporal.network.filters import leaky_sum
from neurobench_temporal.network.model import NoDecoder
from neurobench_temporal.runs.train.evaluation import metric_and_loss

FILTERS = [
    {},
    {"readout_decay": 0.75},
    {"readout_filter": "learned-tau", "readout_tau": 4, "readout_bias": "none"},
    {"readout_filter": "learned-decay"},
    {"readout_filter": "double", "readout_decay": 0.5},
]
POOLS = ["last", "mean", "sum", "softmax-sum", "max", "step-loss"]
SMALL = {"hidden": (7,), "threshold": 0.2, "backend": "torch"}
each_filter = pytest.mark.parametrize("keys", FILTERS, ids=lambda k: "-".join(map(str, k.values())))


def network_with(*plugins, task="binary-adding", **keys):
    return network_for(list(plugins), task, (2, 8, 24), **SMALL | keys)


class Passing(nn.Module):
    has_readout = True

    def forward(self, x, state, lengths):
        return x, None


@pytest.mark.parametrize(
    "path", sorted((TESTS / "vectors" / "readouts").glob("*.npz")), ids=lambda path: path.stem
)
def test_a_readout_matches_its_vector(path, monkeypatch):
    with np.load(path) as file:
        options = json.loads(str(file["options"]))
        vector = {key: torch.from_numpy(file[key]) for key in file if key != "options"}
    decay = math.exp(-1 / options["tau"]) if "tau" in options else options.get("decay", 0)
    network = network_with(
        readout=options["pool"],
        readout_skip=options["skip"],
        readout_filter=options["filter"],
        readout_decay=decay,
        readout_syn_decay=options.get("syn_decay", 0.8),
        readout_random_state="state0.y" in vector,
        label_smoothing=0,
    )
    network.body, network.decoder = Passing(), NoDecoder()
    monkeypatch.setattr(torch, "rand_like", lambda _: vector["state0.y"].float())
    parameters = dict(network.readout_filter.named_parameters())
    for name, parameter in parameters.items():
        parameter.data.copy_(vector[f"param.{name}"])
    z = vector["x"].float().requires_grad_()
    scores, state = network(z)
    (loss := network.loss(scores, vector["target"].long(), state, None)).backward()
    found = {"scores": scores, "loss": loss, "potential": network.filter_steps(z, None, None)[0]}
    found |= {f"grad.{name}": value.grad for name, value in (parameters | {"x": z}).items()}
    assert found.keys() >= {key for key in vector if key.startswith("grad.")}
    for key, value in found.items():
        torch.testing.assert_close(value, vector[key].float(), rtol=1e-4, atol=2e-5, msg=key)


@pytest.mark.parametrize("steps", [1, 2, 32, 33, 1100])
def test_the_leaky_sum_and_its_gradients_equal_a_loop(steps):
    x, start = torch.randn(steps, 2, 4).double(), torch.randn(2, 4).double()
    decay = torch.tensor([0, 0.3, 0.9, 0.999]).double()
    inputs = [value.requires_grad_() for value in (x, decay, start)]
    y = start
    expected = torch.stack([y := decay * y + row for row in x])
    found, weights = leaky_sum(*inputs), torch.randn_like(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, weights) for y in (found, expected))
    )


@each_filter
@pytest.mark.parametrize("readout", POOLS)
def test_a_padded_batch_gives_what_its_samples_give_alone(readout, keys):
    network = network_with(readout=readout, readout_skip=4, **keys).eval()
    x, targets, lengths = torch.rand(12, 3, 2), torch.tensor([1, 5, 2]), torch.tensor([12, 3, 7])

    def outcome(batch):
        return network.predict(batch)[0], network.backward(batch)[0][None]

    alone = [outcome(ntb.Batch(x[:n, [i]], targets[[i]])) for i, n in enumerate(lengths)]
    logits, losses = map(torch.cat, zip(*alone, strict=True))
    found = outcome(ntb.Batch(x, targets, lengths))
    torch.testing.assert_close(found, (logits, losses.mean(0, keepdim=True)))


def test_padding_stays_out_of_the_statistics_of_a_filters_batch_norm():
    network, x = network_with(readout_filter="learned-decay"), torch.rand(12, 3, 2)
    torch.testing.assert_close(network(x, None, torch.tensor([8] * 3))[0], network(x[:8])[0])


@pytest.mark.parametrize(
    ("task", "keys", "reason"),
    [
        ("binary-adding", {"readout": "mean", "readout_skip": 7, "readout_decay": 0.75}, None),
        ("binary-adding", {"readout": "sum", "readout_skip": 7, "readout_bias": "none"}, None),
        *(("binary-adding", {"readout": pool}, f"the readout {pool}") for pool in POOLS[3:]),
        *(("binary-adding", keys, f"the filter {keys['readout_filter']}") for keys in FILTERS[2:]),
        (EachStep, FILTERS[2], "the readout integrates"),
    ],
)
def test_every_plan_gives_the_plain_result_or_declines(task, keys, reason):
    network = network_with("sltt", task=task, backend="auto", **keys)
    rule, targets = network.body.layers[0].rule, torch.randint(8, (24, 6))
    batch = ntb.Batch(coarse(torch.rand(24, 6, 2)), targets if task is EachStep else targets[0])
    plan = network.plan(batch, rule)
    assert (plan.body, plan.loss == "fused") == ("stack", reason is None or task is EachStep)
    assert plan_fault(network, batch, rule)[0] is None
    network.switched_off = frozenset(["stack"])
    assert reason is None or network.plan(batch, rule).declined["time chunks"].startswith(reason)


@each_filter
def test_a_filter_carries_its_state_from_call_to_call(keys):
    network, x = network_with(task=EachStep, **keys).eval(), torch.rand(12, 3, 2)
    first, state = network(x[:5])
    torch.testing.assert_close(torch.cat([first, network(x[5:], state)[0]]), network(x)[0])


@pytest.mark.parametrize(
    ("readout", "keys"), list(zip(POOLS, [FILTERS[n] for n in (2, 1, 0, 3, 4, 2)], strict=True))
)
def test_a_loaded_model_steps_as_it_runs_whole(readout, keys, tmp_path):
    keys = TINY | SMALL | keys | {"readout": readout, "readout_skip": 3, "epochs": 1}
    model = ntb.load_model(ntb.run("binary-adding", out=tmp_path, progress=False, **keys).folder)
    model.layers["layers.0"].backend = "torch"
    x, state = 2 * torch.rand(9, 3, 2), None
    assert model.streams
    for t, row in enumerate(x, 1):
        logits, state = model.step(row, state)
        torch.testing.assert_close(logits, model(x[:t]))


def test_validation_has_the_loss_that_training_has():
    trainer = tiny_trainer([], readout="step-loss", **SMALL)
    (batch,) = trainer.data.valid.batches(30)
    found = metric_and_loss(trainer.network, trainer.data.valid, 20)[1]
    assert found == pytest.approx(trainer.network.backward(batch)[0].item())


@pytest.mark.parametrize(("keys", "macs"), list(zip(FILTERS, (0, 10, 10, 10, 20), strict=True)))
def test_energy_counts_the_filter(keys, macs):
    trainer = tiny_trainer([], **SMALL | keys)
    energy = ntb.estimate_energy(trainer.network, trainer.data.test)
    assert [row["name"] for row in energy["layers"]] == ["layers.0", "readout"]
    assert (energy["layers"][-1]["macs"], energy["uncounted"]) == (pytest.approx(macs), [])


def test_the_decoder_starts_as_asked():
    decoder = network_with(hidden=(200,), readout_init="xavier", readout_bias="zero").decoder
    assert decoder.weight.abs().max().item() == pytest.approx(math.sqrt(6 / 208), rel=0.01)
    assert not decoder.bias.any()


def test_step_dropout_draws_a_mask_for_each_step_of_every_layer():
    network = network_with(hidden=(50, 50), threshold=1e-3, step_dropout=0.25)
    x, seen = torch.rand(40, 8, 2), []
    assert network.train().chain() is None
    assert network.eval().chain()
    for layer in network.body.layers:
        nn.init.constant_(layer.input.bias, 100)  # Every neuron always fires.
    network.body.layers[1].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    output = network.train().features(x, None, None)[0]
    for kept in (seen[0], output):
        assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
        assert (kept == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
        assert (kept[0] != kept[1]).any()
    assert_same({"s": network.eval().features(x, None, None)[0]}, {"s": torch.ones(40, 8, 50)})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("readout_skip=12", "leaves none of the 12 steps"),
        ("readout_tau=5", "readout_tau is for learned-tau, and the readout_filter is fixed"),
        ("plateau_factor=0.5", "plateau_factor is for plateau"),
        ("readout_bias=none --plugin dcls-delays", "dcls-delays has a decoder of its own"),
    ],
)
def test_a_key_that_does_not_fit_is_refused(cli, tmp_path, flags, message):
    result = cli(f"run {TINY_FLAGS} --set {flags}")
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not (tmp_path / "runs").exists()
