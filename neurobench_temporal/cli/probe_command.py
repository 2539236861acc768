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
    help="The largest gain that counts as none, in the metric's unit  "
    "[default: 5 points for memory and order, and 2 for the paper's verdict]",
)
@click.option(
    "--reference/--no-reference",
    default=True,
    show_default=True,
    help="Train the reference network, which answers whether memory and order are needed.",
)
def probe_command(request: Request, margin: float | None, reference: bool) -> None:
    """Find out whether a task needs memory, and whether it needs order.

    Trains your network under stbp, sdbp and notd, and a network with a long memory on the data,
    on shuffled steps and without state, by default over three seeds.
    """
    from ..probing.plan import plan
    from ..probing.reference import NO_REFERENCE, plan_reference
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
        planned = plan_reference(cells, request.data_dir) if reference else NO_REFERENCE
    if request.preview([*cells, *planned.cells]):
        return
    with contextlib.redirect_stdout(sys.stderr):
        report = conclude(cells, planned, request.run, margin, request.data_dir)
    if request.as_json:
        click.echo(json.dumps(report))
    else:
        show_probe(report)
