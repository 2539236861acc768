"""Published results of 2022 to 2026 and their recipes, in a table for each task."""

import functools
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import neurobench_temporal as ntb

_NOT_IN_THE_PAPER = ("seadlif", "brf", "silif", "csilif", "cuba", "delrec", "axonal")


class Frontier(ntb.Study):
    """The recipes and scores of recent methods, and of the Neuromorphic Sequential Arena."""

    name = "frontier"
    citation = "Each method's own paper; Chen et al., IJCAI 2025, for har and al"

    def cells(self) -> list[ntb.Cell]:
        return _read_cells()

    def default_cells(self) -> list[ntb.Cell]:
        return [cell for cell in self.cells() if cell.method in _NOT_IN_THE_PAPER]


@functools.cache
def _read_cells() -> list[ntb.Cell]:
    content = tomllib.loads(Path(__file__).with_name("cells.toml").read_text(encoding="utf-8"))
    texts = content.pop("remarks")
    return [
        ntb.Cell(
            table=leaf["task"],
            task=leaf["task"],
            method=leaf["method"],
            recurrent=leaf.get("recurrent", False),
            settings=leaf["settings"],
            value=leaf.get("value"),
            statistic="test_best" if "chosen-on-test" in leaf["remarks"] else "test",
            inferred=leaf.get("inferred", False),
            caveat=leaf.get("caveat", ""),
            plugins=tuple(leaf["plugins"]),
            remarks=tuple(texts[name] for name in leaf["remarks"]),
        )
        for leaf in _leaves(content, {"settings": {}, "plugins": [], "remarks": []})
    ]


def _leaves(node: Mapping[str, Any], above: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each innermost entry, with all that it inherits from the entries around it."""
    own = {**above, **node, "settings": above["settings"] | _dotted(node.get("settings", {}))}
    own |= {key: above[key] + node.get(key, []) for key in ("plugins", "remarks")}
    if not (children := own.pop("cells", ())):
        yield own
    for child in children:
        yield from _leaves(child, own)


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads `lif.decay` as a table, and a cell names it as one key."""
    tables = {owner: own for owner, own in settings.items() if isinstance(own, dict)}
    options = {f"{owner}.{key}": v for owner, own in tables.items() for key, v in own.items()}
    return {key: v for key, v in settings.items() if key not in tables} | options


@ntb.hookimpl
def register_studies(register: ntb.Register) -> None:
    register(Frontier)
