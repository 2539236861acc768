"""The recipes of `chime`, on the three tasks that it was made for."""

from typing import Any

import neurobench_temporal as ntb

_COMMON = {"optimizer": "adamw", "schedule": "cosine", "grad_clip": 1.0}
_RECIPES: dict[str, dict[str, Any]] = {
    "ecg": {
        "hidden": (64, 64, 48),
        "epochs": 200,
        "batch_size": 16,
        "lr": 0.03,
        "weight_decay": 0.1,
        "input_noise": 0.12,
        "channel_dropout": 0.07,
        "readout_decay": 0.8,
        "keep_epoch": "last",
        "mlp.step_dropout": 0.03,
        "arctan.surrogate_slope": 4.0,
        "ecg.steps": 1301,  # The data of the best published score.
        "ecg.valid_size": 31,
    },
    "ps-mnist": {
        "hidden": (144, 192),
        "epochs": 16,
        "batch_size": 64,
        "lr": 0.008,
        "weight_decay": 0.03,
        "input_noise": 0.25,
        "readout_skip": 700,
        "chime.period": 784,
        "chime.longest_horizon": 30.0,
        "chime.resonance": 1.0,
        "chime.fatigue": 4.0,
    },
    "binary-adding": {
        "hidden": (384,),
        "epochs": 4,
        "batch_size": 16,
        "lr": 0.015,
        "chime.gate_limit": 0.02,
        "chime.longest_horizon": 1e6,
        "chime.resonance": 0.01,
        "chime.weight_gain": 12.0,
        "chime.fatigue": 0.0,
        "arctan.surrogate_slope": 4.0,
    },
}


class Records(ntb.Study):
    """The recipes of this project's neuron `chime`, chosen on validation."""

    name = "records"
    citation = "This project"

    def cells(self) -> list[ntb.Cell]:
        return [
            ntb.Cell("records", task, "chime", False, _COMMON | settings)
            for task, settings in _RECIPES.items()
        ]

    def default_cells(self) -> list[ntb.Cell]:
        return self.cells()


@ntb.hookimpl
def register_studies(register: ntb.Register) -> None:
    register(Records)
