import random

import pytest
from made_up_runs import record, table
from matplotlib.figure import Figure

import neurobench_temporal as ntb
from neurobench_temporal.reports.figures import result_plots
from ntb_plugins.paper import Paper

LARGE = {"sizes": {"test": 10_000}}


def run(name, test, energy, uncounted=(), top=None, **config):
    costs = {"energy": {"nj_per_step": energy, "uncounted": uncounted}, "chance": 10}
    return record(name, test, data=LARGE, top=costs | (top or {}), **{"recurrent": False} | config)


GRID = [
    run("small", 80, 1),
    run("wasteful", 79, 2),
    run("middle", 90, 3, recurrent=True),
    run("large", 91, 30),
    run("no-better", 91, 40),
    run("silent", 10.5, 0.01),
    run("uncounted", 99, 0.5, ["attention"]),
]


def test_the_table_numbers_the_front_and_prices_each_gain():
    rows = table("tradeoff", GRID)
    found = {r["method"]: (r["front"], r["nJ per point"]) for r in rows if r["front"]}
    assert found == {"small": ("1", ""), "middle, recurrent": ("2", "0.2"), "large": ("3", "27.0")}
    assert {row["parameters"] for row in rows} == {"159"}


@pytest.mark.parametrize("sign", [1, -1])
def test_the_front_holds_exactly_the_runs_that_no_other_beats(sign):
    draw = random.Random(0)
    points = {f"n{n}": (draw.randint(20, 30), draw.randint(1, 9)) for n in range(60)}
    top = {"metric": "f", "higher_is_better": sign > 0, "chance": None}
    rows = table("tradeoff", [run(n, sign * s, cost, top=top) for n, (s, cost) in points.items()])
    assert {row["method"] for row in rows if row["front"]} == {
        name
        for name, own in points.items()
        if not any(p != own and p[0] >= own[0] and p[1] <= own[1] for p in points.values())
    }


def test_the_figure_joins_and_names_the_front_even_among_many_better_scores():
    runs = GRID + [run(f"n{n}", 90.5, 50 + n) for n in range(20)]
    (plot,) = result_plots(ntb.report(runs).comparison, [])
    plot.draw(figure := Figure())
    (axes,) = figure.axes
    (line,) = (line for line in axes.lines if line.get_drawstyle() == "steps-post")
    assert line.get_xydata().tolist() == [[1, 80], [3, 90], [30, 91]]
    names = [text.get_text() for text in axes.get_legend().get_texts()]
    assert names[:3] == ["1: small", "2: middle, recurrent", "3: large"]
    assert names[-3:] == ["13 more", "Pareto front", "chance"]


def test_rows_at_chance_tie_for_last_and_a_column_of_them_is_not_ranked():
    scores = {"first": (90, 11.9, 9), "second": (80, 10, 11), "third": (11, 70, 10)}
    scores["never"] = (11.5, 9, 11.5)
    runs = [run(n, s, 1, task=f"t{t}") for n, own in scores.items() for t, s in enumerate(own)]
    ranks = {row["method"]: row["average rank"] for row in table("scores", runs)}
    assert ranks == {"first": "2.0", "second": "2.5", "third": "2.25", "never": ""}
    assert ntb.report(runs).render("latex").count(r"\textbf") == 2


@pytest.mark.parametrize(
    ("test", "chance", "samples", "expected"),
    [(60, 50, 40, True), (60, 50, 400, False), (100, 50, 2, False), (99.9, 99, 10_000, False)],
)
def test_at_chance_allows_for_the_size_of_the_test_split(test, chance, samples, expected):
    made = record(test=test, data={"sizes": {"test": samples}}, top={"chance": chance})
    assert ("At chance" in str(ntb.report(made))) == expected


def test_a_grid_over_widths_is_listed_from_narrow_to_wide():
    rows = table("tradeoff", [run("a", 50, 1, hidden=[width, 8]) for width in (16, 4, 128)])
    assert [row["method"] for row in rows] == [f"a (hidden={n},8)" for n in (4, 16, 128)]


def test_every_shipped_result_has_chance_so_that_none_is_ranked_by_noise():
    comparison = ntb.report(Paper().baselines()).comparison
    assert all("chance" in comparison.references(column) for column in comparison.cells)
