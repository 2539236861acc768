"""New packages and the examples, installed with pip and used from another process."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from places import ROOT

import neurobench_temporal as ntb
from neurobench_temporal.plugin.hookspecs import HOOK_OF_KIND

EXAMPLES = sorted((ROOT / "examples").glob("ntb-*"))


def install(packages, site):
    """Returns a function that runs a module where these packages are installed."""
    flags = ["--quiet", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, *packages], check=True)

    def run(*words):
        command = [sys.executable, "-m", *map(str, words)]
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    "kinds",
    [
        ["task"],
        pytest.param(sorted(HOOK_OF_KIND.keys() - {"task"}), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_a_new_package_installs_is_listed_and_passes_its_tests(kinds, cli, tmp_path):
    for kind in kinds:
        assert cli(f"new-plugin ntb-my-{kind} --kind {kind}").exit_code == 0
    packages = [tmp_path / f"ntb-my-{kind}" for kind in kinds]
    run = install(packages, tmp_path / "site")
    assert " passed" in run("pytest", "-q", *packages)
    listing = run("neurobench_temporal", "list", "task")
    assert ("my-task" in listing and "ntb-my-task" in listing) == ("task" in kinds)


@pytest.mark.parametrize(
    "kind",
    [
        *("neuron", "architecture", "study"),
        *(pytest.param(k, marks=pytest.mark.slow) for k in ("surrogate", "rule", "normalization")),
        pytest.param("synapses", marks=pytest.mark.slow),
    ],
)
def test_a_template_passes_its_checks(kind, cli):
    cli(f"new-plugin ntb-mine --kind {kind}")
    assert all(check.outcome()[0] for check in ntb.checks("ntb-mine/ntb_mine.py"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ntb-lif", "is taken by"),
        ("ntb-9", "cannot name"),
        ('a"b', "cannot name"),
        ("old", "exists"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_overwritten(name, message, cli, tmp_path):
    (tmp_path / "old").mkdir()
    result = cli("new-plugin", name)
    assert result.exit_code == 2
    assert message in result.stderr
    assert list(tmp_path.rglob("*")) == [tmp_path / "old"]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("local-loss", 8),
        ("delayed-recall", 4),
        pytest.param("resonator", 8, marks=pytest.mark.slow),
    ],
)
def test_an_example_passes_its_checks(name, count):
    (file,) = (file for e in EXAMPLES if name in e.name for file in e.glob("ntb_*.py"))
    assert sum(check.outcome()[0] for check in ntb.checks(str(file))) == count


@pytest.mark.slow
def test_the_examples_install_and_learn_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = install([shutil.copytree(e, tmp_path / e.name) for e in EXAMPLES], tmp_path / "site")
    line = "run --plugin resonator --plugin local-loss --task delayed-recall --epochs 3 --json"
    result = json.loads(run("neurobench_temporal", *line.split(), "--set", "hidden=32,32"))
    assert result["test"] > 50
    assert set(result["backends"].values()) == {"numba"}
    assert result["versions"]["ntb-resonator"] == "0.1.0"
