"""`ntb compare`."""

import contextlib
import sys

import click

from .report_command import print_report
from .training_options import Request, training_options


@click.command("compare")
@training_options(without=["config", "as_json"])
@click.option(
    "--against",
    default="lstm",
    show_default=True,
    metavar="NAME|FILE.py",
    help="The baseline: an architecture, a neuron or another method.",
)
def compare_command(request: Request, against: str) -> None:
    """Train a spiking network and a baseline, and test the difference.

    Prints score, parameters and energy, and a paired test, by default over five seeds.
    """
    from ..reports.comparison import method_name
    from ..reports.records import read_records
    from ..reports.report import report
    from ..reports.rivals import plan_rivals
    from ..runs.store.results import Result
    from ..runs.studies.campaign import raise_failures

    with contextlib.redirect_stdout(sys.stderr):  # Keep plugins' prints out of the results.
        ours, theirs = plan_rivals(
            request.tasks,
            request.plugins,
            against,
            request.values,
            request.seeds,
            match_params=request.match_params,
            data_dir=request.data_dir,
        )
    for reason in dict.fromkeys(ours.skipped + theirs.skipped):
        click.echo(f"Skipped: {reason}", err=True)
    if request.preview(cells := ours.cells + theirs.cells):
        return
    outcomes = request.run(cells)
    raise_failures(cells, outcomes)
    if not isinstance(baseline := outcomes[-1], Result):
        raise baseline
    found = report(
        [outcome for outcome in outcomes if isinstance(outcome, Result)],
        against=method_name(read_records([baseline], [])[0]),
    )
    print_report(found, "text", ["tradeoff", "tests"])
