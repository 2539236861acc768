"""The figures that run plugin code: the surrogates' shapes, and a trained network's spikes."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib import ticker
from matplotlib.figure import Figure
from torch import Tensor

from ..base.checkpoints import CHECKPOINT_FILE
from ..base.errors import UserError
from ..base.files import PathLike
from ..data.downloads import may_download
from ..plugin.ownership import METHOD_KINDS
from ..plugin.registry import PluginRef, installed
from ..trained.loading import load_model
from .comparison import Column, Comparison
from .figures import Plot, add_legend, new_axes
from .tables import printable

_RASTER_ATTEMPTS, _RASTER_LAYERS = 3, 6


def surrogate_plot(plugins: Sequence[PluginRef]) -> Plot:
    given = [c for ref in plugins for c in installed().resolve(ref, "task", *METHOD_KINDS)]
    surrogates = installed().of_kind("surrogate")
    surrogates |= {c.name: c for c in given if c.kind == "surrogate"}
    return Plot(
        "Surrogate gradients",
        "Each with its default options",
        partial(_draw_surrogates, surrogates),
    )


@torch.no_grad()
def _draw_surrogates(surrogates: Mapping[str, Any], figure: Figure) -> None:
    axes, series = new_axes(figure, "potential − threshold", "derivative of the spike"), []
    z = torch.linspace(-2, 2, 801)
    for number, (name, surrogate) in enumerate(surrogates.items()):
        style = ("-", "--", "-.", ":")[number % 4]  # Some shapes coincide.
        (line,) = axes.plot(z.numpy(), surrogate().derivative(z).numpy(), linestyle=style)
        series.append((name, line))
    add_legend(axes, series)


def raster_plot(
    comparison: Comparison,
    plugins: Sequence[PluginRef],
    data_dir: PathLike | None,
    problems: list[str],
) -> Plot | None:
    """Return a spike raster of the best spiking row on the smallest data set, or None."""
    columns = sorted(comparison.cells, key=lambda column: _data_size(comparison, column))
    candidates = (
        (f"{row}, {run.run_name}, on {column}", run.folder)
        for column in columns
        for row, group in comparison.best(column, len(comparison.rows)).items()
        if (run := group.first.runs[0]).backends
        and run.folder
        and (run.folder / CHECKPOINT_FILE).exists()
    )
    for title, folder in itertools.islice(candidates, _RASTER_ATTEMPTS):
        try:
            spikes = _record_spikes(folder, plugins, data_dir)
        except Exception as error:  # A failing plugin or data set must not stop the report.
            reason = error if isinstance(error, UserError) else repr(error)
            problems.append(f"{folder} gives no spike raster. {reason}")
        else:
            return Plot("Spike raster", title, partial(_draw_raster, spikes))
    return None


def _data_size(comparison: Comparison, column: Column) -> int:
    data = next(iter(comparison.cells[column].values())).first.data
    return sum(data.sizes.values()) * (data.steps or 1)


def _record_spikes(
    folder: Path, plugins: Sequence[PluginRef], data_dir: PathLike | None
) -> dict[str, Tensor]:
    """Return each layer's spikes [T, N] for the first validation sample, downloading nothing."""
    before = may_download.set(False)
    try:
        model = load_model(folder, plugins, data_dir=data_dir)
        batch = next(model.load_data().valid.batches(1))
    finally:
        may_download.reset(before)
    steps = len(batch.inputs) if batch.lengths is None else int(batch.lengths[0])
    recorded = model.record(batch.inputs[:steps, :1])
    spikes = {name: r.spikes[:, 0] for name, r in recorded.items() if r.spikes.shape[1] == 1}
    if not spikes:
        raise UserError("None of its layers steps along the sequence.")
    return dict(list(spikes.items())[:_RASTER_LAYERS])


def _draw_raster(spikes: Mapping[str, Tensor], figure: Figure) -> None:
    figure.set_figheight(max(3.6, 1.3 * len(spikes)))
    panels = figure.subplots(len(spikes), sharex=True, squeeze=False)[:, 0]
    for axes, (name, output) in zip(panels, spikes.items(), strict=True):
        steps, neurons = output.shape
        height = min(6.0, max(0.6, 70 / neurons))
        look: Any = {"markersize": height, "markeredgewidth": min(1.5, 250 / steps)}
        axes.plot(*output.nonzero().T.numpy(), "k|", rasterized=True, **look)
        axes.set(xlim=(-1, steps), ylim=(-1, neurons))
        axes.set_ylabel(f"{printable(name)}\nneuron")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    panels[-1].set_xlabel("step of the first validation sample")
