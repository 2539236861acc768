"""The paper's cells, and the sizes of its networks."""

import pytest

import neurobench_temporal as ntb
from neurobench_temporal.runs import matching
from neurobench_temporal.runs.assembly import build_network
from neurobench_temporal.runs.grid import expand
from ntb_plugins.paper import Paper

SHAPES = {"binary-adding": (2, 10, 100), "ps-mnist": (1, 10, 784), "ptb": (1, 10_000, 70)}
CELLS = [cell for cell in Paper().cells() if cell.value is not None]


def shape_of(task):
    return ntb.Data(None, None, None, *SHAPES[task])


def parameters(settings):
    task = settings.task.create()
    return build_network(settings, task, shape_of(task.name)).parameter_count()


def test_each_cell_is_one_command():
    assert len(CELLS) == 147
    for cell in CELLS:
        plugins = [] if cell.method == "none" else [cell.method]
        (settings,) = expand(
            [cell.task], plugins, {"recurrent": cell.recurrent, **cell.quirks}
        ).cells
        flat = settings.flat()
        found = {k: list(flat[k]) if isinstance(flat[k], tuple) else flat[k] for k in cell.settings}
        assert found == cell.settings
        assert settings.published.value == cell.value


def test_the_default_is_the_method_not_the_benchmarks_bug():
    (settings,) = expand(["ptb"], ["clif"], {}).cells
    assert (settings.flat()["clif.benchmark_variant"], settings.published) == (False, None)


@pytest.mark.parametrize(
    ("task", "neuron", "feedforward", "recurrent"),
    [
        ("binary-adding", "lif", 18_186, 34_698),
        ("ps-mnist", "lif", 85_130, 155_082),
        ("ptb", "lif", 4_891_500, 6_263_000),
        # N·F + 2N·K + N live parameters a layer, with K = 4 and 2.
        ("binary-adding", "dhlif", 130 * 128 + 2 * 9 * 128 + 1290, 258 * 128 + 2 * 5 * 128 + 1290),
    ],
)
def test_parameter_counts(task, neuron, feedforward, recurrent):
    grids = [expand([task], [neuron], {"recurrent": value}) for value in (False, True)]
    assert [parameters(grid.cells[0]) for grid in grids] == [feedforward, recurrent]


@pytest.mark.parametrize(
    ("neuron", "published_width"), [("lif", 128), ("ltc", 44), ("celif", 92), ("pmsn", 104)]
)
def test_matching_the_baselines_parameters(neuron, published_width):
    (settings,) = expand(["binary-adding"], [neuron], {"train_size": 10}, match_params=True).cells
    assert parameters(settings) == pytest.approx(18_186, rel=0.025)
    assert settings.keys.hidden[0] == pytest.approx(published_width, abs=3)
    assert settings.origins["hidden"] == "--match-params"


def test_matching_keeps_the_networks_proportions():
    ours, baseline = (expand(["ps-mnist"], [name], {}).cells[0] for name in ("glif", "lif"))
    first, second, third = matching.matched_widths(
        ours, baseline, ours.task.create(), shape_of("ps-mnist")
    )
    assert (first, third) == (round(second / 4), second)
    assert second < 50
