"""`ntb list`."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import click

from ..base.errors import unknown


@click.command("list")
@click.argument("what", required=False, metavar="[KIND|NAME|keys]")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each component.")
def list_command(what: str | None, as_json: bool) -> None:
    """Show the installed components, one kind of them, or one with its options.

    Lists of neurons and backends also show which backend runs which neuron. `ntb list keys`
    shows the settings of a run.
    """
    from ..plugin.hookspecs import HOOK_OF_KIND
    from ..plugin.registry import installed
    from ..runs.config.keys import RunKeys
    from . import display, support_display

    registry = installed()
    support = functools.cache(_quiet_support_table)
    entries = [
        _describe(component, registry.packages[name])
        for kind in HOOK_OF_KIND
        for name, component in registry.of_kind(kind).items()
        if what in (None, name, kind, HOOK_OF_KIND[kind].removeprefix("register_"))
    ]
    if what == "keys":
        entries = [{"name": what, "options": _options(RunKeys)}]
    elif what and not entries and what not in HOOK_OF_KIND:
        raise unknown("component or kind", what, [*registry.components, *HOOK_OF_KIND, "keys"])
    if as_json:
        for entry in entries:
            click.echo(json.dumps(entry | _support_of(entry, support)))
    elif what == "keys":
        display.show_options(entries[0]["options"])
    elif what in registry.components:
        display.show_component(entries[0])
        for others, cells in _support_of(entries[0], support).items():
            support_display.show_reasons(others.removesuffix("s"), cells)
    else:
        display.show_components(entries)
        if any(entry["kind"] in ("neuron", "backend") for entry in entries):
            support_display.show_support(support())


def _quiet_support_table() -> Any:
    from ..layers.support import support_table

    with contextlib.redirect_stdout(sys.stderr):  # Keep plugins' prints out of the list.
        return support_table()


def _support_of(entry: dict[str, Any], support: Callable[[], Any]) -> dict[str, Any]:
    """Return a neuron's row of the support table, or a backend's column."""
    if entry.get("kind") == "neuron":
        return {"backends": support()[entry["name"]]}
    if entry.get("kind") == "backend" and not entry["unavailable"]:
        return {"neurons": {neuron: row[entry["name"]] for neuron, row in support().items()}}
    return {}


def _describe(component: Any, package: str) -> dict[str, Any]:
    return {
        "kind": component.kind,
        "name": component.name,
        "package": package,
        "summary": component.summary(),
        "citation": component.citation,
        "unavailable": component().unavailable() if component.kind == "backend" else None,
        "options": _options(component.options),
    }


def _options(model: Any) -> dict[str, dict[str, Any]]:
    return {
        name: {"default": field.default, "description": field.description}
        for name, field in model.model_fields.items()
    }
