"""Whole runs on a GPU, against the same without a graph and against the CPU."""

import copy
import json

import pytest
import torch
from bodies import MODELS, EachStep, small
from twins import TINY, TINY_FLAGS, assert_same, coarse, coarsen_weights, gradients, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.base.precision import without_tf32
from neurobench_temporal.energy import estimate_energy
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.train.evaluation import metric_and_loss

pytestmark = pytest.mark.gpu


def assert_replay_changes_nothing(make_trainer):
    outcomes = []
    for replays in (True, False):
        trainer = make_trainer()
        recordings, record = [], trainer.recorder.record
        trainer.recorder.record = lambda w, r=record, s=recordings: s.append(w) or r(w)
        trainer.recorder = trainer.recorder if replays else None
        losses = list(trainer.train_steps(torch.Generator().manual_seed(0)))
        scores = metric_and_loss(trainer.network, trainer.data.test, 2, trainer.recorder)
        numbers = {"losses": torch.tensor(losses), "scores": torch.tensor(scores).log1p()}
        outcomes.append(numbers | trainer.network.state_dict())
        assert len(recordings) == 2 * replays
        assert not (replays and trainer.recorder.has_failed)
    assert_same(*outcomes)


@pytest.mark.parametrize(
    "plugins", [["lif"], ["celif", "asgl"], ["ltc"], ["ottt"], ["tebn"]], ids="-".join
)
def test_a_replayed_step_learns_the_same(plugins):
    sizes = {"train_size": 210, "test_size": 81}
    assert_replay_changes_nothing(lambda: tiny_trainer(plugins, recurrent=True, **sizes))


@pytest.mark.parametrize("plugin", ["lif", "adlif", "lstm"])
def test_so_does_one_that_carries_state(plugin, real_data):
    settings = {"train_size": 200, "test_size": 40, "hidden": (300, 40), "recurrent": True}
    settings |= {"recurrent": False} if plugin == "lstm" else {"threshold": 0.05}
    assert_replay_changes_nothing(lambda: tiny_trainer([plugin], "ptb", **settings))


def test_a_step_that_cannot_be_recorded_runs_without_a_graph():
    failing, plain = (tiny_trainer(["lif"], train_size=210, dropout=0.2) for _ in range(2))
    plain.recorder = None

    def wait_while_recording(gradient):
        if torch.cuda.is_current_stream_capturing():
            gradient.sum().item()

    failing.network.decoder.bias.register_hook(wait_while_recording)
    losses = []
    for trainer in (failing, plain):
        torch.manual_seed(0)
        losses.append(list(trainer.train_steps(torch.Generator().manual_seed(0))))
    assert failing.recorder.has_failed
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("task", ["ps-mnist", EachStep])
@pytest.mark.parametrize("name", ["mlp", *MODELS])
def test_an_architecture_gives_what_it_gives_on_the_cpu(name, task):
    network = small(name, task=task, steps=40, backend="auto", device="cpu", dropout=0).eval()
    coarsen_weights(network)
    x, outcomes, energies = coarse(torch.randn(40, 5, 3)), [], []
    for device in map(torch.device, ("cpu", "cuda")):
        twin = copy.deepcopy(network).to(device)
        split = ntb.TensorSplit(x.transpose(0, 1), torch.zeros(5), torch.tensor([40, 7, 7, 1, 40]))
        energies.append(estimate_energy(twin, split)["nj_per_step"])
        twin.train(name == "lstm")  # cuDNN's has no gradient in evaluation.
        with without_tf32(device):
            logits, _ = twin(x.to(device))
            learned = {key: p for key, p in twin.named_parameters() if p.requires_grad}
            found = {"logits": logits} | gradients(logits.square().sum(), learned)
        outcomes.append({key: value.cpu() for key, value in found.items()})
    assert_same(*outcomes)
    assert energies[1] == pytest.approx(energies[0], rel=1e-6)


@pytest.mark.parametrize(
    "plugin",
    [name for kind in ("neuron", "rule", "normalization") for name in installed().of_kind(kind)]
    + MODELS,
)
def test_a_run_takes_the_gpu_and_its_checkpoint_needs_none(plugin, tmp_path):
    sizes = TINY | {"train_size": 120}
    result = ntb.run("binary-adding", [plugin], out=tmp_path, epochs=2, progress=False, **sizes)
    assert result["device"] == "cuda:0"
    is_spiking = plugin not in ("tcn", "lstm", "transformer", "ssm")
    assert set(result.backends.values()) == ({"cupy"} if is_spiking else set())
    checkpoint = torch.load(result.folder / "checkpoint.pt", weights_only=True)
    assert all(tensor.is_cpu for tensor in checkpoint["model"].values())


def test_a_recurrent_run_takes_the_kernels(tmp_path):
    result = ntb.run("binary-adding", ["lmh"], out=tmp_path, epochs=2, recurrent=True, **TINY)
    assert set(result.backends.values()) == {"cupy"}


def test_a_stored_model_steps_and_records(tmp_path):
    folder = ntb.run("binary-adding", ["lmh"], out=tmp_path, epochs=1, **TINY).folder
    x, found = torch.rand(12, 3, 2).round(), []
    for device in ("cpu", "cuda"):
        model, state = ntb.load_model(folder, device=device), None
        coarsen_weights(model, gain=8)
        for row in x:
            stepped, state = model.step(row, state)
        model.record(x, [1, 2, 3])
        found.append({"whole": model(x, [12, 5, 9]).cpu(), "stepped": stepped.cpu()})
    assert_same(*found)


@pytest.mark.parametrize(
    "command",
    [
        "run --epochs 1 --plugin lif --plugin plif --jobs 2",
        "run --epochs 1 --plugin spiking-tcn --set precision=bf16",
        "run --epochs 1 --set precision=bf16 --recurrent",
        "probe --epochs 1 --seeds 2 --jobs 0",
    ],
)
def test_a_command_trains_on_the_gpu(command, cli, tmp_path):
    outcome = cli(f"{command} {TINY_FLAGS.replace('train_size=60', 'train_size=120')}")
    assert outcome.exit_code == 0, outcome.output
    devices = {json.loads(file.read_text())["device"] for file in tmp_path.rglob("result.json")}
    assert devices == {"cuda:0"}
