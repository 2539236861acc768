"""Running `ntb` as a process of its own, and comparing what runs leave behind."""

import contextlib
import csv
import signal
import subprocess
import sys
import time

import pytest
import torch
from twins import TINY

from neurobench_temporal.runs.train.training import Trainer

# The plain loop and a narrow network, since a new process would load the kernels again.
SMALL = TINY | {"backend": "torch", "hidden": 8}
SMALL_FLAGS = "--task binary-adding " + " ".join(f"--set {k}={v}" for k, v in SMALL.items())

RULE_FILE = """
import os, pathlib, signal, time
import neurobench_temporal as ntb

class Meddling(ntb.LearningRule):
    name = "meddling"
    fate: str = ntb.option("lives", "What happens to this run")

    def start_epoch(self, epoch, epochs):
        marker = pathlib.Path({marker!r})
        {meddling}
"""


@contextlib.contextmanager
def one_thread():
    """As a worker has when it shares the cores: the thread count can change the last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def interrupted(epoch):
    """Expect a run in the block, and break it off after this epoch, before that is stored."""
    run_epoch = Trainer.run_epoch

    def breaking(trainer, progress):
        row = run_epoch(trainer, progress)
        if row["epoch"] == epoch:
            raise KeyboardInterrupt
        return row

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_epoch", breaking)
        yield


def write_rule(folder, meddling):
    """A plugin file whose rule runs these lines before each epoch. Returns its marker's path."""
    marker = folder / "marker"
    lines = "\n        ".join(meddling)
    (folder / "rule.py").write_text(RULE_FILE.format(marker=str(marker), meddling=lines))
    return marker


@contextlib.contextmanager
def started(line, folder, **more):
    command = [sys.executable, "-m", "neurobench_temporal", *line.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    more["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=folder, **pipes, **more) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.02)


def history(folder):
    with (folder / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{k: float(v) for k, v in row.items() if "seconds" not in k} for row in rows]


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def numbers(out):
    """The history and the weights of each finished run, by folder."""
    return {
        folder.name: (history(folder), [w.tolist() for w in checkpoint(folder)["model"].values()])
        for folder in (path.parent for path in out.glob("*/result.json"))
    }
