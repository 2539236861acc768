"""Turns the lines of `matrix.py` into Markdown tables, and its `lif` group into a chart."""

import json
from pathlib import Path
from typing import Any, TextIO

import click
import pandas
from matplotlib.figure import Figure

OURS, REFERENCE = "ntb", "torch backend"


def network(row: dict[str, Any]) -> str:
    return "recurrent" if row["recurrent"] else "feed-forward"


def ratio(row: dict[str, Any]) -> str:
    """Format the speed-up over the fastest peer, or over the `torch` backend if there is none."""
    ms = row["ms"]
    other = min((v for k, v in ms.items() if k not in (OURS, REFERENCE)), default=ms[REFERENCE])
    return f"{ms[OURS]:,.0f} / {other:,.0f} = {other / ms[OURS]:.1f}×"


def table(rows: list[dict[str, Any]]) -> str:
    """Return a Markdown table. Of several rows for one cell, the last is used."""
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        name = " ".join([f"`{row['plugin']}`", *(f"{k}={v}" for k, v in row["settings"].items())])
        column = [row["task"], network(row), "own loop" * row["own_loop"]]
        column.append(f"after {row['updates']}" if row["updates"] else "")
        cells.setdefault(name, {})[", ".join(filter(None, column))] = ratio(row)
    frame = pandas.DataFrame.from_dict(cells, "index").fillna("–")
    lines = [["", *frame.columns], ["---", *["--:"] * frame.shape[1]], *frame.itertuples()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[dict[str, Any]], file: Path) -> None:
    figure = Figure((10, 2.6), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), sharey=True), rows, strict=True):
        ms = {"floor": max(row["floor_ms"].values()), **row["ms"]}
        del ms[REFERENCE]
        colours = [{"floor": "black", OURS: "tab:blue"}.get(name, "silver") for name in ms]
        axes.bar_label(axes.barh(list(ms), list(ms.values()), color=colours), fmt="{:,.0f}")
        axes.set_title(f"{row['task']}, {network(row)}", size="medium")
        axes.set(xlabel="ms per training step", xlim=(0, 1.3 * max(ms.values())))
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


@click.command(help=__doc__)
@click.argument("lines", type=click.File())
@click.option("--chart", "file", type=click.Path(path_type=Path), help="Draw untrained LIF here.")
def main(lines: TextIO, file: Path | None) -> None:
    rows = [json.loads(line) for line in lines]
    for group in dict.fromkeys(row["group"] for row in rows):
        click.echo(f"## {group}\n\n{table([row for row in rows if row['group'] == group])}\n")
    if file:
        chart([row for row in rows if row["group"] == "lif" and not row["updates"]], file)


if __name__ == "__main__":
    main()
