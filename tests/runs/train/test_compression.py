"""Training with `weight_bits` and `sparsity`."""

import json
import math

import pytest
import torch
from bodies import MODELS, small
from commands import SMALL, checkpoint, history, interrupted, numbers
from torch import nn
from torch.nn.utils.parametrizations import orthogonal
from twins import tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.network.weights import synaptic_weights
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.keys import RunKeys
from neurobench_temporal.runs.config.later_keys import LATER_KEYS
from neurobench_temporal.runs.train.compression import Compressor
from neurobench_temporal.runs.train.progress import Progress


def run(out, plugins=("lif",), **settings):
    return ntb.run("binary-adding", plugins, out=out, progress=False, **SMALL | settings)


def matrices(network):
    return [module.weight for module in network.modules() if isinstance(module, nn.Linear)]


def zero_share(tensors):
    return sum(int((t == 0).sum()) for t in tensors) / sum(t.numel() for t in tensors)


def compressed(network, **keys):
    optimizer = torch.optim.SGD(network.parameters(), 1.0)
    compressor = Compressor(network, RunKeys(epochs=1, **keys), optimizer)
    compressor.start_epoch(0)
    return compressor, optimizer


@pytest.mark.parametrize("bits", [2, 5])
def test_the_loaded_model_and_its_nir_graph_have_evenly_spaced_weights(tmp_path, bits):
    folder = run(tmp_path, weight_bits=bits, epochs=2).folder
    model = ntb.load_model(folder, backend="torch")
    for weight in matrices(model):
        levels = weight / weight.unique().diff().min()
        torch.testing.assert_close(levels, levels.round())
        assert 1 <= levels.round().abs().max() <= 2 ** (bits - 1) - 1
    nir = pytest.importorskip("nir")
    ntb.export_nir(folder, tmp_path / "model.nir")
    nodes = nir.read(tmp_path / "model.nir").nodes.values()
    exported = [torch.tensor(node.weight) for node in nodes if hasattr(node, "weight")]
    found, expected = (sorted(len(w.unique()) for w in ws) for ws in (exported, matrices(model)))
    assert found == expected


def test_steps_smaller_than_a_level_add_up():
    network = small("mlp")
    weight = network.decoder.weight
    with torch.no_grad():
        weight.fill_(1.0)[0, 0] = 0
    _, optimizer = compressed(network, weight_bits=2)
    seen = []
    for _ in range(3):
        weight.grad = torch.zeros_like(weight)
        weight.grad[0, 0] = -0.2
        optimizer.step()
        seen.append(weight[0, 0].item())
    assert seen == [0, 0, 1]


def test_the_kept_epoch_has_the_sparsity_even_if_a_denser_one_scored_better():
    trainer = tiny_trainer([], **SMALL, sparsity=0.75, epochs=4, recurrent=True)
    progress, shares = Progress(quiet=True), []
    with progress.training(0, 4, 3):
        for _ in range(4):
            trainer.run_epoch(progress)
            trainer.history[0]["valid"] = 100.0
            shares.append(zero_share(matrices(trainer.network)))
    assert shares == pytest.approx([0, 0.75 * 7 / 8, 0.75, 0.75], abs=0.01)
    assert trainer.best["epoch"] > 2
    trainer.return_to_best()
    assert zero_share(matrices(trainer.network)) >= 0.75


def test_sparsity_is_a_share_of_the_synapses_that_a_mask_allows():
    network = small("mlp", "dhlif")
    allowed = sum(int(weights.exists.sum()) for weights in synaptic_weights(network))
    assert allowed < sum(weight.numel() for weight in matrices(network))
    compressed(network, sparsity=0.5)
    assert sum(int(weight.count_nonzero()) for weight in matrices(network)) == allowed // 2


@pytest.mark.parametrize("name", ["mlp", "bn-mlp", *MODELS])
def test_every_architecture_trains_with_few_bits_and_synapses(name):
    network = small(name)
    _, optimizer = compressed(network, weight_bits=2, sparsity=0.8)
    network(torch.rand(24, 2, 3))[0].square().mean().backward()
    optimizer.step()
    tensors = [weights.values for weights in synaptic_weights(network)]
    assert all(len(tensor.unique()) <= 3 for tensor in tensors)
    assert zero_share(tensors) >= 0.8
    assert network(torch.rand(24, 2, 3))[0].isfinite().all()


@pytest.mark.parametrize("name", sorted(installed().of_kind("neuron")))
def test_no_built_in_neuron_is_refused(name):
    network = small("mlp", name)
    assert {weights.values for weights in synaptic_weights(network)} == set(matrices(network))


def test_compressed_training_takes_the_plan_of_floats():
    plan = tiny_trainer(["tclif"], weight_bits=4, sparsity=0.5).plan().describe()
    assert plan == tiny_trainer(["tclif"]).plan().describe()
    assert plan["body"] == "stack"


def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path):
    settings = {"weight_bits": 3, "sparsity": 0.6, "epochs": 5, "lr": 0.02}
    for epoch in (2, 4):
        with interrupted(epoch):
            run(tmp_path / "broken", **settings)
    results = [run(tmp_path / name, **settings) for name in ("broken", "whole")]
    assert numbers(tmp_path / "broken") == numbers(tmp_path / "whole")
    assert len(history(results[0].folder)) == 5
    remainders = [checkpoint(result.folder)["remainders"] for result in results]
    torch.testing.assert_close(*remainders, rtol=0, atol=0)


def test_footprint_and_energy_follow_bits_and_sparsity(tmp_path, cli):
    result = run(tmp_path, weight_bits=4, sparsity=0.5, epochs=1, threshold=0.1)
    assert "4/32 of that" in " ".join(cli(f"resume {result.folder}").stdout.split())
    model = ntb.load_model(result.folder, backend="torch")
    weights, test = matrices(model), model.load_data().test
    others = result.parameters - sum(weight.numel() for weight in weights)
    packed = [min(4 * w.numel(), w.numel() + 4 * int(w.count_nonzero())) for w in weights]
    expected = 4 * others + sum(math.ceil(bits / 8) + 4 for bits in packed)
    assert result.energy["neurobench"]["Footprint"] == expected
    assert result.energy["neurobench"]["ConnectionSparsity"] >= 0.5
    assert ntb.estimate_energy(model, test)["nj_per_step"] == pytest.approx(
        result.energy["nj_per_step"]
    )

    model.network.weight_bits = 2  # Too few for these weights, which then count as floats.
    floats = ntb.estimate_energy(model, test)
    assert (floats["weight_bits"], result.energy["weight_bits"]) == (32, 4)
    for narrow, wide in zip(result.energy["layers"], floats["layers"], strict=True):
        synapses = ntb.Operations(**wide["parts"]["input"])
        assert sum(synapses) > 0
        assert wide["nj"] - narrow["nj"] == pytest.approx(ntb.Costs().nanojoules(synapses) * 7 / 8)
        assert wide["bytes"] - narrow["bytes"] == pytest.approx(3.5 * sum(synapses))


class BareMatrix(ntb.Architecture):
    name = "bare-matrix"

    def build(self, blueprint):
        self.mix = nn.Parameter(torch.randn(blueprint.in_features, 4))
        self.out_features = 4

    def forward(self, x, state, lengths):
        return x @ self.mix, None


class Orthogonal(BareMatrix):
    name = "orthogonal"

    def build(self, blueprint):
        self.mix = orthogonal(nn.Linear(blueprint.in_features, 4))
        self.out_features = 4


class Excitatory(installed().components["lif"]):
    name = "excitatory"

    def input_weight(self, weight):
        return weight.exp()


@pytest.mark.parametrize(
    ("plugin", "settings", "message"),
    [
        (BareMatrix, {"weight_bits": 8}, "whether body.mix holds synaptic weights"),
        (Orthogonal, {"sparsity": 0.5}, "body.mix.weight is no parameter"),
        (Excitatory, {"sparsity": 0.5}, "excitatory.input_weight does more than mask"),
        ("lif", {"weight_bits": 16}, "expected 2 to 8, or 32"),
        ("lif", {"weight_bits": 1}, "expected 2 to 8, or 32"),
        ("lif", {"sparsity": 80}, "less than 1"),
    ],
)
def test_what_cannot_be_compressed_is_refused_by_name(tmp_path, plugin, settings, message):
    with pytest.raises(ntb.UserError, match=message):
        run(tmp_path, [plugin], **settings)
    assert not list(tmp_path.iterdir())


def test_a_run_from_before_a_key_is_averaged_with_those_that_leave_it_alone(tmp_path):
    assert LATER_KEYS.items() <= dict(RunKeys()).items()
    new = json.loads(json.dumps(run(tmp_path, epochs=1)))
    config = {key: value for key, value in new["config"].items() if key not in LATER_KEYS}
    report = ntb.report([new, new | {"config": config | {"seed": 1}}])
    assert [str(row) for row in report.comparison.rows] == ["lif"]
