"""Whether the network of `init_from` may have seen test samples that have no fingerprints."""

from dataclasses import replace

from ...base.errors import UserError
from ...base.sources import digest
from ...data.batches import Data
from .settings import Settings

_UNCHECKED = (
    "The test samples cannot be compared with those that init_from was trained on. "
    "If it has seen any, the score is too good."
)


def check_reuse(settings: Settings, data: Data) -> Data:
    """Refuse a test part that is drawn anew from the source's samples, and warn of any doubt."""
    start, name = settings.start, settings.task.component.name
    if start is None:
        return data
    if start.seen and data.seen and data.schema:
        old, new = set(start.data["channels"]), set(data.schema.channels)
        if old == new:  # The pipeline has left out what was seen.
            return data
        is_in_doubt = bool(old & new) or len(old) == len(new)  # They may have been renamed.
    else:
        is_in_doubt = start.config["task"] == name
        is_in_doubt = is_in_doubt and start.data.get("hash") != data.describe()["hash"]
    if not is_in_doubt:
        return data
    free = {"test_size": None, "data_seed": None}
    options = settings.config()["options"].get(name, {}), start.config["options"].get(name, {})
    is_drawn = (data.summary or {}).get("parts", {}).get("test", {}).get("drawn")
    if (is_drawn or settings.keys.fold) and digest(options[0] | free) == digest(options[1] | free):
        raise UserError(
            f"The test part of {settings.task_name} is drawn otherwise than for init_from, whose "
            "network may have trained on it. Use that run's samples, folds, fold, test_size and "
            "data_seed, or give a test part of new samples."
        )
    return replace(data, warnings=(*data.warnings, _UNCHECKED))
