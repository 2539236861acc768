"""The probe's figures, after Figs. 4, 6 and 9 to 11 of Ma et al."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from ..base.digits import score_text
from .frames import Sample
from .needs import ANSWERS
from .verdict import RULES

COLOURS = dict(zip(RULES, ("#cc79a7", "#009e73", "#56b4e9"), strict=True))
_COLUMNS = 10
_BOX_WIDTH = 0.045


def score_bars(report: Mapping[str, Any]) -> Figure:
    """Draw the three rules' scores and, beside them, those of the reference network."""
    panels = {f"{report['task']}: {report['verdict']}": report["scores"]}
    if report["reference"]:
        memory, order = (ANSWERS[report[key]] for key in ("needs_memory", "needs_order"))
        panels[f"reference: memory {memory}, order {order}"] = report["reference"]["scores"]
    figure = Figure((4.8 * len(panels), 3.8), layout="constrained")
    (row,) = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (title, bars) in zip(row, panels.items(), strict=True):
        for place, (name, scores) in enumerate(bars.items()):
            axes.bar(place, statistics.fmean(scores), 0.6, color=COLOURS.get(name, "silver"))
            offsets = np.linspace(-0.2, 0.2, len(scores) + 2)[1:-1]
            lines = axes.plot(place + offsets, scores, "k.", label="one seed")
        if (chance := report["chance"]) is not None:
            lines.append(axes.axhline(chance, color="grey", linestyle="--", label="chance"))
        names = [f"{name}\n{score_text(statistics.fmean(s))}" for name, s in bars.items()]
        axes.set_xticks(range(len(names)), names)
        axes.set_title(title, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    direction = "higher" if report["higher_is_better"] else "lower"
    row[0].set_ylabel(f"test {report['metric']} ({direction} is better)", parse_math=False)
    figure.legend(handles=lines, loc="outside lower center", ncols=2, frameon=False)
    return figure


def confident_frames(
    groups: Mapping[str, Sequence[Sample]], shape: tuple[int, int, int], class_names: Sequence[str]
) -> Figure:
    """Draw a row of frames for each sample, with a box around each rule's most confident one."""
    columns = min(_COLUMNS, max(len(s.frames) for samples in groups.values() for s in samples))
    heights = [len(samples) + 0.3 for samples in groups.values()]
    figure = Figure((columns + 2, 1.15 * sum(heights) + 0.4), layout="constrained")
    panels = figure.subfigures(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, samples) in zip(panels, groups.items(), strict=True):
        panel.suptitle(title)
        rows = panel.subplots(
            len(samples), columns + 1, squeeze=False, width_ratios=[2] + [1] * columns
        )
        for (caption, *cells), sample in zip(rows, samples, strict=True):
            lines = [f"label: {class_names[sample.target]}"]
            lines += [f"{rule}: {class_names[c]}" for rule, c in sample.predictions.items()]
            caption.text(0, 0.5, "\n".join(lines), va="center", size=8, parse_math=False)
            caption.set_axis_off()
            _draw_sample(cells, sample, shape)
    boxes = [Patch(fill=False, color=c, linewidth=2, label=rule) for rule, c in COLOURS.items()]
    figure.legend(handles=boxes, loc="outside lower center", ncols=len(boxes), frameon=False)
    return figure


def shown_steps(steps: int, chosen: set[int], count: int) -> list[int]:
    """Return up to `count` evenly spaced steps, where each `chosen` step replaces its nearest."""
    others = set(np.linspace(0, steps - 1, min(count, steps)).round().astype(int).tolist())
    others -= chosen
    for step in sorted(chosen):
        if len(others) + len(chosen) > count:
            others.remove(min(others, key=lambda other: abs(other - step)))
    return sorted(others | chosen)


def _draw_sample(cells: Sequence[Axes], sample: Sample, shape: tuple[int, int, int]) -> None:
    steps = shown_steps(len(sample.frames), set(sample.confident_steps.values()), len(cells))
    pictures = _as_rgb(sample.frames[steps].unflatten(1, shape))
    for axes in cells:
        axes.set_axis_off()
    for axes, step, picture in zip(cells, steps, pictures, strict=False):
        axes.imshow(picture, interpolation="nearest")
        axes.set_title(f"t = {step}", size=7, pad=2)
        rules = [rule for rule, chosen in sample.confident_steps.items() if chosen == step]
        for depth, rule in enumerate(rules):
            inset = depth * _BOX_WIDTH
            box = Rectangle((inset, inset), 1 - 2 * inset, 1 - 2 * inset, transform=axes.transAxes)
            box.set(fill=False, edgecolor=COLOURS[rule], linewidth=2.5, clip_on=False)
            axes.add_patch(box)


def _as_rgb(frames: Tensor) -> np.typing.NDArray[np.float32]:
    """Convert [T, C, H, W] to RGB. Two channels are polarities, drawn orange and pale blue."""
    values = frames.permute(0, 2, 3, 1).float().numpy()
    values = values - values.min()
    if values.any():  # A few hot pixels must not leave the rest of an event frame dark.
        values = values / np.quantile(values[values > 0], 0.95)
    if values.shape[-1] == 2:
        values = values @ np.array([[1, 0.5, 0], [0.7, 0.7, 1]], np.float32)
    elif values.shape[-1] != 3:
        values = values.mean(-1, keepdims=True).repeat(3, -1)
    return values.clip(0, 1)
