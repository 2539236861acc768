"""Turns the lines of `matrix.py` into a page of all results, and prints the headline table.

Of several lines for one cell, the last is used.
"""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
from journal import Line, read_lines

OURS, HEADLINE = "ntb", "headline"
TITLES = {
    HEADLINE: "A training step: the headline",
    "memory": "Peak memory in training",
    "tasks": "Other tasks, and dropout",
    "rest": "The rest of a run",
    "start-up": "Start-up",
    "own-loop": "`ntb.spiking_layer` in your own loop",
    "widths": "Widths, with LIF on binary adding",
    "delays": "Delays, on binary adding",
    "convolutions": "Convolutional networks, on random spikes",
    "neurons": "Neurons, on binary adding",
    "methods": "Rules, surrogates and normalizations, with LIF on binary adding",
    "loops": "The same methods, and your own loop, against a time loop in PyTorch",
    "architectures": "Architectures, on binary adding and PTB",
    "floor": "The headline's LIF networks against the floor",
}
_INTRODUCTION = """# All speed results

`python benchmarks/matrix.py` measured these, and `python benchmarks/summary.py` wrote this page.
[Speed](speed.md) describes the method. A ratio is the best other side's value divided by ours, so
above 1 ntb is faster or leaner. The target is the least ratio that the project aims for.
"""


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def best_other(line: Line) -> tuple[str, float]:
    return min(((k, v) for k, v in line["values"].items() if k != OURS), key=lambda pair: pair[1])


def ratio(line: Line) -> float:
    return best_other(line)[1] / line["values"][OURS]


def _times(factor: float) -> str:
    return f"{factor:.1f}×" if factor >= 1 else f"{factor:#.2g}×"


def comparison(line: Line) -> str:
    """Return all of a line's values, and its ratio."""
    values = ", ".join(f"{name} {_number(value)}" for name, value in line["values"].items())
    return f"{values} {line['unit']} = {_times(ratio(line))}"


def _meets_target(line: Line) -> bool:
    return ratio(line) >= line["target"]


def _markdown(header: Sequence[str], alignment: str, rows: Iterable[Sequence[str]]) -> str:
    rule = [{"l": "---", "r": "--:"}[side] for side in alignment]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _row(name: str, line: Line) -> list[str]:
    if "error" in line:
        cause = line["error"].partition("\n")[0].replace("|", "/").replace("`", "'")
        return [name, *["–"] * 5, "failed", f"`{cause}`"]
    other, value = best_other(line)
    values = [f"{_number(v)} {line['unit']}" for v in (line["values"][OURS], value)]
    verdict = ["–", "–"]
    if line["target"]:
        verdict = [f"{line['target']:.2g}×", "yes" if _meets_target(line) else "**no**"]
    return [name, *values, other, _times(ratio(line)), *verdict, line["note"]]


def by_group(lines: Iterable[Line]) -> dict[str, dict[str, Line]]:
    found: dict[str, dict[str, Line]] = {group: {} for group in TITLES}
    for line in lines:
        group, _, name = line["name"].partition(": ")
        found[group][name] = line
    return {group: own for group, own in found.items() if own}


def _sources(lines: Sequence[Line]) -> str:
    found = dict.fromkeys(
        f"revision {a['revision']} on {a['threads']} threads ({a['cpu']}), with PyTorch "
        f"{a['torch']}{', at the sizes of --smoke' * a['smoke']}"
        + (f", against {' and '.join(a['only_peers'])} only" if a["only_peers"] else "")
        for a in lines
    )
    return f"The figures are from {'; and from '.join(found)}."


def page(groups: dict[str, dict[str, Line]]) -> str:
    lines = [line for own in groups.values() for line in own.values()]
    judged = [line for line in lines if line.get("target")]
    failed = sum("error" in line for line in lines)
    score = f"{sum(map(_meets_target, judged))} of {len(judged)} rows meet their target."
    score += f" {failed} could not be measured." * bool(failed)
    header = ["Cell", OURS, "Best other", "Which", "Ratio", "Target", "Met", "Size"]
    parts = [_INTRODUCTION, f"{_sources(lines)}\n{score}\n"]
    for group, own in groups.items():
        rows = (_row(name, line) for name, line in own.items())
        parts += [f"## {TITLES[group]}\n", _markdown(header, "lrrlrrll", rows)]
    return "\n".join(parts)


def _measured(lines: dict[str, Line], *, trained: bool) -> dict[str, Line]:
    found = {name: line for name, line in lines.items() if line.get("trained") is trained}
    return {name.removesuffix(", trained"): line for name, line in found.items()}


def headline(lines: dict[str, Line]) -> str:
    """Return a table with a column for each cell, in milliseconds."""
    before, after = (_measured(lines, trained=trained) for trained in (False, True))
    sides = dict.fromkeys(side for line in before.values() for side in line["values"])
    rows = [
        [side, *(_number(v) if (v := a["values"].get(side)) else "–" for a in before.values()), ""]
        for side in sides
    ]
    for label, own in (("Ratio to the fastest peer", before), ("The same, trained", after)):
        ratios = [ratio(own[name]) for name in before]
        ratios.append(statistics.geometric_mean(ratios))
        rows.append([label, *(f"**{_times(value)}**" for value in ratios)])
    return _markdown(["ms", *before, "Geometric mean"], "l" + "r" * (len(before) + 1), rows)


def chart(lines: dict[str, Line], file: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import.

    lines = _measured(lines, trained=False)
    sides = list(dict.fromkeys(side for line in lines.values() for side in line["values"]))
    figure = Figure((11, 2.8), layout="constrained")
    (panels,) = figure.subplots(1, len(lines), sharey=True, squeeze=False)
    for axes, (name, line) in zip(panels, lines.items(), strict=True):
        ms = line["values"]
        colours = ["tab:blue" if side == OURS else "silver" for side in ms]
        bars = axes.barh([sides.index(side) for side in ms], list(ms.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
        axes.set_title(name, size="medium")
        axes.set(xlabel="ms per training step", xlim=(0, 1.35 * max(ms.values())))
        axes.set_yticks(range(len(sides)), sides)
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, path_type=Path), default="runs/speed.jsonl")
@click.option("--docs", type=Path, default=Path("docs"), help="For speed-matrix.md and speed.png.")
def main(file: Path, docs: Path) -> None:
    groups = by_group(read_lines(file))
    (docs / "speed-matrix.md").write_text(page(groups), encoding="utf-8")
    if _measured(groups.get(HEADLINE, {}), trained=False):
        chart(groups[HEADLINE], docs / "speed.png")
        click.echo(headline(groups[HEADLINE]))


if __name__ == "__main__":
    main()
