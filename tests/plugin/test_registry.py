import importlib.metadata
import textwrap

import pytest

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import DISTRIBUTION, Registry, installed
from ntb_plugins.neurons.lif import LIF
from ntb_tasks import own_data

NEURON = """
    import neurobench_temporal as ntb
    from ntb_plugins.neurons.lif import LIF

    class Mine(LIF):
        name = "{name}"

    @ntb.hookimpl
    def {hook}(register):
        register(Mine)
"""


def test_a_broken_plugin_package_is_reported_and_others_still_load(tmp_path, monkeypatch):
    packages = {
        "a_crashes": "import no_such_module",
        "b_misspells": NEURON.format(name="b", hook="register_neuron"),
        "c_takes_a_name": NEURON.format(name="lif", hook="register_neurons"),
        "d_wrong_kind": NEURON.format(name="d", hook="register_tasks"),
        "e_is_empty": "",
        "f_works": NEURON.format(name="mine", hook="register_neurons"),
    }
    for package, source in packages.items():
        (tmp_path / f"{package}.py").write_text(textwrap.dedent(source))
        metadata = tmp_path / f"{package}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[neurobench_temporal]\nmain = {package}\n")
    monkeypatch.syspath_prepend(tmp_path)

    registry = Registry()
    registry.add_entry_points(importlib.metadata.entry_points(group="neurobench_temporal"))

    assert registry.packages["mine"] == "f_works"
    assert registry.components["lif"] is LIF
    causes = ["no_such_module", "register_neuron", "taken by", "expected task", "nothing"]
    for problem, package, cause in zip(registry.problems, list(packages)[:-1], causes, strict=True):
        assert package in problem
        assert cause in problem


def test_a_subclass_gives_an_option_a_new_default_and_keeps_its_limits():
    class Slow(LIF):
        name = "slow"
        decay = 0.9

    assert ntb.spiking_layer(Slow, 2).neuron.decay == 0.9
    assert ntb.spiking_layer("lif", 2).neuron.decay == 0.5
    with pytest.raises(ntb.UserError, match="less than or equal to 1"):
        ntb.spiking_layer(Slow, 2, decay=2)


def test_an_incomplete_class_is_refused():
    class Half(ntb.Neuron):
        name = "half"

    with pytest.raises(ntb.UserError, match="does not define initial_state, step"):
        ntb.spiking_layer(Half, 2)


def test_a_package_claims_a_path_before_the_built_in_task(tmp_path):
    def package(name):
        class Reader(ntb.PathTask):
            @classmethod
            def claims(cls, path):
                return path.name.endswith(".edf.csv")

            def load(self, data_dir):
                raise NotImplementedError

        class Plugin:
            @ntb.hookimpl
            def register_tasks(self, register):
                register(type(name, (Reader,), {"name": name}))

        return Plugin()

    registry = Registry()
    registry.add_plugin(own_data, DISTRIBUTION)
    registry.add_plugin(package("eeg"), "stranger")
    for name, task in (("a.csv", "own-data"), ("a.edf.csv", "eeg")):
        (tmp_path / name).touch()
        assert registry.find(str(tmp_path / name), "task").name == task
    registry.add_plugin(package("ecg"), "rival")
    with pytest.raises(ntb.UserError, match="eeg and ecg can each read"):
        registry.resolve(tmp_path / "a.edf.csv", "task")


def test_task_name_takes_precedence_over_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ptb", "lif"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.csv").touch()
    found = [installed().find(name, "task").name for name in ("ptb", "./ptb", "lif")]
    assert found == ["ptb", "own-data", "own-data"]
