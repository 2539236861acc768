import base64
import csv
import io
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from made_up_runs import RESULT, STORED, record
from markdown_it import MarkdownIt
from twins import TINY

import neurobench_temporal as ntb
from neurobench_temporal.reports.figures import result_plots
from neurobench_temporal.reports.truth_figures import truth_plots
from neurobench_temporal.runs.config.assembly import load_task
from neurobench_temporal.runs.config.grid import expand
from ntb_plugins.paper import Paper

ODD_NAMES = ["<b>&_=1+1", "=1+1", "_x $\\y$ 5% #1 {a}~^", "[a](b) *c* `d` e|f --g", "[red]:bug:"]


def save(root, name, content):
    shutil.copytree(STORED, root / name)
    (root / name / "result.json").write_text(json.dumps(content))
    return root / name


def cells(*sources, table="scores", **options):
    """Return the non-empty cells of the report's CSV, by method."""
    lines = csv.DictReader(io.StringIO(ntb.report(*sources, **options).render("csv", table)))
    return {line.pop("method"): {k: v for k, v in line.items() if v} for line in lines}


def numbers(row, part):
    return [float(value) for name, value in row.items() if name.endswith(part)]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts, self.tags = [], []
        self.feed(html)

    def handle_data(self, data):
        self.texts.append(data.strip())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))


def test_seeds_on_any_backend_and_device_are_averaged():
    runs = [record(test=10), record(test=20, seed=1, backend="torch")]
    runs.append(record(test=60, seed=2, device="cuda"))
    assert "30.00 ± 26.46 (3)" in str(ntb.report(runs))


@pytest.mark.parametrize(
    ("other", "label"),
    [
        (record(seed=1, lr=0.01), "lif (lr=0.01)"),
        (record(seed=1, hidden=[8, 8]), "lif (hidden=8,8)"),
        (record(seed=1, a_later_key=3), "lif (a_later_key=3)"),
        (record(seed=1, top={"source": "edited"}), "lif (code=edited)"),
        (record(seed=1, top={"plugin_sources": {"binary-adding": "ab"}}), "lif (task_code=ab)"),
        (record(seed=1, top={"label": "baseline"}), "lif [baseline]"),
        (record(seed=1, data={"hash": "feed"}), "data=feed"),
        (record(seed=1, steps=40), "T = 40"),
        (record(seed=1, options=RESULT["config"]["options"] | {"lif": {"a": 1}}), "lif.a=1"),
    ],
)
def test_differing_runs_get_separate_cells_that_name_the_difference(other, label):
    assert [n for row in cells(record(), other).values() for n in numbers(row, "seeds")] == [1, 1]
    assert label in str(ntb.report(record(), other))


@pytest.mark.parametrize("seed", range(5))
def test_each_mean_covers_only_the_runs_with_its_settings(seed):
    draw, expected, runs = random.Random(seed), {}, []
    for number in range(150):
        neuron, steps = draw.choice(["a", "b", None]), draw.choice([10, 20])
        config = {"lr": draw.choice([0.1, 0.2]), "recurrent": draw.random() < 0.5}
        data, test = draw.choice("xxxy"), draw.uniform(0, 100)
        runs.append(record(neuron, test, steps=steps, data={"hash": data}, seed=number, **config))
        expected.setdefault((neuron, steps, data, *config.values()), []).append(test)
    found = [mean for row in cells(runs).values() for mean in numbers(row, "mean")]
    assert sorted(found) == pytest.approx(sorted(map(statistics.mean, expected.values())))


def fold(number, test, data="", **config):
    confusion = {"rows": ["a"], "columns": ["a"], "counts": [[number]]}
    top = {"chance": number, "confusion": confusion}
    return record(
        test=test, data={"hash": f"{number}{data}"}, top=top, folds=2, fold=number, **config
    )


def test_folds_give_one_row_with_one_mean_for_each_seed():
    as_printed = {"format": 1, "folds": [fold(1, 30, seed=1), fold(2, 50, seed=1)]}
    runs = [fold(2, 30), fold(1, 10, backend="torch"), as_printed]
    (row,) = cells(runs).values()
    assert [numbers(row, name) for name in ("mean", "seeds", "chance")] == [[30], [2], [1.5]]
    assert "the mean of 2 folds" in row["notes"]
    (groups,) = ntb.report(runs).comparison.cells.values()
    assert [group.first.confusion.counts for group in groups.values()] == [[[3]]]


@pytest.mark.parametrize("more", [[], [fold(2, 30), fold(1, 90, "edited")]])
def test_missing_or_mixed_folds_get_no_mean(more):
    report = ntb.report(fold(1, 10), *more)
    assert "10.00 (1)" in str(report)
    assert "Only fold 1 of 2" in str(report)
    assert "no mean over folds" in report.problems[0]


def test_repeated_seed_counts_once_and_is_not_chosen_by_score(tmp_path):
    save(tmp_path, "a", record(test=10))
    save(tmp_path, "b", record(test=90, backend="torch"))
    (tmp_path / "loop").symlink_to(tmp_path)
    report = ntb.report(tmp_path, tmp_path / "a")
    assert "10.00 (1)" in str(report)
    assert report.problems == [f"{tmp_path / 'b'} repeats seed 0 of {tmp_path / 'a'}."]


def test_runs_without_a_source_digest_are_not_averaged_after_an_edit(tmp_path):
    save(tmp_path, "lif-aaa", record(test=10, top={"source": ""}))
    save(tmp_path, "lif-bbb", record(test=20, seed=1, top={"source": ""}))
    assert list(cells(tmp_path)) == ["lif"]
    save(tmp_path, "lif-ccc", record(test=90, top={"source": ""}))
    assert list(cells(tmp_path)) == ["lif (run=aaa)", "lif (run=bbb)", "lif (run=ccc)"]


def test_ranks_follow_each_metrics_direction_and_share_ties():
    perplexity = {"metric": "perplexity", "higher_is_better": False}
    runs = [record(n, t) for n, t in {"a": 90, "b": 80, "c": 80, None: 10}.items()]
    runs += [record(n, t, task="t", top=perplexity) for n, t in {"a": 9, "b": 5, "c": 7}.items()]
    found = cells(runs)
    ranks = {name: float(row["average rank"]) for name, row in found.items()}
    assert ranks == {"lstm": 4, "a": 2, "b": 1.75, "c": 2.25}
    assert [name for name, row in found.items() if "notes" in row] == ["lstm"]


FORECAST = {
    **{"metric": "rmse", "higher_is_better": False, "unit": "", "chance": 0.0123},
    "metrics": {"rmse": 0.004, "r2": 0.875},
    "chance_metrics": {"rmse": 0.0123, "r2": -0.25},
    "last_value_metrics": {"rmse": 0.00789, "r2": 0.5},
    "metric_kinds": {"rmse": {"higher_is_better": False}, "r2": {"higher_is_better": True}},
}


@pytest.mark.parametrize("format", ["text", "markdown", "csv", "latex", "html"])
def test_chance_stands_beside_small_scores_in_every_format(format):
    report = ntb.report(record(test=0.004, task="ahead", top=FORECAST), record("old"))
    vars(report)["_plots"] = []  # Drawing takes most of a page's time.
    for table, texts in {"scores": ["0.004", "0.0123", "0.00789"], "metrics": ["-0.25"]}.items():
        assert all(text in report.render(format, table) for text in (*texts, "chance"))


def test_a_run_without_chance_leaves_it_blank():
    runs = record(test=0.004, task="ahead", top=FORECAST), record("old")
    assert re.search(r"chance +0.0123 +–", str(ntb.report(runs)))
    assert [numbers(row, "chance") for row in cells(runs).values()] == [[0.0123], []]


def test_figures_show_the_stored_counts_against_the_truth():
    from matplotlib.figure import Figure

    names = ODD_NAMES[1:3]
    confusion = {"rows": names, "columns": names, "counts": [[3, 1], [0, 0]]}
    grid = {"name": ODD_NAMES[2], "range": [10, 14], "counts": [[0, 5], [0, 2]]}
    runs = [record(top={"confusion": confusion}), record(task="t", top={"against_truth": [grid]})]
    ragged = record(seed=1, top={"confusion": confusion | {"counts": [[1], [2, 3]]}})
    report = ntb.report(*runs, ragged)
    assert "expected 2 rows of 2 counts" in report.problems[0]
    matrix, values = truth_plots(report.comparison)
    matrix.draw(figure := Figure())
    assert figure.axes[0].images[0].get_array().tolist() == [[0.75, 0.25], [0, 0]]
    values.draw(figure := Figure())
    assert figure.axes[0].collections[0].get_offsets().tolist() == [[11, 13], [13, 13]]
    for plot in (matrix, values):
        assert any(
            ODD_NAMES[2] in t for t in ElementTree.fromstring(*plot.render("svg")).itertext()
        )


def test_best_test_epoch_is_shown_only_beside_a_published_value():
    cell = {"study": "paper", "table": "V", "value": 70.0, "statistic": "test_best"}
    alone = ntb.report(record(top={"test_best": 77.25}))
    assert not any("77.25" in alone.render(f) for f in ("text", "markdown", "csv", "latex"))
    row = cells(record(top={"test_best": 77.25, "published": cell}), table="published")["lif"]
    assert (row["statistic"], row["here mean"]) == ("best test epoch", "77.25")
    assert row["difference"] == "7.25"


@pytest.mark.parametrize("format", ["text", "markdown", "csv", "latex"])
def test_incomparable_score_is_marked_and_gets_no_difference(format):
    cell = {"study": "paper", "table": "VII", "value": 89.87, "statistic": "energy.new"}
    energy = {"energy": {"new": 100.0}}
    assert "10.1" in ntb.report(record(top=energy | {"published": cell})).render(
        format, "published"
    )
    for run in (
        record(top=energy | {"published": cell | {"caveat": "it looks ahead"}}),
        record(top=energy | {"published": cell}, data={"caveat": "it looks ahead"}),
    ):
        text = ntb.report(run).render(format, "published")
        assert "it looks ahead" in text
        assert "10.1" not in text
    assert "it looks ahead" in ntb.report(run).render(format, "scores")


def test_a_run_stores_why_its_published_value_is_not_comparable(tmp_path, monkeypatch):
    settings = {"epochs": 1, "hidden": [4], "batch_size": 20}
    settings |= {
        f"binary-adding.{key}": value for key, value in TINY.items() if key != "batch_size"
    }
    cell = ntb.Cell("IX", "binary-adding", "plif", False, settings, 50.0, caveat="it peeks")
    monkeypatch.setattr("ntb_plugins.paper.Paper.cells", lambda self: [cell])
    result = ntb.run("binary-adding", "plif", out=tmp_path, backend="torch", progress=False)
    assert "it peeks" in str(ntb.report(result))


def test_own_data_runs_are_grouped_by_dataset_name_not_by_path():
    runs = [
        record(task="own", options={"own": {"dataset": "ECG", "path": f"/p{seed}"}}, seed=seed)
        for seed in range(2)
    ]
    found = cells(*runs, record(), tasks="ECG")["lif"]
    assert found["ECG (T = 12) accuracy % ↑ recurrent seeds"] == "2"
    assert len(found) == 3


def test_kind_filter_keeps_the_defaults_and_the_runs_that_vary_that_kind():
    varied = record(top={"methods": RESULT["methods"] | {"surrogate": "sigmoid"}})
    assert list(cells(record("tclif"), varied, record(), kind="surrogate")) == [
        "lif",
        "lif + sigmoid",
    ]


def test_broken_folders_are_named_and_the_rest_is_reported(cli, tmp_path):
    runs = tmp_path / "runs"
    save(runs, "good", record(test=42))
    (save(runs, "unfinished", {}) / "result.json").unlink()
    (save(runs, "cut", {}) / "result.json").write_text('{"format": 1, "con')
    save(runs, "later", record() | {"format": 2})
    save(runs, "hollow", {"format": 1})
    save(runs, "diverged", record(test=float("nan"), seed=1))
    done = cli("report")
    assert (done.exit_code, done.stdout.count("42.00 (1)")) == (0, 1)
    named = re.findall(r"Left out: runs/(\w+)", done.stderr)
    assert sorted(named) == ["cut", "diverged", "hollow", "later", "unfinished"]
    assert len(ntb.load_results(runs)) == 2


def test_report_reads_json_lines_together_with_folders(cli, tmp_path):
    short = {"format": 1, "config": {"task": "t", "seed": 0}, "methods": {"neuron": "n"}}
    short |= {"metric": "f1", "valid": 1, "test": 2, "label": "ours"}
    (tmp_path / "a.jsonl").write_text(f"\ufeff{json.dumps(short)}\r\n\r\nprogress\r\n")
    done = cli("report a.jsonl --table scores --table energy --table parameters", str(STORED))
    assert re.search(r"n \[ours\] +– +2.00 \(1\)", done.stdout)
    assert re.search(r"tclif +10.00 \(1\)", done.stdout)
    assert "a.jsonl, line 3" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nowhere", "Cannot read nowhere"),
        ("empty", "no finished run in empty"),
        ("run/checkpoint.pt", "not UTF-8 text"),
        ("run -o a.md -o a.docx", "End it in"),
        ("run --task binary-ading", "Did you mean 'binary-adding'"),
        ("run --kind nueron", "Did you mean 'neuron'"),
        ("run --table score", "Did you mean 'scores'"),
        ("run --table published", "No run here has published settings"),
        ("run --plugin tclif", "takes a .py file"),
        ("run -o run/history.csv", "belongs to a run"),
        ("run -o a.csv --table scores --table energy", "holds one table"),
    ],
)
def test_bad_report_arguments_give_one_message_and_write_nothing(cli, tmp_path, line, message):
    shutil.copytree(STORED, tmp_path / "run")
    (tmp_path / "empty").mkdir()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    done = cli(f"report {line}")
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.fixture(scope="module")
def odd_report():
    runs = [record(name, task=ODD_NAMES[0]) for name in ODD_NAMES]
    return ntb.report(*runs, record("new\nline\x1b[2J", task=ODD_NAMES[0]))


def test_special_characters_are_escaped_in_the_terminal_and_markdown(odd_report):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
    rendered = Page(html(odd_report.render("markdown"))).texts
    for name in (*ODD_NAMES, "new\\nline\\x1b[2J"):
        assert name in str(odd_report)
        assert name in rendered


def test_formula_like_names_are_escaped_in_csv(odd_report):
    names = [row[0] for row in csv.reader(io.StringIO(odd_report.render("csv")))]
    assert set(ODD_NAMES) - set(names) == {"=1+1"}
    assert "'=1+1" in names


def test_special_characters_are_escaped_in_latex(odd_report):
    latex = odd_report.render("latex")
    assert latex.count(r"\textless{}b\textgreater{}\&\_=1+1") == 2
    assert r"\_x \$\textbackslash{}y\$ 5\% \#1 \{a\}\textasciitilde{}\textasciicircum{}" in latex
    assert "\n{[}a{]}(b) {*}c{*}" in latex


def test_special_characters_are_escaped_in_html_and_its_figures(odd_report):
    page = Page(odd_report.render("html"))
    energy = next(attributes["src"] for tag, attributes in page.tags if tag == "img")
    labels = set(ElementTree.fromstring(base64.b64decode(energy.partition(",")[2])).itertext())
    assert set(ODD_NAMES) <= set(page.texts) & labels
    assert "b" not in {tag for tag, _ in page.tags}


def test_a_wide_and_long_table_loses_no_cell():
    runs = [record(f"n{n}", 100 * n + t + 0.5, steps=t) for n in range(40) for t in range(1, 16)]
    report, scores = ntb.report(runs), sorted(f"{run['test']:,.2f}" for run in runs)
    for format in ("text", "latex"):
        assert sorted(re.findall(r"([\d,.]+) \(1\)", report.render(format))) == scores
    assert max(map(len, str(report).splitlines())) <= 200


def test_stored_run_gives_a_self_contained_page_and_figure_files(cli, tmp_path):
    done = cli("report -o page.html --figures figures", str(STORED))
    assert "Left out" not in done.stderr
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert all(link.startswith(("data:", "#")) for link in links)
    sections = [a["alt"].partition(":")[0] for tag, a in page.tags if tag == "img"]
    assert sections == [
        "Learning curves",
        "Score against energy",
        "Surrogate gradients",
        "Spike raster",
    ]
    starts = [path.read_bytes()[:4] for path in (tmp_path / "figures").iterdir()]
    assert sorted(starts) == [b"%PDF"] * 4 + [b"\x89PNG"] * 4


def test_figures_show_the_runs_numbers(tmp_path):
    from matplotlib.figure import Figure

    for number, (steps, test) in enumerate([(10, 90), (10, 70), (30, 40)]):
        run = record(test=test, steps=steps, seed=number, data={"hash": str(steps)})
        (save(tmp_path, str(number), run) / "history.csv").write_text(f"valid\n1\n{test}\n")
    (tmp_path / "2" / "history.csv").write_text("valid\nrubbish")
    drawn, problems = [], []
    for plot in result_plots(ntb.report(tmp_path).comparison, problems):
        plot.draw(figure := Figure())
        drawn.append([line.get_xydata().tolist() for line in figure.axes[0].lines])
    energy = pytest.approx(RESULT["energy"]["nj_per_step"])
    assert drawn == [
        [[[1, 1], [2, 80]]],
        [],
        [[[energy, 80]]],
        [[[energy, 40]]],
        [[[10, 80], [30, 40]]],
    ]
    assert problems == [f"{tmp_path}/2/history.csv is missing or damaged, so it gives no curve."]


def test_a_report_downloads_no_data(tmp_path):
    import torch

    folder = save(tmp_path, "run", record())
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    checkpoint["config"]["task"] = "ps-mnist"
    torch.save(checkpoint, folder / "checkpoint.pt")
    report = ntb.report(folder, data_dir=tmp_path / "no-data")
    assert "Test scores" in report.render("html")
    assert re.search("gives no spike raster.*Run `ntb data`", report.problems[0])


def test_an_edited_plugin_gets_a_row_of_its_own(tmp_path):
    file = tmp_path / "mine.py"
    for seed, (decay, backend) in enumerate([(0.5, "torch"), (0.5, "auto"), (0.6, "torch")]):
        file.write_text(
            "from ntb_plugins.neurons.lif import LIF\n"
            f"class Mine(LIF):\n    name = 'mine'\n    unused = {decay}\n"
        )
        settings = TINY | {"seed": seed, "backend": backend, "epochs": 1, "hidden": 4}
        ntb.run("binary-adding", file, out=tmp_path / "runs", progress=False, **settings)
    found = cells(tmp_path / "runs")
    assert all(name.startswith("mine (code=") for name in found)
    assert sorted(numbers(row, "seeds") for row in found.values()) == [[1], [2]]


def test_tables_need_neither_torch_nor_matplotlib():
    program = (
        f"import sys, neurobench_temporal as ntb; str(ntb.report({str(STORED)!r})); "
        "print({'torch', 'matplotlib', 'pandas'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_baselines_are_added_only_for_runs_on_the_same_data(cli):
    shipped = [json.loads(line) for line in Paper().baselines().read_text().splitlines()]
    lmh = next(r for r in shipped if r["methods"].get("neuron") == "lmh")
    mine = lmh | {"label": "", "methods": lmh["methods"] | {"neuron": "mine"}}
    rows = cells(mine, baselines=True, kind="neuron")
    assert {"mine", "lmh [baseline]"} <= {row.partition(" (")[0] for row in rows}

    other = ntb.report(record(), baselines=True)
    assert "[baseline]" not in str(other)
    assert other.problems == [
        "No baseline has the data of these runs: a task's options change its data."
    ]
    alone = cli("report --baselines")
    assert "lmh [baseline]" in alone.stdout
    assert not alone.stderr


def test_baselines_match_the_data_that_binary_adding_generates():
    shipped = [json.loads(line) for line in Paper().baselines().read_text().splitlines()]
    settings = expand(["binary-adding"], [], {}).cells[0]
    assert load_task(settings, None)[1].describe()["hash"] in {r["data"]["hash"] for r in shipped}


def test_shipped_folds_count_as_their_mean_or_beside_a_run_of_one_fold():
    shipped = [json.loads(line) for line in Paper().baselines().read_text().splitlines()]
    folds = [r for r in shipped if r["config"]["task"] == "mackey-glass"]
    folds = [r for r in folds if r["methods"]["architecture"] == "lstm"]
    first = next(r for r in folds if r["config"]["fold"] == 1)
    settings = expand(["mackey-glass"], [], {}).cells[0]
    assert load_task(settings, None)[1].describe()["hash"] == first["data"]["hash"]

    mine = [r | {"label": "", "test": 99.0} for r in folds]
    mean = sum(r["test"] for r in folds) / len(folds)
    assert f"{mean:.2f}" in str(ntb.report(mine, baselines=True))
    single = first | {
        "label": "",
        "test": 99.0,
        "config": first["config"] | {"folds": 1, "fold": 0},
    }
    assert f"{first['test']:.2f}" in str(ntb.report(single, baselines=True))
