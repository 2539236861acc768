"""Early stopping, and the plugins that are told about each epoch."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from commands import SMALL, SMALL_FLAGS, history, interrupted, numbers
from twins import tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.studies.trial import COMPLETE, run_trial
from neurobench_temporal.runs.train.progress import ProgressLine, Screen
from ntb_plugins.listeners import tensorboard_events

STALLING = {"epochs": 40, "patience": 2, "lr": 0.05}


def run(out, **settings):
    return ntb.run("binary-adding", out=out, progress=False, **SMALL | settings)


class Recorder:
    def __init__(self, dies_at=None):
        self.epochs, self.dies_at = [], dies_at

    @ntb.hookimpl
    def after_epoch(self, history):
        if len(history) == self.dies_at:
            self.dies_at = None
            raise KeyboardInterrupt
        self.epochs.append(history.pop()["epoch"])


def scalars(folder, tag):
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    (path,) = folder.glob("*tfevents*")
    events = loader.LegacyEventFileLoader(str(path)).Load()
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]


def assert_logged(folder):
    expected = [(row["epoch"], pytest.approx(row["train_loss"])) for row in history(folder)]
    assert scalars(folder, "train_loss") == expected


@pytest.mark.parametrize(
    ("settings", "scores", "losses", "last"),
    [
        ({}, [1, 3, 2, 2, 9, 9], [1] * 6, 4),
        ({}, [1, 1, 1, 1, 1, 1], [4, 3, 2, 2, 2, 1], 5),
        ({"keep_epoch": "lowest-loss"}, [1, 2, 3, 4, 5, 6], [1, 2, 3, 0, 0, 0], 3),
        ({"sparsity": 0.5}, [9, 8, 7, 6, 5, 4, 3, 2], [1] * 8, 7),
        ({"patience": 0}, [8, 7, 6, 5, 4, 3, 2, 1], [1] * 8, 8),
    ],
)
def test_patience_counts_from_the_epoch_that_would_be_kept(settings, scores, losses, last):
    trainer = tiny_trainer([], **SMALL | {"epochs": 8, "patience": 2} | settings)
    while not trainer.is_finished:
        n = len(trainer.history)
        trainer.history.append({"epoch": n + 1, "valid": scores[n], "valid_loss": losses[n]})
    assert len(trainer.history) == last


def test_a_run_stops_at_the_same_epoch_however_it_is_interrupted(tmp_path):
    whole = run(tmp_path / "whole", **STALLING)
    assert whole.last_epoch == whole.best_epoch + 2 == len(history(whole.folder)) < 40
    with interrupted(whole.last_epoch):
        run(tmp_path / "broken", **STALLING)
    (run(tmp_path / "broken", **STALLING).folder / "result.json").unlink()
    run(tmp_path / "broken", **STALLING)
    assert numbers(tmp_path / "broken") == numbers(tmp_path / "whole")


def test_a_trial_of_a_search_stops_early_too():
    (cell,), seen = expand(["binary-adding"], [], SMALL | STALLING).cells, []
    pruner = SimpleNamespace(should_continue=lambda epoch, _: not seen.append(epoch))
    assert run_trial(cell, None, ProgressLine(Screen(quiet=True)), pruner) == COMPLETE
    assert 3 <= len(seen) < 40


def test_a_hook_gets_each_epoch_once_across_interruptions(tmp_path):
    recorder = Recorder(dies_at=4)
    with interrupted(3):
        run(tmp_path, epochs=4, log_to=recorder)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, epochs=4, log_to=recorder)
    assert len(history(run(tmp_path, epochs=4, log_to=recorder).folder)) == 4
    assert recorder.epochs == [1, 2, 3, 4]


def test_a_failing_hook_is_reported_once_and_stops_nothing(tmp_path, caplog):
    file, recorder = tmp_path / "hook.py", Recorder()
    file.write_text("import neurobench_temporal as ntb\n@ntb.hookimpl\ndef after_epoch(): 1 / 0")
    run(tmp_path, epochs=2, log_to=[file, recorder])
    assert (recorder.epochs, caplog.text.count("ZeroDivisionError")) == ([1, 2], 1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tensorbord", "", "tensorboard"),
        ("tensorboard", "", 'pip install ".[tensorboard]"'),
        ("absent.py", "", "Cannot load absent.py"),
        ("hook.py", "def after_epoch(history): ...", "marked with @ntb.hookimpl"),
        ("hook.py", "@ntb.hookimpl\ndef after_epoch(row): ...", "row"),
    ],
)
def test_a_bad_listener_is_refused_at_the_start(cli, tmp_path, monkeypatch, name, text, message):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    (tmp_path / "hook.py").write_text(f"import neurobench_temporal as ntb\n{text}")
    found = cli(f"run {SMALL_FLAGS} --log-to {name}")
    assert (found.exit_code, message in found.stderr) == (2, True)
    assert not (tmp_path / "runs").exists()


def test_tensorboard_has_each_epoch_once_after_a_torn_write(tmp_path):
    pytest.importorskip("tensorboard")
    with interrupted(2):
        run(tmp_path, epochs=5)
    with interrupted(4):
        run(tmp_path, epochs=5, log_to="tensorboard")
    (path,) = tmp_path.glob("*/*tfevents*")
    path.write_bytes(path.read_bytes()[:-7])
    tensorboard_events._epochs_in.clear()  # As in a new process.
    assert_logged(run(tmp_path, epochs=5, log_to="tensorboard").folder)


@pytest.mark.slow
def test_workers_log_through_the_command(tmp_path):
    pytest.importorskip("tensorboard")
    recorder, settings = Recorder(), {"seeds": 2, "jobs": 2, "epochs": 3, "out": tmp_path}
    results = ntb.run_grid("binary-adding", log_to=["tensorboard", recorder], **settings, **SMALL)
    assert sorted(recorder.epochs) == [1, 1, 2, 2, 3, 3]
    for result in results:
        assert_logged(result.folder)


@pytest.mark.slow
def test_a_plain_run_imports_no_library_that_it_does_not_need(tmp_path):
    code = (
        f"import sys, neurobench_temporal as ntb; ntb.run('binary-adding', epochs=1, **{SMALL}); "
        "assert not {'pandas', 'sklearn', 'tensorboard'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
