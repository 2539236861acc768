"""The study of recent methods: its recipes, and the marks on its scores."""

import json

import pytest
from commands import SMALL

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.assembly import build_network
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.studies.reproduction import plan
from ntb_plugins.frontier import Frontier


def resolved(task, *plugins, **values):
    (settings,) = expand([task], plugins, values).cells
    return settings


def names(settings):
    return [choice.component.name for choice in settings.methods.values()]


@pytest.mark.parametrize("table", Frontier().tables())
def test_every_cell_resolves_to_its_own_settings_and_builds(table):
    first = set()
    for entry in plan(table, [], [], {}, 1):
        cell, (run,) = entry.cell, entry.runs
        assert json.loads(json.dumps({k: run.flat()[k] for k in cell.settings})) == cell.settings
        assert {cell.method, *cell.plugins} <= set(names(run))
        build_network(run, run.task.create(), ntb.Data(None, None, None, 4, 6, 20))
        if (cell.method, cell.recurrent) not in first:
            first.add((cell.method, cell.recurrent))
            recipe = {} if cell in Frontier().default_cells() else {"recipe": "frontier"}
            alone = resolved(table, cell.method, recurrent=cell.recurrent, **recipe)
            assert alone.config() == run.config()
            assert alone.published == (None if cell.value is None else cell)


def test_a_new_method_takes_its_recipe_unasked():
    settings = resolved("ecg", "seadlif", recurrent=True)
    assert (settings.keys.recipe, settings.keys.hidden) == ("frontier", (36, 36))
    assert settings.published.value == 88.18
    assert "second hand" in settings.published.remarks[0]
    common = resolved("ecg", "seadlif", recurrent=True, recipe="common")
    assert (common.keys.recipe, common.keys.optimizer) == ("common", "adamw")


def test_a_method_of_the_paper_keeps_its_settings():
    settings = resolved("shd", "adlif")
    assert (settings.keys.recipe, settings.keys.readout) == ("paper", "sum")
    assert names(settings)[0] == "bn-mlp"


def test_a_named_method_replaces_the_recipes_and_ends_the_comparison():
    assert names(resolved("shd", "csilif"))[0] == "mlp"
    settings = resolved("shd", "csilif", "bn-mlp")
    assert (names(settings)[0], settings.keys.lr, settings.published) == ("bn-mlp", 0.005, None)


def test_speech_recipes_say_that_they_have_not_been_run():
    for cell in (cell for cell in Frontier().cells() if cell.task in ("shd", "ssc")):
        assert any("not run" in remark for remark in cell.remarks)


def test_a_remark_is_shown_wherever_the_value_is(cli, monkeypatch):
    sizes = {f"binary-adding.{k}": SMALL[k] for k in ("steps", "train_size", "valid_size")}
    keys = {"epochs": 1, "hidden": 4, "binary-adding.test_size": 30, **sizes}

    class Marked(ntb.Study):
        name = "marked"

        def cells(self):
            more = {"plugins": ["triangle"], "remarks": ["Heard at second hand."]}
            return [ntb.Cell("Own", "binary-adding", "lif", False, keys, 50.0, **more)]

    monkeypatch.setitem(installed().components, "marked", Marked)
    for line in (
        "run --task binary-adding --recipe marked --backend torch",
        "reproduce own --backend torch --jobs 0",
        "report",
    ):
        assert "Heard at second hand." in cli(line).stdout, line
    assert len(ntb.load_results("runs")) == 1
