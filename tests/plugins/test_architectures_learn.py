"""The short runs of docs/models.md."""

import pytest

import neurobench_temporal as ntb

SHORT = {"steps": 100, "epochs": 4, "train_size": 4000, "batch_size": 32, "lr": 3e-3}
CHANGES = {
    "dcls-delays": {
        **{"epochs": 8, "train_size": 8000, "batch_size": 50, "lr": 0.01, "hidden": (32, 32)},
        **{"max_delay": 101, "output_decay": 0.9, "anneal_widths": True, "position_lr": 0.3},
    },
    "tcn": {},
    "spiking-tcn": {},
    "lstm": {"train_size": 25_000, "batch_size": 100, "lr": 0.01},
    "gsn": {"epochs": 5, "train_size": 50_000, "batch_size": 100},
    "transformer": {},
    "spike-driven-transformer": {"epochs": 3},
    "ssm": {"epochs": 2},
}
CHANCE = 10


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_an_architecture_learns_binary_adding(name, tmp_path):
    settings = SHORT | CHANGES[name]
    result = ntb.run("binary-adding", name, out=tmp_path, valid_size=200, test_size=500, **settings)
    assert result.test > 2 * CHANCE
