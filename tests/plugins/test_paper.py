"""The paper's cells, and the sizes of its networks."""

import types

import pytest
import torch
from bodies import SHAPES, network_for
from places import TESTS

import neurobench_temporal as ntb
from neurobench_temporal.cli.display import show_result
from neurobench_temporal.energy.estimate import formula_operations
from neurobench_temporal.runs.config import matching
from neurobench_temporal.runs.config.assembly import build_network
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.store.results import read_result
from ntb_plugins.paper import Paper

CELLS = [cell for cell in Paper().cells() if cell.value is not None]


def shape_of(task):
    return ntb.Data(None, None, None, *SHAPES[task])


def parameters(settings):
    task = settings.task.create()
    return build_network(settings, task, shape_of(task.name)).parameter_count()


def test_each_cell_is_one_command():
    assert len(CELLS) == 147 + 27 + 21 + 30
    recipes = {}
    for cell in CELLS:
        recipes.setdefault((cell.task, cell.method, cell.recurrent), cell)
    for cell in CELLS:
        recipe = recipes[cell.task, cell.method, cell.recurrent]
        plugins = [] if cell.method == "none" else [cell.method]
        changes = {} if cell.table not in ("VI", "VII") or cell is recipe else cell.settings
        (settings,) = expand(
            [cell.task], plugins, {"recurrent": cell.recurrent, **changes, **cell.quirks}
        ).cells
        flat = settings.flat()
        found = {k: list(flat[k]) if isinstance(flat[k], tuple) else flat[k] for k in cell.settings}
        assert found == cell.settings
        assert changes or settings.published.value == cell.value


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


@pytest.mark.parametrize(
    ("name", "counts"),
    {
        "dcls-delays": (40_700, 89_846, 5_001_600),
        "tcn": (42_040, 66_910, 5_434_000),
        "spiking-tcn": (42_040, 66_910, 5_434_000),
        "lstm": (34_226, 84_362, 4_874_896),
        "gsn": (25_994, 42_506, 4_857_600),
        "transformer": (40_050, 85_498, 5_076_824),
        "spike-driven-transformer": (40_050, 85_498, 5_076_824),
        "ssm": (40_978, 88_882, 4_757_200),
    }.items(),
)
def test_parameter_counts_of_the_architectures(name, counts):
    assert tuple(network_for([name], task).parameter_count() for task in SHAPES) == counts


@pytest.mark.parametrize(
    "cell",
    [c for c in CELLS if c.table == "VII" and c.method in ("tcn", "lstm", "transformer")],
    ids=lambda cell: f"{cell.method}-{cell.task}",
)
def test_the_non_spiking_cells_of_table_vii(cell):
    features, _, steps = SHAPES[cell.task]
    steps = cell.settings.get("binary-adding.steps", steps)
    inputs = torch.rand(1, steps, features)
    batch = ntb.Batch(inputs[0].long() if cell.task == "ptb" else inputs.transpose(0, 1), inputs)
    split = types.SimpleNamespace(batches=lambda size: [batch])

    energy = ntb.estimate_energy(network_for([cell.method], cell.task, **cell.settings), split)

    is_slip = (cell.method, cell.task) == ("lstm", "ptb")
    found = energy[cell.statistic.removeprefix("energy.")]
    assert round(found, 1) == (4002.0 if is_slip else cell.value)
    assert bool(cell.caveat) == is_slip


@pytest.mark.parametrize(
    ("name", "options", "input_rate", "nanojoules"),
    [
        ("gsn", {}, 0.2, 7.41376),
        ("gsn", {}, None, 7.41376 + 256 * (4.6 - 0.2 * 0.9) / 1000),
        ("spike-driven-transformer", {"t_in": 1}, None, 27.648),
        ("spike-driven-transformer", {"t_in": 4}, None, 125.312),
    ],
)
def test_the_spiking_formulas_of_table_ix(name, options, input_rate, nanojoules):
    network = network_for([name], **options)
    firing = ntb.Firing(input_rate, dict.fromkeys(network.spiking_layers().values(), 0.2), 1200)
    operations = formula_operations(network.body.energy_formula(firing))
    assert ntb.Costs().nanojoules(operations) == pytest.approx(nanojoules)


def test_the_formula_of_spiking_tcn_takes_the_mean_of_its_spike_counts():
    network = network_for(["spiking-tcn"])
    rates = dict.fromkeys(network.spiking_layers().values(), 0.2)
    for block in network.body.blocks:  # Every block's output then has the mean 0.2.
        rates[block.second_neurons] = 0.0
    firing = ntb.Firing(0.2, rates, 1200)
    operations = formula_operations(network.body.energy_formula(firing))
    assert ntb.Costs().nanojoules(operations) == pytest.approx(7.3332)
    rates[network.body.blocks[-2].second_neurons] = 0.5
    more = formula_operations(network.body.energy_formula(firing))
    assert more.acs - operations.acs == pytest.approx(0.5 * 3 * 30 * 30)


def test_the_delay_models_published_perplexity_is_marked(capsys):
    (settings,) = expand(["ptb"], ["dcls-delays"], {"e_mac_pj": 3.2}).cells
    cell = settings.published
    assert cell.value == 89.87
    result = read_result(TESTS / "stored_runs" / "format-1")
    result["published"] = {"study": "paper", **vars(cell)}
    show_result("", result)
    assert "Not comparable: The published model reads the token" in capsys.readouterr().out
