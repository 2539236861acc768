import errno
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import filelock
import psutil
import pytest
import torch
from commands import SMALL, SMALL_FLAGS, numbers, one_thread, started, wait_until, write_rule
from strangers import Quadratic

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.store.files import FolderLocked
from neurobench_temporal.runs.studies.campaign import labels
from neurobench_temporal.runs.workers.pool import open_slots, run_in_pool
from neurobench_temporal.runs.workers.worker import WorkerLost

TWO_RULES = """
import neurobench_temporal as ntb

class First(ntb.LearningRule):
    name = "it's $(first)"

class Second(ntb.LearningRule):
    name = "second"
"""


def configs(result):
    assert result.exit_code == 0, result.stderr
    return [json.loads(line)["config"] for line in result.stdout.splitlines()]


def run_grid(out, **more):
    settings = SMALL | {"epochs": 2, "jobs": 0, "progress": False} | more
    return ntb.run_grid("binary-adding", out=out, **settings)


@pytest.mark.slow
def test_flags_and_a_file_give_the_same_grid(cli):
    Path("grid.toml").write_text(
        'task = "binary-adding"\nplugins = ["all-neurons"]\nseeds = 2\n'
        "[grid]\nrecurrent = [false, true]\nhidden = [[8, 8], [16]]\nlif.decay = [0.1, 0.2]"
    )
    flags = cli(
        "run --task binary-adding --plugin all-neurons --seeds 2 --feedforward --recurrent "
        "--set hidden=8,8 --set hidden=16 --set lif.decay=0.1 --set lif.decay=0.2 --dry-run --json"
    )
    assert configs(flags) == configs(cli("run --config grid.toml --dry-run --json"))
    networks = sum(1 + neuron.stepwise for neuron in installed().of_kind("neuron").values())
    assert len(configs(flags)) == (networks + 2) * 2 * 2  # Only lif has two decays.
    assert "Skipped: spsn is parallel over time" in flags.stderr
    narrowed = cli(
        "run --config grid.toml --plugin lif --recurrent --set hidden=4 --dry-run --json"
    )
    assert [(c["hidden"], c["recurrent"]) for c in configs(narrowed)] == [([4], True)] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr = [0.1, 0.2]", r"\[grid\] table"),
        ("[grid]\nlr = 0.1", "takes a list"),
        ("[grid]\nlr = []", "takes a list"),
        ("lr = 1\n[grid]\nlr = [2]", "sets lr twice"),
        ("[grid]\nplugins = ['lif']", "move plugins above"),
        ("seeds = [1, 2]", "takes a count"),
        ("plugins = ['mine.py:mine']", "cannot load"),
        (f"[grid]\nseed = {list(range(101))}\nepochs = {list(range(1, 101))}", "10,100 cells"),
    ],
)
def test_invalid_grid_file_gives_a_specific_error(tmp_path, text, message):
    (tmp_path / "grid.toml").write_text(text)
    with pytest.raises(ntb.UserError, match=message):
        expand(["binary-adding"], [], {}, tmp_path / "grid.toml")


def test_labels_include_the_values_that_differ_between_cells():
    cells = [expand(["binary-adding"], [], {"lr": lr}).cells[0] for lr in (0.1, 0.2)]
    assert labels(cells) == ["binary-adding lif seed 0 lr=0.1", "binary-adding lif seed 0 lr=0.2"]


@pytest.mark.slow
def test_printed_commands_reproduce_each_cell_from_any_folder(cli, monkeypatch, tmp_path):
    Path("my rules.py").write_text(TWO_RULES)
    line = "run --task binary-adding --plugin lmh --plugin sigmoid --recurrent --feedforward "
    line += "--seeds 2 --set hidden=8 --set hidden=9,7 --set lr=1e-5 --recipe common --plugin"
    expected = configs(cli(line, "my rules.py", "--dry-run", "--json"))
    lines = cli(line, "my rules.py", "--out", "a;b", "--commands").stdout.splitlines()
    commands = [shlex.split(command)[1:] for command in lines]
    monkeypatch.chdir(tmp_path.parent)
    assert [configs(cli("", *words, "--dry-run", "--json")) for words in commands] == [
        [config] for config in expected
    ]
    assert {words[-1] for words in commands} == {str(tmp_path / "a;b")}


def test_workers_divide_the_cores_and_gpus(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")

    def shares(devices, jobs):
        with open_slots(devices, jobs) as slots:
            found = [slot.args[0] for slot in slots]
        return [(e["OMP_NUM_THREADS"], e.get("CUDA_VISIBLE_DEVICES")) for e in found]

    assert shares(["cuda"] * 9, 3) == [("2", "5"), ("2", "3"), ("2", "5")]
    assert shares(["cuda:1"] * 2, 4) == [("4", None)] * 2
    assert shares(["cpu"] * 9, None) == [("8", None)]
    assert shares(["cpu"], None) == []


def test_no_thread_is_left_waiting_for_a_worker_that_never_gets_ready():
    """Ray crashes if it is shut down while a thread waits in it."""
    waits, stopped = threading.Event(), threading.Event()

    def wait_until_stopped():
        waits.set()
        stopped.wait()
        raise WorkerLost("Its worker was stopped")

    ready = SimpleNamespace(wait_until_ready=waits.wait, stop=lambda: None)
    pending = SimpleNamespace(wait_until_ready=wait_until_stopped, stop=stopped.set)
    before = set(threading.enumerate())
    ended = run_in_pool(lambda number, call: -number, 2, [lambda: ready, lambda: pending], print)
    assert list(ended) == [(0, 0), (1, -1)]
    assert set(threading.enumerate()) <= before


def test_a_killed_worker_is_replaced_and_its_cell_resumes(tmp_path, capfd):
    write_rule(
        tmp_path,
        [
            "if self.fate == 'fails': 1 / 0",
            "if epoch and not marker.exists(): marker.touch(); signal.raise_signal(9)",
        ],
    )
    plugins = [tmp_path / "rule.py", Quadratic]
    with one_thread():
        with pytest.raises(ntb.RunError, match=r"1 of 2 runs failed.\s.*fails: ZeroDivisionError"):
            fates = {"fate": ["lives", "fails"]}
            run_grid(tmp_path / "a", plugins=plugins, grid=fates, jobs=None, progress=True)
        (result,) = run_grid(tmp_path / "b", plugins=plugins)
    said = capfd.readouterr().err
    assert "killed by signal 9" in said
    assert "resuming after epoch 1" in said
    assert list(numbers(tmp_path / "a")) == [result.folder.name]
    assert numbers(tmp_path / "a") == numbers(tmp_path / "b")


@pytest.mark.slow
def test_a_cell_that_kills_every_worker_fails_while_others_finish(tmp_path):
    write_rule(tmp_path, ["if self.fate == 'dies': os._exit(3)"])
    with pytest.raises(ntb.RunError, match=r"1 of 2 runs failed.\s.*exited with 3"):
        run_grid(tmp_path, plugins=tmp_path / "rule.py", grid={"fate": ["dies", "lives"]}, jobs=1)
    assert len(numbers(tmp_path)) == 1


@pytest.mark.slow
def test_killed_and_interrupted_grid_matches_an_uninterrupted_one(cli, tmp_path):
    # The last cell stalls, so that the grid is never over before a signal comes.
    stall = "if self.fate == 'stalls' and epoch == 5 and not marker.exists()"
    marker = write_rule(tmp_path, [f"{stall}: pathlib.Path('stalled').touch(); time.sleep(600)"])
    line = f"run {SMALL_FLAGS} --plugin rule.py --plugin lmh --recurrent --epochs 6 "
    line += "--set fate=lives --set fate=thrives --set fate=stalls"
    single = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

    with started(f"{line} --jobs 2", tmp_path, env=single) as process:
        epochs = (text for text in process.stderr if ": epoch " in text)
        assert list(itertools.islice(epochs, 8))
        assert len(psutil.Process(process.pid).children()) == 2
        process.kill()
        process.stderr.read()  # It ends once the workers, which share it, have gone too.
    Path("stalled").unlink(missing_ok=True)
    with started(line, tmp_path, env=single) as process:
        wait_until(Path("stalled").exists, process)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=300)[1]
    assert (process.returncode, len(numbers(Path("runs")))) == (130, 2)
    assert said.endswith("the same command resumes.\n")

    marker.touch()
    with one_thread():
        assert "resuming after epoch 5" in cli(f"{line} --jobs 0").stderr
        assert cli(f"{line} --jobs 0 --out unbroken").exit_code == 0
    assert numbers(Path("runs")) == numbers(Path("unbroken"))


def test_an_unguarded_script_gets_a_worker_that_prints_to_stderr_and_opens_no_socket(tmp_path):
    sockets = "import psutil; print('sockets:', psutil.Process().net_connections('all'))"
    write_rule(tmp_path, [sockets, r"os.write(1, b'from C\n')"])
    call = f"ntb.run_grid('binary-adding', 'rule.py', jobs=1, epochs=1, **{SMALL})"
    script = tmp_path / "script.py"
    script.write_text(f"import neurobench_temporal as ntb\nprint(len({call}))")
    ended = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert ended.stdout == "1\n", ended.stderr
    assert "sockets: []\nfrom C\n" in ended.stderr


def test_a_full_disk_loses_no_finished_run(tmp_path, monkeypatch):
    run_grid(tmp_path / "whole", seeds=3)
    fsync = os.fsync
    # A run writes six files: the disk fills at each of the second run's in turn.
    for room in range(6, 12):
        out, writes = tmp_path / str(room), iter(range(room))

        def filling(descriptor, writes=writes):
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling)
            with pytest.raises(ntb.RunError, match=r"2 of 3 runs failed.\s.*No space left"):
                run_grid(out, seeds=3)
        assert len(ntb.load_results(out)) == 1
        run_grid(out, seeds=3)
        assert numbers(out) == numbers(tmp_path / "whole")


def test_grid_waits_for_a_cell_locked_by_another_command(tmp_path, monkeypatch):
    (first,) = run_grid(tmp_path)
    finished = (first.folder / "result.json").rename(tmp_path / "held back")
    other_command = filelock.FileLock(first.folder / ".lock", thread_local=False)
    other_command.acquire()
    is_still_locked, waited = FolderLocked.is_still_locked, []

    def finish_once_waited_for(error):
        answer = is_still_locked(error)
        if answer:
            assert len(numbers(tmp_path)) == 1  # The free cell came first.
            finished.rename(first.folder / "result.json")
            other_command.release()
            waited.append(error)
        return answer

    monkeypatch.setattr(FolderLocked, "is_still_locked", finish_once_waited_for)
    assert run_grid(tmp_path, seeds=2)[0] == first
    assert waited
