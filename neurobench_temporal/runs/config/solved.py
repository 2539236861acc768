"""Which keys suit an architecture that solves its weights, and when data choose their methods."""

from collections.abc import Sequence
from typing import Any

from ...base.errors import Incompatible
from ...contracts.path_task import PathTask
from ...plugin.ownership import METHOD_KINDS, owners
from ...plugin.registry import installed
from .keys import RunKeys, TrainingKeys
from .settings import Settings, Source

_ALWAYS = ("hidden", "batch_size", "select_by", "keep_epoch", "class_weights", "encoder")
_FIXED = (
    *("readout", "readout_decay", "readout_filter", "readout_skip", "readout_bias"),
    *("weight_bits", "sparsity"),
)
_OF_DESCENT = tuple(key for key in TrainingKeys.model_fields if key not in (*_ALWAYS, *_FIXED))


def is_solved(architecture: Any, keys: RunKeys) -> bool:
    """Whether the first epoch is solved. That would discard the weights of `init_from`."""
    return architecture.solves and not keys.init_from


def check_solved(settings: Settings) -> None:
    """Raise `Incompatible` for a key that a solved network would not honour."""
    body, keys = settings.methods["architecture"].component, settings.keys
    if not body.solves:
        return
    usual = dict(RunKeys.parse(body.training_keys))
    if (depth := len(usual["hidden"])) != len(keys.hidden):
        raise Incompatible(f"hidden has {len(keys.hidden)} widths, and {body.name} takes {depth}.")
    if not is_solved(body, keys):
        return
    for key in _FIXED:
        if getattr(keys, key) != usual[key]:
            raise Incompatible(f"{body.name} solves its weights for {key}={usual[key]} only.")
    for key in _OF_DESCENT if keys.epochs == 1 else ():
        is_asked = settings.origins.get(key) == "argument" and key != "epochs"
        if is_asked and getattr(keys, key) != usual[key]:
            raise Incompatible(
                f"{key} is for gradient descent, and {body.name} solves its first epoch without. "
                "Raise epochs, or leave it out."
            )


def methods_for_data(plain: Settings, sources: Sequence[Source]) -> tuple[list[Any], str]:
    """Return the methods that the data ask for, or else the given key that rules them out.

    `plain` has the usual default methods. They stay if a key is meant for them: one of their
    options, recurrence, or anything that a solved network has no use for.
    """
    if not issubclass(plain.task.component, PathTask):
        return [], ""
    names = plain.task.create().methods_for_data()  # type: ignore[attr-defined]
    found = [method for name in names for method in installed().resolve(name, *METHOD_KINDS)]
    usual = [choice.component for kind, choice in plain.methods.items() if kind != "encoder"]
    unsuited: list[str] = []
    for body in (method for method in found if getattr(method, "solves", False)):
        unsuited += [*_FIXED, *_OF_DESCENT, *["recurrent"] * plain.keys.recurrent]
        unsuited += ["hidden"] * (len(plain.keys.hidden) != len(body.training_keys["hidden"]))
    for key in (key for source in sources for key in source.values if found):
        if key in unsuited or (key not in RunKeys.model_fields and owners(key, usual)):
            return [], key
    return found, ""
