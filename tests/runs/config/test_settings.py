import pytest
from strangers import Quadratic

import neurobench_temporal as ntb
from neurobench_temporal.runs.config.grid import expand


def settings(*plugins, config=None, **values):
    (cell,) = expand(["binary-adding"], plugins, values, config).cells
    return cell


def test_tclif_on_binary_adding_gets_the_papers_settings():
    cell = settings("tclif")
    flat = cell.flat()
    assert (flat["lr"], flat["epochs"], flat["batch_size"]) == (0.001, 50, 250)
    assert flat["tclif.coupling_logit_init"] == (-2, -2)
    assert flat["rectangle.surrogate_width"] == 0.4
    assert cell.published.value == 19.10


def test_each_method_keeps_its_options_and_the_first_gives_the_training_keys():
    assert settings("sigmoid", recurrent=True).keys.lr == 3e-4
    cell = settings("sigmoid", "alif", recurrent=True)
    assert (cell.keys.lr, cell.flat()["alif.threshold"]) == (1e-3, 0.4)
    assert cell.published is None


def test_the_common_recipe_gives_the_tasks_training_keys():
    cell = settings("alif", recipe="common")
    assert (cell.keys.lr, cell.flat()["alif.threshold"]) == (5e-4, 0.3)


def test_a_method_without_a_recipe_keeps_its_defaults():
    cell = settings(Quadratic)
    assert (cell.keys.lr, cell.flat()["quadratic.rest"]) == (5e-4, -0.25)


def test_only_the_published_settings_are_compared_with_the_published_value():
    assert settings("tclif", seed=7, backend="torch", epochs=50).published
    assert not settings("tclif", epochs=1).published
    assert not settings("tclif", steps=200).published


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_flags_beat_the_config_file_which_beats_the_recipe(tmp_path, start):
    config = tmp_path / "run.toml"
    config.write_text(
        f'{start}plugins = ["lmh"]\r\nlr = 0.1\r\nepochs = 3\r\nlmh.threshold = 2', "utf-8"
    )
    cell = settings(config=config, epochs="4", hidden="32, 16")
    assert (cell.keys.lr, cell.keys.epochs, cell.keys.hidden) == (0.1, 4, (32, 16))
    assert cell.flat()["lmh.threshold"] == 2
    assert (cell.origins["lr"], cell.origins["epochs"]) == (str(config), "argument")


def test_a_config_file_loads_no_code(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text('plugins = ["neuron.py"]')
    with pytest.raises(ntb.UserError, match="cannot load"):
        settings(config=config)


def test_plugins_of_one_kind_cross_and_an_option_applies_to_its_owner():
    grid = expand(
        ["binary-adding"], ["lif", "tclif", "sigmoid"], {"decay": 0.1, "seed": 5}, seeds=2
    )
    assert [(c.methods["neuron"].component.name, c.keys.seed) for c in grid.cells] == [
        ("lif", 5),
        ("lif", 6),
        ("tclif", 5),
        ("tclif", 6),
    ]
    assert grid.cells[0].flat()["lif.decay"] == 0.1


def test_an_ambiguous_option_is_refused():
    class Wide(Quadratic):
        name = "wide"
        surrogate_width: float = ntb.option(1.0, "The same name as the surrogate's")

    with pytest.raises(ntb.UserError, match=r"wide\.surrogate_width or rectangle\.surrogate_width"):
        settings(Wide, surrogate_width=2)


def test_a_path_on_the_command_line_replaces_the_config_files_data_and_their_name(tmp_path):
    for name in "ab":
        rows = (f"{'xy'[n % 2]},{n * 7 % 10}.5,{n * 3 % 10}.5" for n in range(10))
        (tmp_path / f"{name}.csv").write_text("\n".join(rows))
    config = tmp_path / "run.toml"
    config.write_text(
        f"task = 'own-data'\n[options.own-data]\npath = '{tmp_path / 'a.csv'}'\ndataset = 'Mine'"
    )
    same, other = expand([tmp_path / "a.csv", tmp_path / "b.csv"], [], {}, config).cells
    assert (same.task_name, other.task_name) == ("Mine", f"{tmp_path.name}/b.csv")
    assert other.config()["options"]["own-data"]["path"] == str(tmp_path / "b.csv")
