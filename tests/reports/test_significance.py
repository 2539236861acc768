import json
import math

import pytest
from made_up_runs import record, table

import neurobench_temporal as ntb
from neurobench_temporal.reports.rivals import plan_rivals
from neurobench_temporal.runs.config.config_file import Several
from ntb_plugins.paper import Paper

# Student's data on two sleeping drugs, for which a paired t-test gives p = 0.002833.
FIRST = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
SECOND = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
TINY = "--task binary-adding --jobs 0 --backend torch --epochs 1 --set hidden=8 --set steps=9 "
TINY += " ".join(f"--set {part}_size=20" for part in ("train", "valid", "test"))


def runs(name, scores, first_seed=0, **config):
    return [record(name, score, seed=n, **config) for n, score in enumerate(scores, first_seed)]


def floats(row, *names):
    return [float(row[name]) for name in names]


def test_an_interval_takes_the_t_quantile_and_one_seed_has_none():
    several, single = table("intervals", runs("a", [70, 80, 90]) + runs("b", [50]))
    half = 4.302653 * 10 / math.sqrt(3)
    ends = floats(several, "95 % interval low", "95 % interval high")
    assert ends == pytest.approx([80 - half, 80 + half])
    assert single["95 % interval low"] == ""


@pytest.mark.parametrize(("higher_is_better", "outcome"), [(True, "better"), (False, "worse")])
def test_runs_are_paired_by_seed_and_give_the_textbook_result(higher_is_better, outcome):
    top = {"metric": "hours", "higher_is_better": higher_is_better}
    made = runs(None, FIRST, top=top) + runs("a", [*SECOND, 99], top=top)[::-1]
    (row,) = table("tests", made, against="lstm")
    names = "pairs", "difference", "95 % interval low", "95 % interval high", "p", "adjusted p"
    expected = [10, 1.58, 0.7001142, 2.4598858, 0.002833, 0.002833]
    assert floats(row, *names) == pytest.approx(expected, rel=1e-4)
    assert row["outcome"] == outcome


def test_a_lone_small_p_among_many_tests_is_not_a_finding():
    made = runs(None, [50, 50, 50]) + runs("lucky", [54, 55, 56])
    made += [run for n in range(9) for run in runs(f"n{n}", [49, 50, 52])]
    lucky = table("tests", made, against="lstm")[0]
    assert floats(lucky, "p", "adjusted p") == pytest.approx([0.01307, 0.1307], rel=1e-3)
    assert lucky["outcome"] == "undecided"


@pytest.mark.parametrize(
    ("made", "note"),
    [(runs("a", [60, 70], first_seed=2), "two or more seeds"), (runs("a", [1.1, 1.2]), "the same")],
)
def test_runs_that_allow_no_test_get_no_p_value(made, note):
    (row,) = table("tests", made + runs(None, [0.1, 0.2, 0.3]), against="lstm")
    assert (row["p"], row["outcome"], note in row["notes"]) == ("", "not tested", True)


def test_many_data_sets_get_a_signed_rank_test_even_with_one_seed():
    made = [
        record(n, 50 + gap, task=f"t{t}") for t in range(7) for n, gap in [("a", t + 1), ("b", 0)]
    ]
    made += [record(name, 1, task="t0", steps=99) for name in "ab"]
    last = table("tests", made, against="b")[-1]
    assert (last["pairs"], float(last["p"]), last["outcome"]) == ("7", 2 / 2**7, "better")


def test_the_baseline_has_the_same_network_where_it_can():
    made = [record(name, recurrent=r) for name in "ab" for r in (False, True)]
    made.append(record(None, recurrent=False))
    assert [r["baseline"] for r in table("tests", made, against="b")] == ["b", "b", "b, recurrent"]
    assert [r["baseline"] for r in table("tests", made, against="lstm")] == ["lstm"] * 4


def test_unequal_budgets_are_marked_beside_the_median_or_the_baseline():
    made = [record("a"), record("b", top={"parameters": 170}), record("long", epochs=9)]
    made.append(record("wide", top={"parameters": 400}))

    def marked(**options):
        rows = table("tradeoff", made, **options)
        return {r["method"].split(",")[0]: r["notes"].split()[3:5] for r in rows if r["notes"]}

    assert marked() == {"long": ["more", "epochs"], "wide": ["more", "parameters"]}
    assert marked(against="wide")["a"] == ["fewer", "parameters"]


def test_names_replace_rows_plugins_and_tasks_and_stay_text():
    sigmoid = {"methods": {"neuron": "tclif", "surrogate": "sigmoid"}}
    made = [record(lr=1), record(lr=2), record("tclif"), record("tclif", top=sigmoid)]
    names = {"lif (lr=2)": "Fast & 100%", "lif": "LIF", "tclif": "TC-LIF", "binary-adding": "Sum"}
    rows = table("tradeoff", made, names=names, against="TC-LIF")
    shown = [row["method"].removesuffix(", recurrent") for row in rows]
    assert shown == ["LIF (lr=1)", "Fast & 100%", "TC-LIF", "TC-LIF + sigmoid"]
    assert rows[0]["task"].startswith("Sum (T = 12)")
    assert r"Fast \& 100\%" in ntb.report(made, names=names).render("latex")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--against lstn", "Did you mean 'lstm'"),
        ("--against lif", "could mean 'lif (lr=1)' or 'lif (lr=2)'"),
        ("--table tests", "which --against names"),
        ("--name lstn LSTM", "Did you mean 'lstm'"),
        ("--name lstm A --name tclif A", "would both be shown as 'A'"),
    ],
)
def test_a_bad_name_gives_one_message(cli, tmp_path, flags, message):
    made = record(lr=1), record(lr=2), record("tclif"), record(None)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, made)))
    done = cli(f"report a.jsonl {flags}")
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_own_runs_come_first_and_are_highlighted_among_shipped_ones():
    shipped = [json.loads(line) for line in Paper().baselines().read_text().splitlines()]
    lmh = next(r for r in shipped if r["methods"].get("neuron") == "lmh")
    mine = lmh | {"label": "", "valid": 0, "methods": lmh["methods"] | {"neuron": "zeta"}}
    report = ntb.report(mine, baselines=True)
    assert report.render("markdown", "scores").splitlines()[4].startswith("| **zeta** |")
    assert "**zeta**" not in ntb.report(mine).render("markdown")
    column = next(c for c, cells in report.comparison.cells.items() if "zeta" in map(str, cells))
    assert [str(row) for row in report.comparison.best(column, 1)] == ["zeta"]


def test_the_baseline_gets_the_shared_keys_but_no_grid_and_no_recurrence():
    values = {"steps": 30, "epochs": 3, "lr": Several([1, 2]), "recurrent": True, "threshold": 0.2}
    ours, theirs = plan_rivals(["binary-adding"], ["alif"], "lstm", values, None)
    assert (len(ours.cells), [cell.keys.seed for cell in theirs.cells]) == (10, [0, 1, 2, 3, 4])
    found = theirs.cells[0].flat()
    assert (found["binary-adding.steps"], found["epochs"], found["recurrent"]) == (30, 3, False)


def test_one_command_trains_a_spiking_network_and_an_lstm_and_tests_them(cli, tmp_path):
    refused = cli(f"compare {TINY} --against lif")
    assert (refused.exit_code, "on both sides" in refused.stderr) == (2, True)
    assert not list(tmp_path.iterdir())
    done = cli(f"compare {TINY} --plugin alif --recurrent --seeds 2")
    means = ntb.load_results("runs").groupby("architecture")["test"].mean()
    (row,) = (line for line in done.stdout.splitlines() if "alif" in line and "lstm" in line)
    assert f"{means['mlp'] - means['lstm']:+.2f}" in row
    assert "Score, parameters and energy" in done.stdout
