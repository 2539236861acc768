"""The reference network, which has a long memory, and the three forms in which it is trained."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..base.errors import Incompatible
from ..base.files import PathLike
from ..layers.backend_choice import AUTO, plain_loop
from ..runs.config.assembly import load_task
from ..runs.config.config_file import Several
from ..runs.config.folds import runs_of
from ..runs.config.grid import expand
from ..runs.config.keys import COMMON_RECIPE, NO_ENCODER, TrainingKeys
from ..runs.config.settings import Settings
from .needs import ORDERED, SHUFFLED, STATELESS
from .verdict import FULL, TIMELESS

_PLUGINS = ("mlp", "chrono")
_RECIPE = {"weight_gain": 1.0, "lr": 0.02, "schedule": "cosine", "grad_clip": 1.0}
_NARROWEST, _WIDEST = 32, 128
_INPUT_NOISE = 0.3
"""Keeps the network from learning a small file by heart. It would bias real-valued predictions."""
_UPDATES, _FEWEST_EPOCHS, _MOST_EPOCHS = 600, 10, 200
_BATCHES_PER_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 32, 32, 128
_TAKEN_OVER = ("readout", "select_by", "class_weights", "folds", "fold", "device", "cuda_graph")
"""The keys that say what is asked, or where it runs. No other key reaches the reference."""


class Reference(NamedTuple):
    forms: dict[str, list[Settings]]
    """Each form's settings for each seed."""
    is_cut_short: bool = False
    """Whether the user allows fewer epochs than its recipe has."""
    remarks: Sequence[str] = ()
    """Why a form is missing."""

    @property
    def cells(self) -> list[Settings]:
        return [cell for cells in self.forms.values() for cell in cells]


NO_REFERENCE = Reference({}, remarks=["The reference network was not trained."])


def plan_reference(cells: Sequence[Settings], data_dir: PathLike | None) -> Reference:
    """Return the reference's runs on the task, and with the seeds, of the three rules' `cells`."""
    first = cells[0]
    first.pin_imports()
    task, data = load_task(runs_of(first)[0], data_dir)
    size = min(max(len(data.train) // _BATCHES_PER_EPOCH, _SMALLEST_BATCH), _LARGEST_BATCH)
    needed = math.ceil(_UPDATES / max(1, data.train.batch_count(size)))
    needed = min(max(needed, _FEWEST_EPOCHS), _MOST_EPOCHS)
    epochs = first.keys.epochs if first.origins.get("epochs") == "argument" else needed
    width = min(max(4 * data.classes, data.features, _NARROWEST), _WIDEST)
    has_classes = task.target_objective.target.objective in ("classify", "multi-label")
    values: dict[str, Any] = {
        **{key: value for key, value in TrainingKeys() if key != "encoder"},
        **{key: getattr(first.keys, key) for key in _TAKEN_OVER},
        **{f"{task.name}.{key}": value for key, value in first.task.options.items()},
        **_RECIPE,
        "hidden": (width, width),
        "epochs": epochs,
        "batch_size": size,
        "input_noise": _INPUT_NOISE if has_classes and data.scaling else 0.0,
        "recipe": COMMON_RECIPE,
        "backend": first.keys.backend if first.keys.backend == plain_loop().name else AUTO,
        "seed": Several(dict.fromkeys(cell.keys.seed for cell in cells)),
    }

    def form(rule: str, **keys: Any) -> list[Settings]:
        return expand([first.task.component], [*_PLUGINS, rule], values | keys).cells

    try:
        forms = {
            ORDERED: form(FULL, recurrent=True),
            SHUFFLED: form(FULL, recurrent=True, shuffle_steps=True),
            # Gates that start shut, for a long memory, would only handicap this form.
            STATELESS: form(TIMELESS, longest_horizon=1),
        }
    except Incompatible as error:
        return Reference({}, remarks=[f"The reference network does not suit this task. {error}"])
    remarks = []
    if (encoder := forms[ORDERED][0].keys.encoder) != NO_ENCODER:
        remarks.append(f"Nothing was shuffled, since {encoder} needs its input in order.")
    elif task.given_steps() is not None:
        remarks.append("Nothing was shuffled, since the task feeds its outputs back.")
    if remarks:
        del forms[SHUFFLED]
    return Reference(forms, epochs < needed, remarks)
