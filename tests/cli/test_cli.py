import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from twins import TINY_FLAGS

from neurobench_temporal.cli import main

NEURON_FILE = """
import neurobench_temporal as ntb

class Mine(ntb.Neuron):
    name = "{name}"

    def initial_state(self, batch):
        return dict(v=0.0)

    def step(self, current, state):
        v = {decay} * state.v + current
        return self.spike(v - 0.5), ntb.State(v=v)

print("printed by the plugin")
"""


def test_help_does_not_import_torch():
    code = "import sys, neurobench_temporal.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(("line", "symbol"), [("list lif", "λ"), ("run --help", "→")])
def test_redirected_output_is_utf8_whatever_the_locale(line, symbol, monkeypatch):
    monkeypatch.setattr(main.commands["run"], "help", "inputs → spikes")
    result = CliRunner(charset="cp1252").invoke(main, line, catch_exceptions=False)
    assert symbol in result.stdout_bytes.decode("utf-8")


def test_a_run_that_keeps_its_last_epoch_says_so(cli):
    printed = cli(f"run {TINY_FLAGS} --epochs 2 --backend torch --set keep_epoch=last").stdout
    assert "at epoch 2, the last" in printed


def test_a_run_prints_its_score_and_energy(cli):
    result = cli(f"run --plugin tclif {TINY_FLAGS} --epochs 2")
    assert result.exit_code == 0
    for expected in (
        "test accuracy",
        "nJ per step",
        "nJ per sample",
        "ACs/step",
        "0.9 pJ",
        "numba",
    ):
        assert expected in result.stdout
    assert "epoch 2/2" in result.stderr
    assert "left" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--plugin tclf", "Did you mean 'tclif'?"),
        ("--plugin numba", "is of kind backend"),
        ("--plugin missing.py", "Cannot load missing.py"),
        ("--task binary-ading", "Did you mean 'binary-adding'?"),
        ("--set treshold=1", "Did you mean 'threshold'?"),
        ("--plugin tclif --set decay=0.5", "'decay'"),
        ("--set tclif.threshold=1", "'tclif.threshold'"),
        ("--set lr=fast", "lr = 'fast'"),
        ("--set lr=nan", "finite"),
        ("--set lr", "KEY=VALUE"),
        ("--set epochs=2 --epochs 3", "set twice"),
        ("--set lr=0.1,0.2", "repeat --set"),
        ("--set lr=0.1 --set lr=fast", "lr = 'fast'"),
        ("--set seed=1 --set seed=5 --seeds 2", "either a number of seeds"),
        ("--plugin all-neuron", "Did you mean 'all-neurons'?"),
        ("--jobs 1000", "expected 0 to 256"),
        ("--set hidden=8,0", "greater than 0"),
        ("--plugin lmh --set scale=1,1", "too few values"),
        ("--set steps=8", "greater than or equal to 9"),
        ("--epochs 0", "greater than 0"),
        ("--backend numbaa", "Did you mean 'numba'?"),
        ("--device gpu", "device 'gpu' cannot be used"),
        ("--recipe papers", "Did you mean 'paper'?"),
        ("--config missing.toml", "Cannot read missing.toml"),
        ("--seeds 10001", "10,001 cells"),
        ("--set steps=1000000000", "GB of memory"),
        ("--set hidden=1000000,1000000", "GB of memory"),
        ("--set hidden=1000000000000 --plugin alif", "GB of memory"),
        ("--set hidden=1000000 --set batch_size=50000 --backend torch", "GB of memory"),
    ],
)
def test_a_mistake_gives_one_message_and_no_folder(cli, arguments, message):
    result = cli(f"run --task binary-adding {arguments}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert result.stdout == ""
    assert not Path("runs").exists()


def test_a_dry_run_shows_where_values_come_from(cli):
    lines = cli("run --plugin tclif --task binary-adding --epochs 3 --dry-run").stdout.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines if line.strip()}
    assert rows["epochs"] == ["3", "argument"]
    assert rows["lr"][:3] == ["0.001", "recipe", "paper:"]
    assert not Path("runs").exists()


def test_kernels_can_be_shown(cli):
    assert "def backward(" in cli(f"run {TINY_FLAGS} --show-kernels").stdout


def test_an_edited_neuron_is_trained_again(cli):
    def run(decay):
        Path("mine.py").write_text(NEURON_FILE.format(name="../[red]<b>", decay=decay))
        return cli(f"run --plugin mine.py {TINY_FLAGS} --epochs 1")

    assert "../[red]<b>" in run(0.5).stdout
    assert "finished earlier" in run(0.5).stderr
    assert "finished earlier" not in run(0.6).stderr
    assert len(list(Path("runs").glob("*/result.json"))) == 2


def test_a_failed_cell_does_not_stop_the_grid(cli):
    Path("mine.py").write_text(NEURON_FILE.format(name="broken", decay="undefined"))
    result = cli(f"run --plugin mine.py --plugin lif {TINY_FLAGS} --epochs 1 --json --jobs 0")
    assert result.exit_code == 1
    assert "1 of 2 runs failed" in result.stderr
    assert [json.loads(line)["methods"]["neuron"] for line in result.stdout.splitlines()] == ["lif"]


def test_a_silent_layer_is_reported(cli):
    assert "layers.0 is silent" in cli(f"run {TINY_FLAGS} --epochs 1 --set threshold=99").stderr


def test_list_shows_components_options_and_keys(cli):
    assert "Two compartments" in cli("list").stdout
    assert "dendrite_reset" in cli("list tclif").stdout
    assert "batch_size" in cli("list keys").stdout
    backends = [json.loads(line) for line in cli("list backends --json").stdout.splitlines()]
    assert {"torch", "numba"} <= {entry["name"] for entry in backends if not entry["unavailable"]}
    assert "Did you mean 'tclif'?" in cli("list tclf").stderr


@pytest.mark.parametrize(("typed", "offered"), [("tcl", "plain,tclif"), ("./my", "file,./my")])
def test_the_shell_completes_names_or_else_files(typed, offered):
    words = {"COMP_WORDS": f"ntb run --plugin {typed}", "COMP_CWORD": "3"}
    environment = {"_NTB_COMPLETE": "bash_complete", **words}
    assert CliRunner().invoke(main, prog_name="ntb", env=environment).stdout.split() == [offered]


@pytest.mark.slow
def test_bench_times_each_backend_and_saves_nothing(cli, tmp_path):
    result = cli(f"bench {TINY_FLAGS} --backend numba --backend torch --seconds 0 --json")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row["backends"]["layers.0"] for row in rows] == ["numba", "torch"]
    assert all({"train_ms", "inference_ms", "peak_mb"} <= row.keys() for row in rows)
    assert not list(tmp_path.iterdir())


def test_printed_command_keeps_a_setting_whose_default_depends_on_the_data(cli, tmp_path):
    rows = [f"{'ab'[n % 2]},{n},{n % 3}" for n in range(30)]
    (tmp_path / "set.csv").write_text("\n".join(["label,t0,t1", *rows]))
    asked = "run --task set.csv --epochs 50"
    listed = shlex.split(cli(f"{asked} --commands").stdout)[1:]
    shown = cli(f"{asked} --dry-run --json"), cli("", *listed, "--dry-run", "--json")
    first, second = (json.loads(result.stdout)["config"] for result in shown)
    assert first == second
