import json
import statistics

import matplotlib.image
import pytest
import torch
from objectives import Sums
from strangers import Quadratic

import neurobench_temporal as ntb
from neurobench_temporal.probing import figures
from neurobench_temporal.probing.frames import SAME, examples, predict_with_peak_step
from neurobench_temporal.probing.plan import plan
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.runner import prepare

STEPS, SIDE = 14, 4
TINY = (
    "--task binary-adding --jobs 0 --backend torch --epochs 1 --set hidden=8 --set steps=9 "
    + " ".join(f"--set {part}_size=20" for part in ("train", "valid", "test"))
)


class Flash(ntb.Task):
    """One frame of each recording has a bar, whose row is the class. The others are dark."""

    name = "flash"
    training = {  # noqa: RUF012
        "epochs": 6,
        "batch_size": 20,
        "lr": 0.05,
        "hidden": (16,),
        "readout": "sum",
    }

    def load(self, data_dir):
        def split(count):
            targets, inputs = torch.arange(count) % 2, torch.zeros(count, STEPS, 2, SIDE, SIDE)
            inputs[range(count), torch.randint(STEPS, (count,)), targets, 2 * targets] = 1
            return ntb.TensorSplit(inputs.flatten(2), targets)

        return ntb.Data(
            *map(split, (60, 20, 20)),
            features=2 * SIDE**2,
            classes=2,
            steps=STEPS,
            frame=(2, SIDE, SIDE),
            class_names=("<b>&_=1+1", r"$\frac{$"),
        )


class FlashErrors(Flash):
    name = "flash-errors"
    metric = "errors"
    higher_is_better = False

    def load(self, data_dir):
        data = super().load(data_dir)
        return ntb.Data(data.train, data.valid, data.test, data.features, 2, STEPS)

    def metric_from(self, mean_score):
        return 1 - mean_score


def probe(out, task, *plugins, **keys):
    keys = {"seeds": 2, "jobs": 0, "backend": "torch", "progress": False, "reference": False} | keys
    return ntb.probe(task, plugins, out=out, **keys)


def differences(first, second):
    return {key for key, value in first.flat().items() if second.flat()[key] != value}


def test_the_rules_share_one_recipe():
    cells = plan(["binary-adding"], ["alif"], {})
    rules = [cell.methods["rule"].component.name for cell in cells]
    assert rules == ["stbp", "sdbp", "notd"] * 3
    assert cells[0].config() == expand(["binary-adding"], ["alif"], {}).cells[0].config()
    assert [differences(cells[0], cell) for cell in cells] == [set()] * 3 + [{"seed"}] * 6


def test_notd_drops_the_recurrence_and_keeps_the_recurrent_recipe():
    full, forward_only, timeless = plan(["binary-adding"], [], {"recurrent": True}, seeds=1)
    assert differences(full, forward_only) == set()
    assert differences(full, timeless) == {"recurrent"}
    assert timeless.flat()["lif.decay"] == 0.5


def test_a_task_that_one_frame_solves_is_not_temporal(tmp_path):
    report = probe(tmp_path, Flash)
    assert (report.verdict, report.criteria, report.chance) == ("not temporal", [1, 2], 50)
    assert json.loads((report.folder / "probe.json").read_text())["scores"] == report.scores
    assert report.figures == ["scores.png", "frames.png"]
    assert all(matplotlib.image.imread(report.folder / name).std() > 0 for name in report.figures)
    assert len(ntb.load_results(tmp_path)) == 6

    # Under notd the dark frames all look alike, so the bar's frame is the one that stands out.
    trainer = prepare(plan([Flash], [], {"backend": "torch"})[2], None)
    checkpoint = torch.load(tmp_path / report.runs["notd"][0] / "checkpoint.pt")
    trainer.network.load_state_dict(checkpoint["model"])
    groups = examples(dict.fromkeys(report.scores, trainer.network), trainer.data.test, 8)
    assert [(group, len(samples)) for group, samples in groups.items()] == [(SAME, 3)]
    for sample in groups[SAME]:
        assert sample.confident_steps["notd"] == sample.frames.sum(1).argmax()


def test_probe_takes_a_third_party_neuron_and_a_lower_is_better_metric(tmp_path):
    report = probe(tmp_path, FlashErrors, Quadratic, margin=0.1)
    assert (report.chance, report.higher_is_better, report.margin) == (0.5, False, 0.1)
    assert report.verdict == "not temporal"
    assert report.figures == ["scores.png"]


def test_a_silent_layer_gives_the_verdict_silent(tmp_path):
    assert probe(tmp_path, FlashErrors, threshold=1000, epochs=1).verdict == "silent"


def test_padding_is_never_the_confident_frame():
    network = prepare(plan([Flash], [], {"backend": "torch"})[0], None).network
    lengths = torch.arange(1, STEPS + 1)
    batch = ntb.Batch(torch.randn(STEPS, STEPS, 2 * SIDE**2), lengths % 2, lengths)
    assert (predict_with_peak_step(network, batch._replace(lengths=None))[1] >= lengths).any()
    assert (predict_with_peak_step(network, batch)[1] < lengths).all()


@pytest.mark.parametrize("steps", [1, 4, 10, 11, 300])
def test_shown_steps_include_the_most_confident_frames(steps):
    chosen = {0, steps // 7, steps // 7 + (steps > 1)}
    shown = figures.shown_steps(steps, chosen, 10)
    assert chosen <= set(shown)
    assert len(shown) == min(steps, 10)


def test_probe_judges_real_values_by_the_chosen_metric(tmp_path):
    report = probe(tmp_path, Sums, objective="regress", select_by="mae", epochs=1, threshold=0.2)
    runs = ntb.load_results(tmp_path)
    assert (report.metric, report.higher_is_better) == ("mae", False)
    assert set(runs["chance"]) == set(runs["chance_metrics.mae"]) == {report.chance}
    assert report.margin == pytest.approx(0.02 * report.chance)
    gain = statistics.fmean(report.scores["sdbp"]) - statistics.fmean(report.scores["stbp"])
    assert report.comparisons[0]["gain"] == pytest.approx(gain)


def test_the_command_prints_tables_or_one_line_of_json(cli):
    shown = cli(f"probe {TINY} --seeds 2 --margin 30")
    (line,) = cli(f"probe {TINY} --seeds 2 --margin 30 --json").stdout.splitlines()
    report = json.loads(line)
    assert report["verdict"] == "nothing learned"
    rows = [row.split() for row in shown.stdout.splitlines()]
    assert list(report["reference"]["scores"]) == ["in order", "shuffled", "without state"]
    for rule, scores in (report["scores"] | report["reference"]["scores"]).items():
        words = [*rule.split(), *(f"{score:.2f}" for score in scores)]
        assert words in [row[: len(words)] for row in rows]
    assert "Verdict: nothing learned, for this network" in shown.stdout
    assert (report["needs_memory"], report["needs_order"]) == (None, None)
    assert "Needs order: undecided. The reference network did not beat chance" in shown.stdout


def test_an_older_probe_folder_stays_as_it_is_and_troubles_no_report(tmp_path):
    report = probe(tmp_path, FlashErrors, epochs=1, seeds=1)
    assert (report.needs_memory, report.reference) == (None, None)
    older = {key: report[key] for key in ("format", "scores", "comparisons", "verdict", "runs")}
    (report.folder / "probe.json").write_text(json.dumps(older))
    assert probe(tmp_path, FlashErrors, epochs=1, seeds=1, reference=True).folder != report.folder
    assert json.loads((report.folder / "probe.json").read_text()) == older
    compared = ntb.report(tmp_path)
    assert not compared.problems
    assert "shuffle_steps=true" in str(compared)


def test_a_failure_of_the_reference_leaves_the_verdict(tmp_path, monkeypatch):
    def refuse(self):
        raise ntb.UserError("It does not fit.")

    monkeypatch.setattr("ntb_plugins.neurons.chrono.Chrono.build", refuse)
    report = probe(tmp_path, FlashErrors, epochs=1, seeds=1, reference=True)
    assert (report.needs_order, list(report.scores)) == (None, ["stbp", "sdbp", "notd"])
    assert "It does not fit." in report.order_reason


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--plugin sdbp", "no learning rule"),
        ("--plugin lif --plugin alif", "one plugin of each kind"),
        ("--set lr=0.1 --set lr=0.2", "one value of each key"),
        ("--plugin spsn", "parallel over time"),
        ("--margin nan", "margin"),
    ],
)
def test_bad_probe_arguments_give_a_message_and_train_nothing(cli, tmp_path, flags, message):
    result = cli(f"probe {TINY} {flags}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())
