"""Checks that a component keeps its contract, for `ntb check` and for its author's own tests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..base.blame import blaming
from ..base.devices import isolated
from ..base.files import PathLike
from ..contracts.architecture import Architecture
from ..plugin.hookspecs import HOOK_OF_KIND
from ..plugin.ownership import METHOD_KINDS
from ..plugin.registry import PluginRef, installed
from ..runs.config.grid import components_of
from . import backends, encoders, methods, studies, tasks
from .outcomes import CheckFailed, NotApplicable
from .subject import Subject

__all__ = ["Check", "CheckFailed", "checks"]

_CHECKS_OF_KIND = {
    **dict.fromkeys(METHOD_KINDS, methods.CHECKS),
    "encoder": encoders.CHECKS,
    "task": tasks.CHECKS,
    "backend": backends.CHECKS,
    "study": studies.CHECKS,
}


@dataclass(frozen=True)
class Check:
    """One check of one component. Calling it returns a note, or raises `CheckFailed`."""

    subject: Subject
    function: Callable[[Subject], str]

    @property
    def title(self) -> str:
        return self.function.__name__.replace("_", " ")

    def __str__(self) -> str:
        return f"{self.subject.component.name}: {self.title}"

    def __call__(self) -> str:
        return self.outcome()[1]

    def outcome(self) -> tuple[bool, str]:
        """Whether the check applies to this component, and the note."""
        try:
            with isolated(torch.device("cpu"), seed=0), blaming(self.subject.component):
                return True, self.function(self.subject)
        except NotApplicable as reason:
            return False, str(reason)


def _checks_of(component: Any) -> list[Callable[[Subject], str]]:
    found: list[Callable[[Subject], str]] = list(_CHECKS_OF_KIND[component.kind])
    if component.kind == "architecture" and component.last_output is not Architecture.last_output:
        found.append(methods.the_last_output_ends_the_whole_sequence)
    return found


def checks(plugin: PluginRef, *, data_dir: PathLike | None = None, **settings: Any) -> list[Check]:
    """Return the checks of `ntb check` for a name, a class, `FILE.py[:NAME]` or a data file.

    `settings` are as for a run. Call each check: it raises `CheckFailed` if it does not pass.
    """
    # By its own kind, since a name that is also a file's could stand for a task's data.
    named = installed().components.get(plugin) if isinstance(plugin, str) else None
    return [
        Check(subject, function)
        for component in ([named] if named else components_of(plugin, (*HOOK_OF_KIND,)))
        for subject in [Subject(component, settings, data_dir)]
        for function in _checks_of(component)
    ]
