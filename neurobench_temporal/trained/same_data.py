"""Loads a stored run's data again, and notices if they have changed."""

import json
from collections.abc import Mapping
from typing import Any

from ..base.errors import UserError
from ..base.files import PathLike
from ..contracts.task import Task
from ..data.batches import Data
from ..runs.config.assembly import load_task
from ..runs.config.settings import Settings

_COMPARED = {"hash": "samples or their split", "scaling": "units", "class_names": "classes"}


def load_again(
    settings: Settings, stored: Mapping[str, Any], data_dir: PathLike | None
) -> tuple[Task, Data]:
    """Return the task and its data, if these are as the run's entry `data` describes them."""
    task, data = load_task(settings, data_dir)
    found = json.loads(json.dumps(data.describe()))
    for key, what in _COMPARED.items():
        if stored.get(key) and stored[key] != found[key]:
            raise UserError(
                f"The {what} of {settings.task_name} differ from those that this run was trained "
                "on, so its test part could now hold training samples. Restore the files, or, if "
                "they are unchanged and an earlier release read them otherwise, train again."
            )
    return task, data
