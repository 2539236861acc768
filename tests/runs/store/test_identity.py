"""What makes two runs the same run, and continuing a run under other code."""

import importlib
import json
import os
import py_compile
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from commands import SMALL, SMALL_FLAGS, checkpoint, history, one_thread
from places import TESTS

import neurobench_temporal as ntb
from neurobench_temporal.base import sources
from neurobench_temporal.plugin.component import code_digest
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.store.identity import folder_name
from neurobench_temporal.runs.train.runner import resume

RULE = """
import os
import neurobench_temporal as ntb
{imports}

class Scaled(ntb.LearningRule):
    name = {name!r}

    @staticmethod
    def gain():
        {gain}

    def start_epoch(self, epoch, epochs):
        if epoch == 2 and os.path.exists("stop"):
            raise KeyboardInterrupt

    def train_step(self, network, batch, state, update):
        batch = batch._replace(inputs=batch.inputs * self.gain())
        return super().train_step(network, batch, state, update)
"""
AT_THE_TOP = {"imports": "from constants import GAIN", "gain": "return GAIN"}
IN_A_FUNCTION = {"imports": "", "gain": "import constants; return constants.GAIN"}
RUN = f"run {SMALL_FLAGS} --plugin rule.py --epochs 4 --json"


@pytest.fixture(autouse=True)
def forget_local_modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "_pinned", {})
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("constants", "middle", "kit", "rule"):
            del sys.modules[name]


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


def write_plugin(gain, folder=".", name="scaled", form=AT_THE_TOP):
    write(f"{folder}/constants.py", f"GAIN = {gain}")
    write(f"{folder}/rule.py", RULE.format(name=name, **form))
    return f"{folder}/rule.py"


def load(file="rule.py"):
    (rule,) = installed().resolve(file, "rule")
    return rule


def interrupted_run(cli, line=RUN):
    """The folder of a run that was stopped after its second epoch."""
    Path("stop").touch()
    assert cli(line).exit_code == 130
    Path("stop").unlink()
    (folder,) = Path("runs").iterdir()
    return folder


@pytest.mark.parametrize(
    ("imports", "gain", "edited"),
    [
        (*AT_THE_TOP.values(), "constants.py"),
        (*IN_A_FUNCTION.values(), "constants.py"),
        ("import middle", "return middle.GAIN", "constants.py"),
        ("import kit", "return kit.GAIN", "kit/inner.py"),
        ("from kit import inner", "return inner.GAIN", "kit/inner.py"),
        ("import middle", "import kit.lazy; return kit.lazy.GAIN", "constants.py"),
        ("import importlib", "return importlib.import_module('constants').GAIN", "constants.py"),
    ],
)
def test_editing_an_imported_module_changes_the_code_and_its_digest(imports, gain, edited):
    write_plugin(1, form={"imports": imports, "gain": gain})
    write("middle.py", "from constants import GAIN")
    write("kit/__init__.py", "from .inner import GAIN")
    write("kit/inner.py", "GAIN = 1")
    write("kit/lazy.py", "from middle import GAIN")
    before = code_digest(first := load())
    assert first.gain() == 1
    write("unused.py", "GAIN = 3")
    assert code_digest(load()) == before

    # Python would take this bytecode for that of the edited file.
    py_compile.compile(edited, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    write(edited, "GAIN = 2")
    assert code_digest(first) == before
    assert (second := load()).gain() == 2
    assert code_digest(second) != before


def test_a_folder_without_an_init_file_can_be_imported():
    write_plugin(1, form={"imports": "from kit.deep import inner", "gain": "return inner.GAIN"})
    Path("kit").mkdir()
    for gain in (5, 6):
        write("kit/deep/inner.py", f"GAIN = {gain}")
        assert load().gain() == gain


def test_an_import_inside_a_function_runs_the_module_as_it_was_loaded():
    rule = load(write_plugin(1, form=IN_A_FUNCTION))
    write("constants.py", "GAIN = 2")
    assert rule.gain() == 1


def test_a_plugin_that_is_moved_keeps_its_digest():
    assert code_digest(load(write_plugin(1, "a"))) == code_digest(load(write_plugin(1, "b")))


def test_a_file_named_after_a_library_does_not_import_itself():
    write("tomli_w.py", RULE.format(name="a", imports="from tomli_w import dumps", gain="pass"))
    assert not load("tomli_w.py").imported_sources


def test_a_class_that_python_imported_is_hashed_as_it_runs(monkeypatch, tmp_path):
    write_plugin(1, form={"imports": "import constants", "gain": "return constants.GAIN"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    rule = importlib.import_module("rule").Scaled
    before = code_digest(rule)
    write("constants.py", "GAIN = 22")
    assert (rule.gain(), code_digest(rule)) == (1, before)
    importlib.reload(sys.modules["constants"])
    assert rule.gain() == 22
    assert code_digest(rule) != before


def test_a_class_in_a_script_is_hashed_with_the_script_and_its_imports(monkeypatch, tmp_path):
    write("__main__.py", "")  # Not the script, whatever its name suggests.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = set()
    for gain, name in ((1, "a"), (1, "b"), (22, "b"), (22, "b")):
        sys.modules.pop("constants", None)
        script = runpy.run_path(write_plugin(gain, name=name), run_name="__main__")
        digests.add(code_digest(script["Scaled"]))
    assert len(digests) == 3


def test_a_module_edited_after_its_import_is_not_hashed_as_the_new_text(monkeypatch, tmp_path):
    write_plugin(1)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    os.utime(importlib.import_module("constants").__spec__.cached, (0, 0))
    write("constants.py", "GAIN = 22")
    outdated = importlib.import_module("rule").Scaled
    digest = code_digest(outdated)
    assert (outdated.gain(), load().gain()) == (1, 22)
    assert code_digest(load()) != digest


def test_each_cell_of_a_grid_imports_the_modules_beside_its_own_plugin(tmp_path):
    def trained(plugins, out, jobs):
        keys = SMALL | {"epochs": 1, "progress": False}
        results = ntb.run_grid("binary-adding", plugins, out=out, jobs=jobs, **keys)
        return [(result.folder.name, history(result.folder)) for result in results]

    files = [write_plugin(gain, name, name, IN_A_FUNCTION) for gain, name in ((1, "a"), (9, "b"))]
    with one_thread():
        alone = [trained(file, "alone", 0)[0] for file in files]
        assert alone[0][1] != alone[1][1]
        assert trained(files, "here", 0) == alone
        classes = [load(file) for file in files]
        write("a/constants.py", "GAIN = 5")  # Too late for these classes, in a worker too.
        assert trained(classes, "in a worker", 1) == alone


def test_one_run_cannot_import_two_modules_of_one_name():
    write("b/constants.py", "GAIN = 2")
    write(
        "b/neuron.py",
        "import constants\nfrom ntb_plugins.neurons.lif import LIF\nclass N(LIF): name = 'n'",
    )
    with pytest.raises(ntb.UserError, match="two different modules named constants"):
        expand(["binary-adding"], [write_plugin(1, "a"), "b/neuron.py"], {})


def test_a_built_in_depends_on_its_imports_and_on_no_other_plugin():
    imported = installed().components["lif"].imported_sources
    assert "ntb_plugins.neurons.nir_forms" in imported
    assert "ntb_plugins.neurons.alif" not in imported
    assert {name.partition(".")[0] for name in imported} == {"ntb_plugins"}


def test_only_core_code_that_decides_numbers_is_hashed(tmp_path):
    root = shutil.copytree(Path(ntb.__file__).parent, tmp_path / "core")
    for folder in ("cli", "reports", "probing", "checking", "scaffold", "runs/workers"):
        (root / folder / "__init__.py").write_text("# Edited.")
    before = sources._core_digest(root)
    assert before == sources.CORE_DIGEST
    for file in ("layers/layer.py", "runs/train/training.py", "runs/config/assembly.py"):
        (root / file).write_text("# Edited.")
        assert before != (before := sources._core_digest(root))


def test_scaled_values_and_renamed_classes_are_other_runs_with_the_same_data_hash():
    x = np.random.default_rng(0).integers(-9, 9, (40, 6)).astype(float)
    names, hashes = set(), set()
    for values, classes in ((x, "ab"), (2 * x, "ab"), (x + 64, "ab"), (x, "cd"), (x, "ab")):
        np.savez("data.npz", x=values, y=list(classes) * 20)
        (settings,) = expand(["data.npz"], [], {}).cells
        data = settings.task.create().load(Path()).describe()
        names.add(folder_name(settings, data))
        hashes.add(data["hash"])
    assert (len(names), len(hashes)) == (4, 1)


def test_a_run_names_the_folder_that_differs_only_in_code(cli):
    write_plugin(1)
    unfinished = interrupted_run(cli)
    write_plugin(2)
    assert "other code" not in cli(f"{RUN} --set lr=0.1 --out runs").stderr
    (note,) = [line for line in cli(RUN).stderr.splitlines() if "other code" in line]
    assert note.endswith(f"ntb resume {unfinished}")
    write_plugin(3)
    (note,) = [line for line in cli(RUN).stderr.splitlines() if "other code" in line]
    assert str(unfinished) not in note
    assert "ntb resume" not in note


def test_resume_under_the_same_code_ends_as_an_unbroken_run(cli):
    write_plugin(1)
    folder = interrupted_run(cli).rename("renamed")
    assert "--plugin FILE.py" in cli("resume renamed").stderr
    resumed = json.loads(cli("resume renamed --plugin rule.py --json").stdout)
    unbroken = json.loads(cli(RUN).stdout)
    assert history(folder) == history(next(Path("runs").iterdir()))
    for key in ("config", "data", "source", "sources", "warnings"):
        assert resumed[key] == unbroken[key]


def test_resume_records_which_code_trained_which_epochs(cli):
    write_plugin(1)
    folder = interrupted_run(cli)
    (old,) = checkpoint(folder)["sources"]
    write_plugin(2)
    with filelock.FileLock(folder / ".lock"):
        assert "Another process" in cli(f"resume {folder} --plugin rule.py").stderr
    resumed = cli(f"resume {folder} --plugin rule.py --json")
    result = json.loads(resumed.stdout)
    assert list(Path("runs").iterdir()) == [folder]
    assert "The code changed after epoch 2" in resumed.stderr

    new = json.loads(cli(RUN).stdout)["source"]
    ranges = [(s["source"], s["first_epoch"], s["last_epoch"]) for s in result["sources"]]
    assert ranges == [(old["source"], 1, 2), (new, 3, 4)]
    assert len({result["source"], old["source"], new}) == 3
    assert json.loads(cli(f"resume {folder} --json").stdout) == result
    assert f"Saved in {folder}" in cli(f"resume {folder}").stdout


@pytest.mark.parametrize(
    ("factor", "classes", "entry"), [(2, "ab", "scaling"), (1, "cd", "class_")]
)
def test_resume_refuses_changed_data(cli, factor, classes, entry):
    x = np.random.default_rng(0).normal(size=(40, 6))
    np.savez("data.npz", x=x, y=list("ab") * 20)
    write_plugin(1)
    line = "run --task data.npz --plugin rule.py --epochs 3 --backend torch --set hidden=4"
    folder = interrupted_run(cli, line)
    stored = {path: path.read_bytes() for path in folder.iterdir()}
    np.savez("data.npz", x=factor * x, y=list(classes) * 20)
    refused = cli(f"resume {folder} --plugin rule.py")
    assert (refused.exit_code, entry in refused.stderr) == (2, True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == stored
    assert "other code" not in cli(line).stderr


def test_an_unfinished_run_of_the_first_release_is_named_and_resumed(cli):
    folder = Path("runs/binary-adding-tclif-recurrent-seed-0-0123456789ab")
    shutil.copytree(TESTS / "stored_runs/format-1", folder)
    (folder / "result.json").unlink()
    stored = checkpoint(folder)
    stored["history"].pop()
    torch.save(stored, folder / "checkpoint.pt")
    assert f"ntb resume {folder}" in cli(f"run --config {folder}/config.toml").stderr
    result = resume(folder, [], None)
    assert [(s["source"] is None, s["last_epoch"]) for s in result.sources] == [
        (True, 1),
        (False, 2),
    ]
    assert tomllib.loads((folder / "config.toml").read_text()) == result.config
