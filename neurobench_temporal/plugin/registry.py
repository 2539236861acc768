"""Finds components: in installed packages through entry points, or in a user's file."""

import functools
import importlib.metadata
import inspect
import logging
import os
import traceback
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from ..base.errors import UserError, unknown
from ..base.sources import Source, import_file
from . import hookspecs
from .component import Component

DISTRIBUTION = "neurobench-temporal"
_FILE_MODULE = "ntb_file_"
logger = logging.getLogger(hookspecs.PROJECT)

PluginRef = str | os.PathLike[str] | type[Component]
"""A component's name, its class, a Python file that defines some, or data that a task claims."""


@dataclass(frozen=True)
class Claim:
    """A task with the path that it is to read. Other attributes are those of the task's class."""

    task: Any
    path: Path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.task, name)


class Registry:
    """Components by name. A name is unique across kinds, since `--plugin` takes any kind."""

    def __init__(self) -> None:
        self.components: dict[str, type[Component]] = {}
        self.packages: dict[str, str] = {}
        self.listeners: dict[str, object] = {}
        """The plugins with the hook `after_epoch`, by the names of their entry points."""
        self.problems: list[str] = []
        self._manager = pluggy.PluginManager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)

    def add_entry_points(self, entry_points: Iterable[importlib.metadata.EntryPoint]) -> None:
        """Load plugins, built-ins first so that they keep their names. Skip any that fails."""
        packages = functools.cache(lambda dist: dist.name if dist else "an unknown package")
        found = [(packages(entry.dist), entry) for entry in entry_points]
        found.sort(key=lambda pair: (pair[0] != DISTRIBUTION, pair[0], pair[1].name))
        for package, entry in found:
            try:
                self.add_plugin(entry.load(), package, entry.name)
            except (Exception, SystemExit) as error:
                self._report(package, f"{entry.name} did not load: {type(error).__name__}: {error}")

    def add_plugin(self, plugin: object, package: str, name: str = "") -> None:
        """Call the hooks of a module or object, and keep what they register."""
        if self._manager.is_registered(plugin):
            return
        others = self._manager.get_plugins()
        offered: list[tuple[str, Any]] = []
        try:
            self._manager.register(plugin, uuid.uuid4().hex)
            self._manager.check_pending()
            for kind, hook in hookspecs.HOOK_OF_KIND.items():
                classes: list[Any] = []
                self._manager.subset_hook_caller(hook, others)(register=classes.append)
                offered += [(kind, component) for component in classes]
            listens = any(
                h.plugin is plugin for h in self._manager.hook.after_epoch.get_hookimpls()
            )
            if not (offered or listens):
                raise UserError("it registers nothing. Is its hook marked with @ntb.hookimpl?")
            for kind, component in offered:
                check_component(component, kind)
        except BaseException:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            raise
        if listens and self.listeners.setdefault(name or package, plugin) is not plugin:
            self._report(package, f"another plugin to log to has the name {name!r}")
        for _, component in offered:
            if owner := self.packages.get(component.name):
                self._report(package, f"the name {component.name!r} is taken by {owner}")
            else:
                self.components[component.name] = component
                self.packages[component.name] = package

    def of_kind(self, *kinds: str) -> dict[str, Any]:
        return {name: found for name, found in self.components.items() if found.kind in kinds}

    def find(self, name: str, *kinds: str) -> Any:
        """Return the component of that name, which must be of one of these kinds.

        A task may also be named by the path of its data.
        """
        found = self.components.get(name) or self.components.get(name.lower())
        what = kinds[0] if len(kinds) == 1 else "plugin"
        if "task" in kinds and not (found and found.kind == "task"):
            path = Path(name)
            if name and (path.suffix or path.name != name or os.access(path, os.F_OK)):
                return self.claim(path)
        if found is None:
            raise unknown(what, name, self.of_kind(*kinds))
        check_component(found, *kinds)
        return found

    def claim(self, path: Path) -> Claim:
        """Return the task that reads this file or folder. Third parties go before built-ins."""
        path = existing_path(path)
        readers = [task for task in self.of_kind("task").values() if task.takes_path]
        claimants = [task for task in readers if task.claims(path)]
        claimants = [t for t in claimants if self.packages[t.name] != DISTRIBUTION] or claimants
        if not claimants:
            known = "".join(f" {task.name} reads {task.reads}." for task in readers if task.reads)
            raise UserError(f"No task reads {path}.{known}")
        if len(claimants) > 1:
            raise UserError(
                f"{' and '.join(task.name for task in claimants)} can each read {path}. "
                "Name one with --task, and pass the path with --set path=..."
            )
        return Claim(claimants[0], path)

    def resolve(self, reference: PluginRef, *kinds: str) -> list[Any]:
        """Return the components that a name, a class, a file or `FILE.py:NAME` stands for."""
        if isinstance(reference, str) and ".py:" in reference:
            stem, _, name = reference.partition(".py:")
            in_file = {found.name: found for found in self.resolve(f"{stem}.py", *kinds)}
            if name not in in_file:
                raise unknown(f"component of {stem}.py", name, in_file)
            return [in_file[name]]
        is_python = str(reference).endswith(".py")
        if isinstance(reference, os.PathLike) and "task" in kinds and not is_python:
            return [self.claim(Path(reference))]
        if isinstance(reference, os.PathLike) or is_python:
            found = [c for c in _components_in(Path(str(reference))) if c.kind in kinds]
            if not found:
                raise UserError(f"{reference} defines no {' or '.join(kinds)} with a `name`.")
        elif isinstance(reference, str):
            return [self.find(reference, *kinds)]
        else:
            found = [reference]
        for component in found:
            check_component(component, *kinds)
            if self.components.get(component.name, component) is not component:
                raise UserError(
                    f"The name {component.name!r} is taken by {self.packages[component.name]}. "
                    f"Give {component.__name__} another `name`."
                )
        return found

    def _report(self, package: str, problem: str) -> None:
        self.problems.append(f"Plugin package {package}: {problem}")
        logger.warning("%s", self.problems[-1])


def existing_path(given: str | Path) -> Path:
    """Return a readable path as an absolute one. A link keeps its name, which names the data."""
    path = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (`~name` may be a file)
    path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    if not os.access(path, os.R_OK):
        raise UserError(f"There is no file or folder {path} that you may read.")
    return path


def check_component(component: Any, *kinds: str) -> None:
    """Raise `UserError` unless this is a named, concrete component class of one of the kinds."""
    if not (isinstance(component, type) and issubclass(component, Component)):
        raise UserError(f"Expected a component class, found {component!r}.")
    name = vars(component).get("name")
    if not (isinstance(name, str) and name):
        raise UserError(f'{component.__name__} needs a name of its own: name = "...".')
    if component.kind not in kinds:
        raise UserError(f"{name!r} is of kind {component.kind}; expected {' or '.join(kinds)}.")
    if inspect.isabstract(component):
        missing = ", ".join(sorted(vars(component)["__abstractmethods__"]))
        raise UserError(f"{component.__name__} does not define {missing}.")


def file_imports(components: Iterable[type[Component]]) -> dict[str, Source]:
    """Return the local modules that one run's plugin files import, by name."""
    found: dict[str, Source] = {}
    for component in components:
        if component.__module__.startswith(_FILE_MODULE):
            for name, source in component.imported_sources.items():
                if found.setdefault(name, source).text != source.text:
                    raise UserError(
                        f"The plugins of this run import two different modules named {name}: "
                        f"{found[name].path} and {source.path}. Rename one."
                    )
    return found


def load_file(path: Path) -> ModuleType:
    """Run a plugin file afresh."""
    try:
        return import_file(path, f"{_FILE_MODULE}{uuid.uuid4().hex}")
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"Cannot load {where}: {type(error).__name__}: {error}") from error


def _components_in(path: Path) -> list[type[Component]]:
    """Return the named components that a plugin file defines."""
    module = load_file(path)
    return [
        value
        for value in dict.fromkeys(v for v in vars(module).values() if isinstance(v, type))
        if issubclass(value, Component)
        and value.__module__ == module.__name__
        and "name" in vars(value)
    ]


@functools.cache
def installed() -> Registry:
    """Return the registry of all installed packages."""
    registry = Registry()
    registry.add_entry_points(importlib.metadata.entry_points(group=hookspecs.PROJECT))
    return registry
