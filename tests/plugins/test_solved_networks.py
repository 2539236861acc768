"""The architectures that solve their weights, and the runs that get them without a plugin."""

import numpy as np
import pytest
import torch
from scipy import signal
from sklearn import linear_model
from twins import assert_layer_twins

import neurobench_temporal as ntb
from neurobench_temporal.probing.plan import plan
from neurobench_temporal.runs.config.config_file import Several
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.config.stored import stored_settings
from ntb_plugins.architectures.relevance import group_scales
from ntb_plugins.architectures.ridge import Ridge, strongest_features

SMALL = {"hidden": 32, "draws": 2, "progress": False}


def tones(count, steps=40, seed=0):
    """Noisy tones of a random phase, whose class is one of three frequencies."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    angles = (0.3 + 0.4 * labels[:, None]) * np.arange(steps) + random.uniform(0, 7, (count, 1))
    return (np.sin(angles) + random.normal(0, 0.2, angles.shape))[..., None], labels


def save(folder, x, y, name="data.npz", **more):
    folder.mkdir(exist_ok=True)
    np.savez(folder / name, x=x, y=y, **more)
    return folder / name


def waves(folder):
    t = np.arange(900)[:, None]
    x = np.sin(t / 3 + np.array([0, 2])) + np.random.default_rng(0).normal(0, 0.05, (900, 2))
    np.savetxt(folder / "waves.csv", x, delimiter=",", header="a,b", comments="")
    return folder / "waves.csv"


def methods_of(path, plugins=(), **keys):
    return [
        (cell.methods["architecture"].component.name, cell.methods["neuron"].component.name)
        for cell in expand([path], plugins, keys, by_data=True).cells
    ]


def test_bandpass_potential_is_two_complex_poles_in_series():
    layer = ntb.spiking_layer("bandpass", 6, backend="torch").double()
    neuron, x = layer.neuron.requires_grad_(False), torch.randn(50, 1, 6, dtype=torch.float64)
    neuron.sees_change.copy_(torch.arange(6) % 2)
    spikes, _ = layer(x)
    for n, current in enumerate(x[:, 0].T.numpy()):
        pole = np.exp(complex(-neuron.log_damping[n].exp(), neuron.log_frequency[n].exp()))
        drive = np.diff(current, prepend=current[0]) if n % 2 else current
        z = signal.lfilter([(1 - abs(pole)) ** 2], np.poly([pole, pole]), drive)
        expected = (z * np.exp(1j * float(neuron.phase[n]))).real > float(neuron.level[n])
        assert spikes[:, 0, n].tolist() == expected.tolist()
    assert spikes.any()


def test_a_timed_bandpass_neuron_fires_only_within_its_interval():
    timed = ntb.spiking_layer("bandpass", 37, in_features=2, max_steps=19, timed_share=0.5)
    assert_layer_twins(timed)
    plain = ntb.spiking_layer("bandpass", 37, in_features=2)
    plain.load_state_dict(timed.state_dict(), strict=False)
    x, t, neuron = torch.randn(40, 3, 2), torch.arange(40)[:, None, None], timed.neuron
    is_open = (neuron.opens <= t) & (t < neuron.closes)
    assert torch.equal(timed(x)[0], plain(x)[0] * is_open)
    assert torch.equal(is_open.all(0)[0], ~neuron.is_timed) and is_open.any(0).all()
    assert torch.equal(is_open[-1, 0] & ~is_open[0, 0], neuron.is_late)
    torch.testing.assert_close(is_open[:19, 0].float().mean(0), neuron.open_share)


def test_a_bank_stored_without_timed_neurons_has_none():
    (settings,) = expand(["ps-mnist"], ["bank"], {}).cells
    config = settings.config()
    assert config["options"]["bandpass"].pop("timed_share") > 0
    assert stored_settings(config, []).flat()["bandpass.timed_share"] == 0
    assert "opens" not in ntb.spiking_layer("bandpass", 3, timed_share=0).neuron.state_dict()


def test_the_group_that_explains_the_target_gains_weight():
    x, groups = torch.randn(80, 90), torch.arange(90) % 3
    x[:, 0] = 0
    x -= x.mean(0)
    scales = group_scales(x, x[:, 1::3] @ torch.randn(30, 2), groups, torch.ones(90), [0.01, 1])
    assert scales[1] > 3 * max(scales[0], scales[2])
    assert float((x * scales).square().mean()) == pytest.approx(1)
    assert group_scales(0 * x, x[:, :1], groups, torch.ones(90), [1]).tolist() == [1] * 90


def test_bank_tells_where_a_pulse_is(tmp_path):
    labels, x = np.arange(60) % 3, np.random.default_rng(0).normal(0, 1, (60, 120, 1))
    for row, label in zip(x, labels, strict=True):
        row[20 + 30 * label :][:20] *= 4
    path = save(tmp_path, x, labels, split=np.where(np.arange(60) < 18, "train", "test"))
    assert ntb.run(path, out=tmp_path / "runs", hidden=128, draws=2, progress=False).test > 95


def test_bank_hears_the_last_steps_of_a_long_sequence(tmp_path):
    labels, x = np.arange(200) % 2, np.random.default_rng(0).normal(0, 1, (200, 600, 1))
    x[:, -3:, 0] += 4 * labels[:, None] - 2
    path = save(tmp_path, x, labels, split=np.where(np.arange(200) < 60, "train", "test"))
    assert ntb.run(path, out=tmp_path / "runs", progress=False).test > 95


def test_ridge_and_its_left_out_errors_equal_fitting_again_without_each_row():
    x, y, weights = torch.randn(9, 14).double(), torch.randn(9, 2).double(), torch.rand(9) + 0.5
    ridge = Ridge(x, y, weights)
    whole = linear_model.Ridge(0.7).fit(x, y, weights)
    np.testing.assert_allclose(ridge.solution(0.7)[0].T, whole.coef_, atol=1e-6)
    np.testing.assert_allclose(ridge.solution(0.7)[1], whole.intercept_, atol=1e-6)
    for n, error in enumerate(ridge.left_out_errors([0.7])[0] / weights.sqrt()[:, None]):
        rest = torch.arange(9) != n
        fitted = linear_model.Ridge(0.7).fit(x[rest], y[rest], weights[rest])
        np.testing.assert_allclose(error, y[n].numpy() - fitted.predict(x[n, None])[0], atol=1e-5)


@pytest.mark.parametrize("rows", [40, 200])
def test_the_features_that_explain_the_target_are_kept(rows):
    x = torch.randn(rows, 60)
    assert sorted(strongest_features(x, x[:, [7]] - x[:, [41]], 2, 0.1).tolist()) == [7, 41]


def test_a_run_without_a_plugin_learns_a_tiny_set_and_its_model_streams(tmp_path):
    x, y = tones(45)
    path = save(tmp_path, x, y, split=np.where(np.arange(45) < 9, "train", "test"))
    result = ntb.run(path, out=tmp_path / "runs", **SMALL)
    assert (result["methods"]["architecture"], result["plan"]["body"]) == ("bank", "stack")
    assert result.test == 100 and result["learned_from_valid"]
    model, state = ntb.load_model(result.folder), None
    inputs = torch.tensor(x[9:]).float().transpose(0, 1)
    for row in inputs:
        logits, state = model.step(row, state)
    assert logits.argmax(1).tolist() == y[9:].tolist()
    torch.testing.assert_close(logits, model(inputs), atol=0.5, rtol=0)


def test_valid_is_scored_before_it_is_learned_and_the_test_part_changes_nothing(tmp_path):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(70, 40, 1)), np.arange(70) % 5
    split, models = np.where(np.arange(70) < 50, "train", "test"), []
    for name in "ab":
        x[50:], y[50:] = random.normal(5, 3, (20, 40, 1)), random.permutation(y[50:])
        path = save(tmp_path / name, x, y, split=split)
        result = ntb.run(path, out=tmp_path / "runs", hidden=128, draws=2, progress=False)
        models.append(ntb.load_model(result.folder))
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)
    valid = next(models[1].load_data().valid.batches(10))
    assert (
        result.valid <= 40 < 100 * (models[1](valid.inputs).argmax(1) == valid.targets).sum() / 10
    )


@pytest.mark.parametrize(
    "keys",
    [{"valid_size": 6}, {"train_size": 12}, pytest.param({"epochs": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_valid_stays_unseen_if_sizes_are_given_or_epochs_are_chosen(tmp_path, keys):
    result = ntb.run(save(tmp_path, *tones(45)), "bank", out=tmp_path / "runs", **SMALL, **keys)
    assert not result["learned_from_valid"]
    assert result.test > 80


def test_bank_regresses_two_targets_on_sequences_of_unequal_length(tmp_path):
    x, y = tones(90)
    x[::2, 30:] = np.nan
    targets = np.stack([y + 0.5, 100.25 - 10 * y], 1)
    path = save(tmp_path, x, targets)
    result = ntb.run(path, out=tmp_path / "runs", objective="regress", **SMALL)
    assert result["metrics"]["r2"] > 0.9


def test_bank_learns_several_labels_with_class_weights(tmp_path):
    x, y = tones(60)
    path = save(tmp_path, x, np.stack([y == 0, y < 2], 1).astype(int))
    keys = {"objective": "multi-label", "class_weights": "balanced"}
    assert ntb.run(path, out=tmp_path / "runs", **keys, **SMALL).test == 100


@pytest.mark.parametrize("keys", [{}, {"label_column": "b"}], ids=["all columns", "one column"])
def test_a_forecast_comes_near_the_noise_and_holds_beyond_its_window(tmp_path, keys):
    path = waves(tmp_path)
    result = ntb.run(path, out=tmp_path / "runs", window=24, horizon=6, progress=False, **keys)
    assert result["methods"]["architecture"] == "fir" and not result["learned_from_valid"]
    assert result.test < 0.075  # The noise is 0.05, and the mean scores 0.7.
    x = torch.tensor(np.loadtxt(path, delimiter=",", skiprows=1)).float()[:, None]
    model, state = ntb.load_model(result.folder), None
    for row in x[:150]:
        forecast, state = model.step(row, state)
    torch.testing.assert_close(forecast, model(x[:150]), atol=0.03, rtol=0)
    truth = x[150:156, 0, 1:] if keys else x[150:156, 0]
    torch.testing.assert_close(forecast[0], truth.flatten(), atol=0.3, rtol=0)


@pytest.mark.parametrize(
    "keys",
    [{"recurrent": True}, {"hidden": (8, 8)}, {"threshold": 0.3}, {"epochs": 3}, {"lr": 0.1}],
    ids=str,
)
def test_a_key_that_is_meant_for_the_plain_network_keeps_it_and_says_so(tmp_path, keys):
    path = save(tmp_path, *tones(30))
    grid = expand([path], [], keys, by_data=True)
    assert [cell.config() for cell in grid.cells] == [
        expand([path], ["lif"], keys).cells[0].config()
    ]
    assert grid.notes[0].startswith(f"Note: {next(iter(keys))} is set")


def test_only_a_run_that_names_no_plugin_gets_the_methods_of_its_data(tmp_path):
    x, y = tones(30)
    path, plain = save(tmp_path, x, y), ("mlp", "lif")
    assert methods_of(path, hidden=8, folds=2, encoder="delta") == [("bank", "bandpass")]
    assert methods_of(path, ["triangle"]) == methods_of("binary-adding") == [plain]
    assert methods_of(path, recurrent=Several([False, True])) == [plain, plain]
    assert plan([path], [], {})[0].methods["neuron"].component.name == "lif"
    each_step = save(tmp_path / "steps", x, (x[..., 0] > 0).astype(int))
    assert methods_of(each_step, label_per="step", epochs=3) == [("mlp", "chrono")]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--set lr=0.1", "lr is for gradient descent"),
        ("--set hidden=8,8", "hidden has 2 widths, and bank takes 1"),
        ("--set readout=max", "for readout=mean only"),
        ("--plugin lif", "bank is made of bandpass"),
    ],
)
def test_bank_refuses_what_it_would_not_honour(cli, tmp_path, more, message):
    done = cli(f"run --plugin bank --task {save(tmp_path, *tones(30))} {more}")
    assert done.exit_code == 2 and message in " ".join(done.output.split())
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_init_from_keeps_a_bank_and_tunes_it_by_gradient_descent(tmp_path):
    first = ntb.run(save(tmp_path, *tones(45)), out=tmp_path / "runs", **SMALL)
    path = save(tmp_path / "more", *tones(45, seed=1))
    keys = {"init_from": str(first.folder), "out": tmp_path / "runs", "progress": False}
    assert (
        expand([path], [], {"init_from": str(first.folder)}, by_data=True).cells[0].keys.epochs > 1
    )
    tuned = ntb.run(path, epochs=1, lr=1e-5, **keys)
    before, after = (ntb.load_model(run.folder).state_dict() for run in (first, tuned))
    torch.testing.assert_close(before, after, atol=1e-3, rtol=0)
    assert not tuned["learned_from_valid"]
