import json
import socket
from pathlib import Path

import pytest
from commands import SMALL, SMALL_FLAGS

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.studies.reproduction import distinct_runs, plan
from neurobench_temporal.runs.train.training import Trainer
from ntb_plugins.paper import Paper

RECIPE = {"epochs": 2, "batch_size": 20, "hidden": 8}
RECIPE |= {
    f"binary-adding.{k}": SMALL[k] for k in ("steps", "train_size", "valid_size", "test_size")
}
MINE = "reproduce one --recipe mine --backend torch --jobs 0"


def cell(method, value, **more):
    return ntb.Cell(
        "One", "binary-adding", method, False, RECIPE | more.pop("on_top", {}), value, **more
    )


class Mine(ntb.Study):
    name = "mine"

    def cells(self):
        return [
            cell("lif", 50.0, statistic="test_best"),
            cell("lif", 40.0, on_top={"lr": 0.01}, inferred=True),
            cell("none", 1.0, statistic="energy.nj_per_step"),
            cell("clif", 30.0, quirks={"clif.benchmark_variant": True}, caveat="[b]other data"),
            cell("absent", 20.0),
        ]


@pytest.fixture(autouse=True)
def own_study(monkeypatch):
    monkeypatch.setitem(installed().components, "mine", Mine)


def rows(result):
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_table_compares_our_scores_with_the_published_ones(cli):
    first, faster, energy, quirky, absent = rows(cli(f"{MINE} --seeds 2 --json"))
    runs = ntb.load_results("runs").set_index("folder")
    assert len(runs) == 6  # The first and third cells are one run.
    assert first["ours"] == pytest.approx(runs.loc[first["folders"], "test_best"].mean())
    assert first["std"] == pytest.approx(runs.loc[first["folders"], "test_best"].std())
    assert first["difference"] == pytest.approx(first["ours"] - 50)
    assert energy["ours"] == pytest.approx(runs.loc[first["folders"], "nj_per_step"].mean())
    assert (faster["variant"], set(runs.loc[faster["folders"], "lr"])) == ("lr=0.01", {0.01})
    assert runs.loc[quirky["folders"], "clif.benchmark_variant"].all()
    assert [row["comparable"] for row in (first, energy, quirky, absent)] == [1, 1, 0, 0]

    again = cli(f"{MINE} --seeds 2")
    assert "6 finished earlier" in again.stderr
    for text in ("lif lr=0.01 *", "[1] Not comparable: [b]other data.", "absent is not installed"):
        assert text in again.stdout


def test_a_changed_recipe_is_not_comparable(cli):
    assert all(row["comparable"] for row in rows(cli(f"{MINE} --plugin lif --epochs 2 --json")))
    (row,) = rows(cli(f"{MINE} --plugin none --epochs 1 --json"))
    assert (row["comparable"], row["caveats"]) == (False, ["epochs changed from the recipe"])


def test_data_that_are_not_the_published_ones_are_not_comparable(cli, monkeypatch):
    describe = ntb.Data.describe
    monkeypatch.setattr(ntb.Data, "describe", lambda data: describe(data) | {"caveat": "a sample"})
    (row,) = rows(cli(f"{MINE} --plugin none --json"))
    assert (row["comparable"], row["caveats"]) == (False, ["a sample"])


def test_dry_run_estimates_the_time_and_writes_no_runs(cli, monkeypatch):
    run_epoch = Trainer.run_epoch
    clock = {"seconds_per_step": 10, "seconds": 3 * 10 + 2 * 5}
    monkeypatch.setattr(Trainer, "run_epoch", lambda *a: run_epoch(*a) | clock)
    result = cli(f"{MINE} --plugin none --set train_size=200 --seeds 3 --dry-run")
    # 3 seeds of 2 epochs, each with 10 batches of 10 s and 4 scored batches of 5 s.
    assert "Estimated time: 0:12:00 for 3 runs" in result.stderr
    assert not Path("runs").exists()


@pytest.fixture
def table_with_missing_data(monkeypatch):
    """Add three cells whose task needs a file that a closed local port cannot serve."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        file = ntb.DataFile("far.txt", f"http://127.0.0.1:{closed.getsockname()[1]}/", "0" * 64)

        class Far(ntb.Task):
            name = "far"

            def load(self, data_dir):
                file.fetch(data_dir)

        cells = [ntb.Cell("One", "far", name, False, {}, 1.0) for name in ("lif", "plif", "clif")]
        monkeypatch.setitem(installed().components, "far", Far)
        monkeypatch.setattr(Mine, "cells", lambda study: [*cells, cell("lif", 50.0)])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.mark.parametrize("jobs", [0, 1])
def test_dry_run_downloads_nothing_and_names_missing_data_once(cli, table_with_missing_data, jobs):
    result = cli(f"{MINE} --data-dir data --dry-run --task far --jobs {jobs}")
    assert result.exit_code == 0
    assert result.stderr.count("and 2 more: There is no data/far.txt") == 1
    assert not Path("data").exists()


def test_failed_download_is_tried_once_and_other_tasks_still_run(cli, table_with_missing_data):
    result = cli(f"{MINE} --data-dir data --json")
    assert result.stderr.count("Downloading") == 1
    assert (result.exit_code, "3 of 4 runs failed" in result.stderr) == (1, True)
    assert [json.loads(line)["seeds"] for line in result.stdout.splitlines()] == [0, 0, 0, 1]


def test_every_cell_of_the_paper_resolves_to_its_own_settings():
    tables = Paper().tables()
    assert {"table2", "table3", "table4", "table5", "fig6", "fig8"} <= tables.keys()
    for name in tables:
        for entry in plan(name, [], [], {}, 1):
            wanted = {**entry.cell.settings, **entry.cell.quirks}
            assert entry.runs or "is not installed" in entry.caveats[-1]
            for run in entry.runs:
                assert json.loads(json.dumps({key: run.flat()[key] for key in wanted})) == wanted


def test_figure_8_is_table_5_at_other_lengths():
    entries = plan("fig8", [], ["celif"], {}, 1)
    lengths = [entry.runs[0].flat()["binary-adding.steps"] for entry in entries]
    assert lengths == [100, 200, 400, 600, 800, 1200, 1600, 2400]
    assert [entry.cell.value for entry in entries] == [100.0] + [None] * 7
    (tabled,) = distinct_runs(plan("table5", ["binary-adding"], ["celif"], {"recurrent": True}, 1))
    assert entries[0].runs[0].config() == tabled.config()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tabel5", "Did you mean 'table5'?"),
        ("table5 --plugin tebn", "Unknown method of this table 'tebn'"),
        ("table5 --plugin spsn --recurrent", "has no cell"),
        ("table5 --set treshold=1", "Did you mean 'threshold'?"),
        ("table5 --set lr=1 --set lr=2", "one value of lr"),
    ],
)
def test_a_mistake_gives_one_message(cli, arguments, message):
    result = cli(f"reproduce {arguments} {SMALL_FLAGS}")
    assert result.exit_code == 2
    assert message in result.stderr
