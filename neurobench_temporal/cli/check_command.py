"""`ntb check`."""

from collections.abc import Sequence
from pathlib import Path

import click

from ..base.errors import RunError
from ..plugin.hookspecs import HOOK_OF_KIND
from .assignments import grouped
from .completion import names_of
from .data_command import data_dir_option


@click.command("check")
@click.argument(
    "plugins",
    nargs=-1,
    required=True,
    metavar="NAME|FILE.py[:NAME]|DATA...",
    shell_complete=names_of(*HOOK_OF_KIND),
)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="As for a run.")
@data_dir_option
def check_command(
    plugins: Sequence[str], assignments: Sequence[str], data_dir: Path | None
) -> None:
    """Test that components of any kind keep their contracts, and time their kernels."""
    from ..checking import CheckFailed, checks
    from ..checking.methods import speed_up
    from ..plugin.ownership import METHOD_KINDS

    settings = {k: v[-1] for k, v in grouped(assignments, "--set", "threshold=0.3").items()}
    found = [check for plugin in plugins for check in checks(plugin, data_dir=data_dir, **settings)]
    failures = 0
    for subject in dict.fromkeys(check.subject for check in found):
        click.echo(f"{subject.component.name} ({subject.component.kind})")
        before = failures
        for check in (check for check in found if check.subject is subject):
            try:
                applies, note = check.outcome()
                verdict = "ok" if applies else "n/a"
            except CheckFailed as failure:
                verdict, note, failures = "FAILED", str(failure), failures + 1
            click.echo(f"  {verdict:<7}{check.title}{': ' if note else ''}{note}")
        if failures == before and subject.component.kind in set(METHOD_KINDS) - {"encoder"}:
            click.echo(f"  {'speed':<7}{speed_up(subject) or 'no layer runs on a kernel'}")
    if failures:
        raise RunError(f"{failures} of {len(found)} checks failed.")
