"""Does a slice of all that needs a GPU, and goes on from there when it is run again.

First come the tests that have not passed on this code, then the timings, and then the paper's
cells that have no shipped result. All that is needed to resume is in the folder --out.
"""

import contextlib
import faulthandler
import functools
import hashlib
import json
import multiprocessing
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
import psutil
import pytest
import torch
from gpu_timing import measure
from journal import PRODUCT, ROOT, Journal, read_lines
from pytest import ExitCode
from summary import comparison

from neurobench_temporal.runs.config.grid import run_key
from neurobench_temporal.runs.store.files import FileAccess
from neurobench_temporal.runs.studies.reproduction import distinct_runs, plan
from neurobench_temporal.runs.train.progress import Progress
from neurobench_temporal.runs.train.runner import execute
from ntb_backends.cupy_cuda import CupyCuda
from ntb_plugins.paper import Paper

TASKS = ("ps-mnist", "ptb", "binary-adding")
TIMED = [
    *(
        (task, neuron, recurrent)
        for neuron in ("lif", "tclif")
        for task in ("binary-adding", "ps-mnist")
        for recurrent in (False, True)
    ),
    ("binary-adding", "seadlif", True),
    ("binary-adding", "delrec", True),
]
UNFINISHED = "did not finish"
_MOST_SECONDS_A_TEST = 120


class Slice:
    """One call's view of the journal. Each piece of work is tried once in a slice."""

    def __init__(self, out: Path, device: str) -> None:
        self.out, self.device, self.started = out, device, time.time()

    def open(self) -> Journal:
        return Journal(self.out / "gpu.jsonl", (*PRODUCT, "tests"), gpu=self.device)

    def due(self, journal: Journal, names: list[str]) -> list[str]:
        """The names that are still to do: first the new and what was cut off, then what failed."""
        lines = journal.lines
        left = [n for n in names if not journal.has(n)]
        left = [n for n in left if lines.get(n, {}).get("slice") != self.started]
        return sorted(left, key=lambda n: lines.get(n, {}).get("error", UNFINISHED) != UNFINISHED)

    def add(self, journal: Journal, name: str, **fields: Any) -> None:
        journal.add(name, **fields, slice=self.started)

    def attempt(self, work: Mapping[str, Callable[[], dict[str, Any]]]) -> None:
        """Do the pieces that are due until one fails, which may have spoilt the GPU's context."""
        journal = self.open()
        for name in self.due(journal, list(work)):
            self.add(journal, name, error=UNFINISHED)
            try:
                self.add(journal, name, **work[name]())
            except Exception as error:
                self.add(journal, name, error=traceback.format_exception_only(error)[0].strip())
                raise


class _Tests:
    """A plugin for pytest that runs only the tests that are due, and records each."""

    def __init__(self, own: Slice) -> None:
        self.slice, self.journal = own, own.open()
        self.problem: str | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        named = {f"test: {item.nodeid}": item for item in items}
        items[:] = [named[name] for name in self.slice.due(self.journal, list(named))]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.problem = None
        self.slice.add(self.journal, f"test: {nodeid}", error=UNFINISHED)
        faulthandler.dump_traceback_later(_MOST_SECONDS_A_TEST, exit=True, file=2)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (report.passed or self.problem):  # A skipped test has not passed.
            self.problem = f"{report.outcome}: {report.longreprtext[-2000:]}"

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        faulthandler.cancel_dump_traceback_later()
        outcome = {"error": self.problem} if self.problem else {}
        self.slice.add(self.journal, f"test: {nodeid}", **outcome)
        if self.problem and torch.cuda.is_available():
            torch.cuda.synchronize()  # After a fault of the device, this ends the process.


def tests(own: Slice, folder: Path = ROOT / "tests") -> None:
    options = ["-q", "-m", "gpu and not slow", "-p", "no:faulthandler", "-p", "no:cacheprovider"]
    status = pytest.main([*options, str(folder)], [_Tests(own)])
    if status not in (ExitCode.OK, ExitCode.TESTS_FAILED, ExitCode.NO_TESTS_COLLECTED):
        raise SystemExit(status)


def timings(own: Slice) -> None:
    def timed(*cell: Any) -> dict[str, Any]:
        return measure(*cell)._asdict()

    names = (f"timing: {task}, {plugin}{', recurrent' * rec}" for task, plugin, rec in TIMED)
    own.attempt({n: functools.partial(timed, *cell) for n, cell in zip(names, TIMED, strict=True)})


def _identity(config: Mapping[str, Any]) -> str:
    keys = ("task", "plugins", "recurrent", "hidden", "epochs")
    return json.dumps([config[key] for key in keys])


def missing_runs() -> list[Any]:
    """The runs of the paper's tables for which no full result is shipped."""
    # The label of a shortened run says more.
    full = [line for line in read_lines(Paper().baselines()) if line["label"] == "baseline"]
    shipped = {_identity(line["config"]) for line in full}
    tables = [name for name in Paper().tables() if name != "fig8"]
    runs = distinct_runs([entry for table in tables for entry in plan(table, (), (), {}, 1)])
    runs = [r for r in runs if r.task_name in TASKS and _identity(r.config()) not in shipped]
    return sorted(runs, key=lambda run: TASKS.index(run.task_name))


def paper(own: Slice) -> None:
    def trained(run: Any) -> dict[str, Any]:
        result = execute(run, own.out / "runs", None, Progress(quiet=True), FileAccess())
        return {"test": result.test, "folder": result.folder.name}

    own.attempt({_name(run): functools.partial(trained, run) for run in missing_runs()})


def _name(run: Any) -> str:
    return f"paper: {run.label()}, {hashlib.sha256(run_key(run).encode()).hexdigest()[:6]}"


def run_slice(own: Slice, stages: list[Callable[[Slice], None]], seconds: float) -> bool:
    """Run each stage in a process, and again if that dies. Return whether all were got through."""
    deadline = time.monotonic() + seconds
    for stage in stages:
        while True:
            before = own.open().lines
            process = multiprocessing.get_context("spawn").Process(target=stage, args=(own,))
            process.start()
            process.join(max(0, deadline - time.monotonic()))
            if process.is_alive():
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
                process.join()
                return False
            if not process.exitcode:
                break
            if (journal := own.open()).lines == before:
                raise click.ClickException("A stage failed before it began any work.")
            for name, line in list(journal.lines.items()):
                if line.get("error") == UNFINISHED and line["slice"] == own.started:
                    own.add(journal, name, error=f"crashed or hung (status {process.exitcode})")
    return True


def report(journal: Journal) -> int:
    """Print what is known of this code, and return the number of failures."""
    lines, failed = journal.lines.values(), 0
    for line in lines:
        if "values" in line:
            click.echo(f"{line['name']}: {comparison(line)}. {line['note']}".strip())
        elif "test" in line:
            click.echo(f"{line['name']}: {line['test']:.2f}, in {line['folder']}")
        elif error := line.get("error"):
            failed += not error.startswith("skipped") and error != UNFINISHED
            click.echo(f"{line['name']}: {error.strip().splitlines()[-1]}")
    passed = sum(journal.has(name) for name in journal.lines if name.startswith("test: "))
    click.echo(f"{passed} tests have passed on revision {journal.revision}.")
    return failed


STAGES = {"tests": tests, "timings": timings, "paper": paper}


@click.command(help=__doc__)
@click.argument("stages", nargs=-1, type=click.Choice(list(STAGES)))
@click.option("--out", type=Path, default=Path("runs/gpu"), show_default=True)
@click.option("--minutes", default=9.0, show_default=True, help="When the slice is cut off.")
def main(stages: tuple[str, ...], out: Path, minutes: float) -> None:
    if reason := CupyCuda().unavailable():
        click.echo(f"Skipped: {reason}.")
        return
    own = Slice(out.resolve(), torch.cuda.get_device_name())
    is_through = run_slice(own, [STAGES[name] for name in stages or STAGES], 60 * minutes)
    failed = report(own.open())
    click.echo("All has been tried." if is_through else "Time is up. Run it again to go on.")
    if failed:
        raise click.ClickException(f"{failed} failed. {out / 'gpu.jsonl'} has the errors.")


if __name__ == "__main__":
    main()
