import gzip
import json

import pytest
import torch
from twins import tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.runs.train.evaluation import evaluate
from ntb_tasks.ps_mnist import PermutedMNIST
from ntb_tasks.ptb import PennTreebank

pytestmark = pytest.mark.usefixtures("real_data")


def test_ps_mnist_has_the_expected_permutation_and_split_sizes(real_data):
    data = PermutedMNIST().load(real_data)
    assert [len(split) for split in (data.train, data.valid, data.test)] == [55_000, 5_000, 10_000]
    raw = gzip.decompress((real_data / PermutedMNIST.files[0].path).read_bytes())
    for split, first_image in [(data.train, 0), (data.valid, 55_000)]:
        inputs = next(split.batches(50)).inputs
        for step, pixel in [(0, 529), (1, 511), (2, 328), (782, 294), (783, 723)]:
            expected = [raw[16 + 784 * (first_image + n) + pixel] / 255 for n in range(50)]
            assert inputs[step, :, 0].tolist() == pytest.approx(expected)
    assert data.test.targets[:5].tolist() == [7, 2, 1, 0, 4]


def test_ptb_windows_cover_the_text_with_targets_shifted_by_one(real_data):
    data = PennTreebank().load(real_data)
    splits = (data.train, data.valid, data.test)
    assert data.classes == 10_000
    assert [len(split.tokens) for split in splits] == [929_589, 73_760, 82_430]
    assert [sum(b.targets.numel() for b in s.batches(20)) for s in splits] == [
        928_200,
        73_500,
        82_390,
    ]
    assert data.train.batch_count(20) == 663
    first, second, *_ = data.train.batches(20)
    assert first.inputs[:25, 0].tolist() == list(range(25))
    assert torch.equal(first.targets, torch.cat([first.inputs[1:], second.inputs[:1]]))


def test_ptb_carries_state_across_windows():
    def loss(steps, windows):
        settings = {"hidden": (20, 12), "threshold": 0.02, "decay": 0.9, "recurrent": True}
        trainer = tiny_trainer([], "ptb", steps=steps, test_size=windows, **settings)
        return evaluate(trainer.network, trainer.data.test, 20).loss

    assert loss(5, 12) == pytest.approx(loss(60, 1), rel=1e-6)


def test_ptb_ties_its_weights_and_locks_its_dropout():
    network = tiny_trainer([], "ptb", hidden=(20, 12)).network
    assert network.decoder.weight is network.encoder.weight
    tokens = torch.arange(400).expand(3, -1)
    vectors = network.encoder(tokens)
    assert torch.equal(vectors[0], vectors[2])
    assert (vectors[0] == 0).all(1).float().mean() == pytest.approx(0.1, abs=0.05)
    assert (vectors == 0).float().mean() == pytest.approx(1 - 0.9 * 0.6, abs=0.05)
    assert torch.equal(network.eval().encoder(tokens)[0], network.encoder.weight[:400])


@pytest.mark.parametrize(
    "arguments",
    [
        "--task ptb --plugin celif --recurrent",
        "--task ptb --plugin pmsn",
        "--task ptb --plugin eprop --recurrent --set update_every_step=true --set steps=6",
        "--task ps-mnist --plugin tebn",
    ],
)
def test_short_run_on_real_data_uses_fused_kernels_and_the_tasks_metric(cli, arguments):
    sizes = "--set train_size=40 --set valid_size=10 --set test_size=3 --set hidden=16,8"
    result = json.loads(cli(f"run {arguments} {sizes} --epochs 1 --json").stdout)
    assert set(result["backends"].values()) == {"numba"}
    assert result["metric"] == ("perplexity" if "ptb" in arguments else "accuracy")


@pytest.mark.slow
def test_ptb_learns(tmp_path):
    sizes = {"train_size": 2000, "valid_size": 50, "test_size": 20, "steps": 10, "hidden": (32, 16)}
    assert ntb.run("ptb", out=tmp_path, epochs=2, **sizes).test < 3000
