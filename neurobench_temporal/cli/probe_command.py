"""`ntb probe`."""

import contextlib
import json
import sys

import click

from .training_options import Request, training_options


@click.command("probe")
@training_options()
@click.option(
    "--margin",
    type=float,
    help="The largest gain that still counts as comparable, in the metric's unit  "
    "[default: 2 points of a percentage, or 2 % of the range of another metric]",
)
def probe_command(request: Request, margin: float | None) -> None:
    """Find out whether a task needs temporal processing.

    Trains stbp, sdbp and notd with all else equal, by default over three seeds.
    """
    from ..probing.plan import plan
    from ..probing.report import check_margin, conclude
    from .probe_display import show_probe

    check_margin(margin)
    with contextlib.redirect_stdout(sys.stderr):  # Keep plugins' prints out of the results.
        cells = plan(
            request.tasks,
            request.plugins,
            request.values,
            request.config,
            request.seeds,
            match_params=request.match_params,
            data_dir=request.data_dir,
        )
    if request.preview(cells):
        return
    with contextlib.redirect_stdout(sys.stderr):
        report = conclude(cells, request.run(cells), margin, request.data_dir)
    if request.as_json:
        click.echo(json.dumps(report))
    else:
        show_probe(report)
