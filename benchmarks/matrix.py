"""Times ntb beside its peers, and appends a line of JSON for each comparison.

It runs the named groups, or all. Run it again to resume: it skips what the file holds for this
code and machine, and retries what failed. `summary.py` turns the lines into tables.
"""

import faulthandler
import multiprocessing
import os
import time
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import click
import torch
from cells import Cell, groups
from journal import Journal, processor
from peers import PEERS
from summary import comparison
from timing import Row, Session, page_in_heap

_MOST_SECONDS_A_CELL = 600


def _measure(cell: Cell, session: Session) -> list[Row]:
    faulthandler.dump_traceback_later(_MOST_SECONDS_A_CELL, exit=True)
    try:
        return list(cell.measure(session))
    finally:
        faulthandler.cancel_dump_traceback_later()


def _worker() -> ProcessPoolExecutor:
    """Return a process for the cells, so that a crash or a hang costs only one of them."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), page_in_heap)


def run(cells: dict[str, Cell], session: Session, journal: Journal) -> int:
    """Measure and record the cells, and return how many failed."""
    worker, failures = _worker(), 0
    for name, cell in cells.items():
        if cell.new_process:
            worker.shutdown()
            worker = _worker()
        started = time.perf_counter()
        try:
            rows = worker.submit(_measure, cell, session).result()
        except Exception as error:
            traceback.print_exception(error)
            journal.add(name, error=traceback.format_exception_only(error)[0].strip())
            click.echo(f"{name}: failed")
            failures += 1
            worker = _worker() if isinstance(error, BrokenExecutor) else worker
            continue
        seconds = round(time.perf_counter() - started, 1)
        for row in rows:
            own = name + ", trained" * row.trained
            line = journal.add(own, **row._asdict(), target=cell.target, seconds=seconds)
            click.echo(f"{own}: {comparison(line)}, in {seconds} s")
    worker.shutdown()
    return failures


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(groups())))
@click.option("--out", type=Path, default=Path("runs/speed.jsonl"), show_default=True)
@click.option("--only", multiple=True, help="Only the cells whose names contain this.")
@click.option("--peer", "peers", multiple=True, type=click.Choice(PEERS), help="Of several, these.")
@click.option("--rounds", default=3, show_default=True, help="How often the sides alternate.")
@click.option("--again", is_flag=True, help="Also repeat the cells that are done.")
@click.option("--smoke", is_flag=True, help="Tiny batches, to see that the cells run.")
def main(
    names: tuple[str, ...],
    out: Path,
    only: tuple[str, ...],
    peers: tuple[str, ...],
    rounds: int,
    again: bool,
    smoke: bool,
) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    session = Session(1 if smoke else rounds, peers or tuple(PEERS), smoke)
    machine = {"cpu": processor(), "threads": torch.get_num_threads(), "torch": torch.__version__}
    journal = Journal(out, **machine, smoke=smoke, only_peers=list(peers))
    every = groups()
    cells = {f"{group}: {cell.name}": cell for group in names or every for cell in every[group]}
    cells = {
        name: cell
        for name, cell in cells.items()
        if any(part in name for part in only or [""]) and (again or not journal.has(name))
    }
    if failures := run(cells, session, journal):
        raise click.ClickException(f"{failures} of {len(cells)} cells failed.")


if __name__ == "__main__":
    main()
