"""The plugins that a command tells about each epoch."""

import copy
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pluggy

from ..base.errors import UserError, unknown
from . import hookspecs
from .registry import installed, load_file, logger

ListenerRef = str | os.PathLike[str] | object
"""An installed plugin's name, a Python file, or a module or object with the hook `after_epoch`."""


class Listeners:
    """Calls the hooks of these plugins, one call at a time. Raises `UserError` for a bad one."""

    def __init__(self, references: Sequence[ListenerRef] | ListenerRef = ()) -> None:
        listed = references if isinstance(references, list | tuple) else [references]
        self._hooks = {str(reference): _hooks_of(reference) for reference in listed}
        self._lock = threading.Lock()
        self._failed: set[str] = set()
        for hooks in self._hooks.values():
            hooks.before_training()

    def after_epoch(
        self, folder: Path, config: Mapping[str, Any], history: Sequence[Mapping[str, float]]
    ) -> None:
        """Tell each plugin. One that fails is reported once, and stops neither runs nor others."""
        with self._lock:
            for name, hooks in self._hooks.items():
                rows = [dict(row) for row in history]
                try:
                    hooks.after_epoch(folder=folder, config=copy.deepcopy(config), history=rows)
                except Exception as error:
                    if name not in self._failed:
                        logger.warning("Logging to %s failed. Training goes on. %r", name, error)
                    self._failed.add(name)


def _hooks_of(reference: Any) -> Any:
    plugin = reference
    if isinstance(reference, os.PathLike) or str(reference).endswith(".py"):
        plugin = load_file(Path(reference))
    elif isinstance(reference, str) and (plugin := installed().listeners.get(reference)) is None:
        raise unknown("plugin to log to", reference, installed().listeners)
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(plugin)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise UserError(f"Cannot log to {reference}: {' '.join(str(error).split())}") from None
    if not manager.hook.after_epoch.get_hookimpls():
        raise UserError(f"{reference} has no `after_epoch` that is marked with @ntb.hookimpl.")
    return manager.hook
