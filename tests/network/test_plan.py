"""A step takes a shortcut only where that gives what the user's own code gives."""

import collections
import json

import numpy as np
import pytest
import torch
from bodies import EachStep, network_for
from torch import nn
from twins import TINY, TINY_FLAGS, assert_same, coarse, coarsen_weights, network_outcome

import neurobench_temporal as ntb
from neurobench_temporal.checking.plans import plan_fault
from neurobench_temporal.plugin.registry import installed
from ntb_plugins.architectures.mlp import MLP
from ntb_plugins.neurons.lif import LIF

RULE = ntb.LearningRule()


def network_and_batch(*plugins, task="binary-adding", **settings):
    settings = {"hidden": (9, 7), "threshold": 0.2, **settings}
    network = network_for(list(plugins), task, (2, 10, 24), **settings)
    coarsen_weights(network)
    network.chunk_steps = 5
    targets = torch.randint(10, (24, 6) if network.task.per_step else (6,))
    return network, ntb.Batch(coarse(torch.rand(24, 6, 2)), targets)


def assert_predicts_as_forward(network, batch):
    with torch.no_grad():
        found, expected = network.predict(batch)[0], network(batch.inputs)[0]
    assert_same({"logits": found}, {"logits": expected})


class Cumulative(MLP):
    name = "cumulative"

    def forward(self, x, state, lengths):
        features, state = super().forward(x, state, lengths)
        return features.cumsum(0), state


class Rebuilt(MLP):
    name = "rebuilt"

    def build(self, blueprint):
        super().build(blueprint)
        self.dropouts[1] = nn.Sigmoid()


class Renamed(MLP):
    name = "renamed"

    def energy_formula(self, firing):
        return None


class Delayed(LIF):
    name = "delayed"

    def initial_state(self, batch):
        self.line = collections.deque([0.0] * 3)
        return {"v": 0.0}

    def step(self, current, state):
        self.line.append(current)
        return super().step(self.line.popleft() + 0 * current, state)


def test_the_default_network_takes_the_fused_stack():
    network, batch = network_and_batch(Renamed)
    plan = network.plan(batch, RULE)
    assert (plan.body, plan.loss) == ("stack", "fused")
    assert plan.taken == ("stack", "fused loss", "graph replay")


@pytest.mark.parametrize(
    ("task", "plugin", "shortcut"),
    [
        ("ptb", "stbp", "loss chunks"),
        ("ptb", "ottt", "time chunks"),
        ("binary-adding", "gsn", "stack"),
        *(
            ("binary-adding", name, "last step")
            for name in ("spiking-tcn", "spike-driven-transformer")
        ),
    ],
)
def test_built_ins_keep_their_shortcuts(task, plugin, shortcut):
    network = network_for([plugin], task, hidden=(8, 8))
    steps = (4, 2) if task == "ptb" else (2,)
    batch = ntb.Batch(torch.empty(4, 2), torch.zeros(steps, dtype=torch.int64))
    rule = next((layer.rule for layer in network.spiking_layers().values()), RULE)
    assert shortcut in network.plan(batch, rule).taken


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [(Cumulative, "replaces forward"), (Rebuilt, "replaces build"), (Delayed, "changes `line`")],
)
def test_changed_code_is_run_whole(plugin, reason):
    network, batch = network_and_batch(plugin, "sltt")
    plan = network.plan(batch, installed().find("sltt", "rule")())
    assert (plan.body, plan.time) == ("layers", "whole")
    assert reason in plan.declined["time chunks"]
    assert_predicts_as_forward(network, batch)


def test_a_forward_that_is_set_on_the_instance_is_run():
    network, batch = network_and_batch()
    network.body.forward = lambda x, *_: (x.new_ones(*x.shape[:2], 7), None)
    assert_predicts_as_forward(network, batch)


@pytest.mark.parametrize("path", ["", "body", "body.layers.1", "body.dropouts.1", "decoder"])
def test_a_forward_hook_fires_in_training_and_prediction(path):
    (network, batch), calls = network_and_batch(), []
    expected = network_outcome(network, batch, "auto")
    network.get_submodule(path).register_forward_hook(lambda *_: calls.append(path))
    assert_same(network_outcome(network, batch, "auto"), expected)
    with torch.no_grad():
        network.predict(batch)
    assert len(calls) == 2


def test_a_decoder_with_its_own_forward_sees_every_step():
    class Squashed(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    network, batch = network_and_batch(readout="mean")
    network.decoder = Squashed(7, 10)
    expected = network.decoder(network.features(batch.inputs, None, None)[0]).mean(0)
    assert_same({"logits": network.predict(batch)[0]}, {"logits": expected})


@pytest.mark.parametrize("task", ["binary-adding", EachStep])
@pytest.mark.parametrize("rule", ["stbp", "sltt"])
@pytest.mark.parametrize("kind", ["indices", "probabilities", "ignored"])
def test_every_plan_takes_the_targets_that_cross_entropy_takes(kind, rule, task):
    network, batch = network_and_batch(rule, task=task, rate_penalty=0.25 * (kind == "indices"))
    if kind == "probabilities":
        batch = batch._replace(targets=torch.rand(*batch.targets.shape, 10).softmax(-1))
    elif kind == "ignored":
        batch.targets[: len(batch.targets) // 2] = -100
    fault, plans = plan_fault(network, batch, installed().find(rule, "rule")())
    assert fault is None
    assert plans >= 2


def test_an_online_rule_that_carries_gradients_is_not_cut_into_chunks():
    class Leaky(ntb.OnlineRule):
        name = "leaky-online"

        def carry(self, value, t):
            return value

    network, batch = network_and_batch(Leaky, backend="torch")
    assert "replaces carry" in network.plan(batch, Leaky()).declined["time chunks"]


def test_ntb_check_finds_a_chain_that_is_renewed_wrongly():
    wrong = type("Wrong", (Cumulative,), {"name": "wrong", "chain": MLP.chain})
    (check,) = (check for check in ntb.checks(wrong) if "every plan" in check.title)
    with pytest.raises(ntb.CheckFailed, match="stack, the loss differs"):
        check()


def test_a_dry_run_shows_the_plan_that_the_result_records(cli):
    flags = f"run {TINY_FLAGS} --plugin tdbn --set dropout=0.5 --epochs 1"
    plan = json.loads(cli(f"{flags} --dry-run --json").stdout)["plan"]
    assert plan == json.loads(cli(f"{flags} --json").stdout)["plan"]
    assert plan["layers"]["layers.0"] == {"backend": "numba", "input": "outside"}
    assert plan["declined"]["stack"] in cli(f"{flags} --dry-run").stdout


def test_a_dry_run_downloads_nothing_for_its_plan(cli):
    result = cli("run --task ps-mnist --dry-run --data-dir empty")
    assert (result.exit_code, "No plan: There is no" in result.stdout) == (0, True)


def test_a_run_with_numpy_noise_repeats_and_leaves_the_callers_generator_alone(tmp_path):
    class Noisy(LIF):
        name = "noisy"

        def step(self, current, state):
            return super().step(current + np.random.randn(), state)

    histories = []
    for seed in range(2):
        np.random.seed(seed)
        run = ntb.run("binary-adding", Noisy, out=tmp_path / str(seed), epochs=1, hidden=4, **TINY)
        histories.append(run.energy["nj_per_step"])
        assert np.random.rand() == np.random.RandomState(seed).rand()
    assert histories[0] == histories[1]


@pytest.mark.parametrize("plugin", [Cumulative, Delayed])
def test_a_loaded_model_steps_as_its_changed_code_runs(plugin, tmp_path):
    run = ntb.run("binary-adding", plugin, out=tmp_path, epochs=1, hidden=8, threshold=0.1, **TINY)
    model, x, state = ntb.load_model(run.folder, plugin), 4 * torch.rand(9, 3, 2), None
    for row in x:
        logits, state = model.step(row, state)
    assert not model.streams
    assert_same({"logits": logits}, {"logits": model(x)})
