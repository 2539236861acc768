"""Rebuilds a run's settings from the configuration that it stored."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...base.errors import UserError
from ...plugin.component import Choice
from ...plugin.ownership import METHOD_KINDS
from ...plugin.registry import PluginRef, installed
from .keys import NO_ENCODER, RunKeys
from .settings import Settings
from .start import Start


def stored_settings(
    config: Mapping[str, Any], plugins: Sequence[PluginRef], start: dict[str, Any] | None = None
) -> Settings:
    """Return the settings that a stored run was trained with.

    No recipe applies, because recipes may have changed since. An option that is newer than the
    run takes its `legacy` value. `plugins` are the run's components that are not installed.
    `start` is the checkpoint's entry `init_from`.
    """
    keys = dict(config)
    names, options = [keys.pop("task"), *keys.pop("plugins")], keys.pop("options")
    if keys.get("encoder", NO_ENCODER) != NO_ENCODER:
        names.append(keys["encoder"])
    given = [c for ref in plugins for c in installed().resolve(ref, "task", *METHOD_KINDS)]
    known = installed().components | {component.name: component for component in given}
    choices: dict[str, Choice[Any]] = {}
    for name in names:
        if name not in known:
            raise UserError(
                f"This run uses {name!r}, which is not installed. Install its package, or pass its "
                'file again: --plugin FILE.py, or plugins=["FILE.py"] in Python.'
            )
        component = known[name]
        values = component.legacy_options() | options.get(name, {})
        choices[component.kind] = Choice(component, dict(component.options.parse(values, name)))
    source = Start(**start) if start else None
    return Settings(choices.pop("task"), choices, RunKeys.parse(keys), {}, None, source)
