"""Snapshots of the source code that this process runs, from which a run's identity is hashed.

A snapshot holds a plugin's local imports: all but the standard library, this package and
installed libraries. Modules can be imported from a snapshot, so that the code that runs is the
code that was hashed, whatever happens to the files afterwards.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.abc
import importlib.metadata
import importlib.util
import json
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_CORE = __name__.partition(".")[0]
# The three libraries cannot be imported twice, and may be built from a source checkout.
_NEVER_LOCAL = {*sys.stdlib_module_names, "__main__", _CORE, "numba", "numpy", "torch"}
_NO_EFFECT_ON_NUMBERS = (
    *("checking/", "cli/", "probing/", "reports/", "scaffold/", "trained/"),
    *("runs/store/", "runs/studies/", "runs/workers/", "runs/train/progress.py"),
)


def digest(*facts: Any) -> str:
    """Return the SHA-256 of values that JSON can hold."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _core_digest(root: Path) -> str:
    files = {path.relative_to(root).as_posix(): path for path in root.rglob("*.py")}
    kept = [name for name in files if not name.startswith(_NO_EFFECT_ON_NUMBERS)]
    return digest({name: hashlib.sha256(files[name].read_bytes()).hexdigest() for name in kept})


CORE_DIGEST = _core_digest(Path(__file__).parents[1])
"""A hash of the parts of this package that decide a run's numbers, taken at import."""


@dataclass(frozen=True)
class Source(importlib.abc.Loader):
    """One module's text. As a loader it bypasses bytecode, which can miss a quick edit."""

    path: str
    text: bytes
    package: str = ""
    """The package that relative imports start from."""
    folders: tuple[str, ...] | None = field(default=None, compare=False)
    """Where the submodules are, if this is a package."""

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()

    @functools.cached_property
    def imports(self) -> set[str]:
        """Every name that may be an imported module, inside functions too."""
        names = {self.package}
        with contextlib.suppress(SyntaxError):  # Importing the module will report it.
            tree = _up_to_last_import(self.text)
            for node in ast.walk(tree):
                match node:
                    case ast.Import(aliases):
                        names |= {alias.name for alias in aliases}
                    case ast.ImportFrom(module, aliases, level):
                        start = self.package.rsplit(".", level - 1)[0] if level else ""
                        names |= {".".join(filter(None, [start, module, a.name])) for a in aliases}
                    case ast.Call(
                        ast.Name("import_module") | ast.Attribute(attr="import_module"),
                        [ast.Constant(str(name)), *_],
                    ):
                        names.add(self.package + name if name.startswith(".") else name)
        return {name.rsplit(".", n)[0] for name in names for n in range(name.count(".") + 1)} - {""}

    def spec(self, name: str) -> Any:
        folders = None if self.folders is None else list(self.folders)
        return importlib.util.spec_from_file_location(
            name, self.path, loader=self, submodule_search_locations=folders
        )

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.text, self.path, "exec"), vars(module))


Snapshot = Mapping[str, Source]
"""Sources by module name."""

_known: dict[str, tuple[ModuleSpec | None, Source]] = {}
"""The source of each module seen so far, with the spec under which it was imported."""
_pinned: dict[str, Source] = {}


class _PinnedFinder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # `importlib.reload` passes a target, and wants the file as it is now.
        return _pinned[name].spec(name) if name in _pinned and target is None else None


_FINDER = _PinnedFinder()


def module_sources(name: str) -> tuple[Source, Snapshot]:
    """Return an imported module's source and its local imports, as this process runs them.

    Code without a file, as in a notebook, counts as new every time.
    """
    module = sys.modules.get(name)
    root = loaded_source(name, _top(name)) if getattr(module, "__spec__", None) else None
    if root is None:  # A script, or a notebook.
        file = Path(getattr(module, "__file__", None) or "")
        root = Source(str(file), file.read_bytes() if file.is_file() else uuid.uuid4().hex.encode())
    return root, _follow_imports(root, lambda imported: loaded_source(imported, _top(name)))


def loaded_source(name: str, own_package: str = "") -> Source | None:
    """Return the source that importing a local module gives in this process, or None."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        found = _find(name, lambda parent: loaded_source(parent, own_package))
        return _pinned.get(name) or _read(found, own_package)
    if isinstance(spec.loader, Source):
        return spec.loader
    if name in _known and _known[name][0] is spec:
        return _known[name][1]
    if source := _read(spec, own_package, is_imported=True):
        _known[name] = spec, source
    return source


def import_file(path: Path, name: str) -> ModuleType:
    """Run a file as the module `name`, with its local imports as they are on disk now.

    As in a script, these may lie in the file's folder.
    """
    root = Source(str(path), path.read_bytes())

    @functools.cache
    def on_disk(imported: str) -> Source | None:
        spec = getattr(sys.modules.get(_top(imported)), "__spec__", None)
        if _top(imported) in _plugin_packages() or (spec and _is_library(spec)):
            return None
        folder = [str(path.resolve().parent)]
        beside = None if "." in imported else PathFinder.find_spec(imported, folder)
        if beside and beside.origin and beside.origin != str(path.resolve()):
            return _read(beside)
        # A folder without `__init__.py` gives way to any module of its name, and so does this file.
        return _read(_find(imported, on_disk) or beside)

    pin(_follow_imports(root, on_disk))
    module = sys.modules[name] = importlib.util.module_from_spec(root.spec(name))
    root.exec_module(module)
    return module


def pin(snapshot: Snapshot) -> None:
    """Make imports of these modules run these sources. Installed plugin packages are left alone."""
    wanted = {n: source for n, source in snapshot.items() if _top(n) not in _plugin_packages()}
    names = (_known.keys() | _pinned.keys() | wanted.keys()) & sys.modules.keys()
    loaded = {name: source for name in names if (source := loaded_source(name))}
    # A module holds values from those that it imported, so it is dropped along with them.
    stale: set[str] = set()
    more = {_top(name) for name, source in loaded.items() if wanted.get(name, source) != source}
    while more := more - stale - _plugin_packages() - {"__main__"}:
        stale |= more
        more = {_top(name) for name, source in loaded.items() if stale & source.imports}
    for name in [name for name in sys.modules if _top(name) in stale]:
        del sys.modules[name]
    _pinned.update(wanted)
    if wanted and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _up_to_last_import(text: bytes) -> ast.Module:
    """Parse no more than is needed to find all imports: every plugin is scanned at start-up."""
    end = text.find(b"\n\n", text.rfind(b"import") + 1)
    with contextlib.suppress(SyntaxError):  # The empty line is inside a statement.
        return ast.parse(text[:end] if end >= 0 else text)
    return ast.parse(text)


def _follow_imports(root: Source, read: Callable[[str], Source | None]) -> dict[str, Source]:
    found: dict[str, Source | None] = {}
    waiting = set(root.imports)
    while waiting:
        name = waiting.pop()
        if _top(name) not in _NEVER_LOCAL:
            source = found[name] = read(name)
            waiting |= source.imports - found.keys() if source else set()
    return {name: source for name, source in found.items() if source}


def _find(name: str, read: Callable[[str], Source | None]) -> ModuleSpec | None:
    """Locate a module without importing its parent packages."""
    parent, _, last = name.rpartition(".")
    if not parent:
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _FINDER)
        return next(filter(None, specs), None)
    package = read(parent)
    if spec := package and package.folders and PathFinder.find_spec(last, package.folders):
        spec.name = name
    return spec or None


def _read(
    spec: ModuleSpec | None, own_package: str = "", *, is_imported: bool = False
) -> Source | None:
    if spec is None or (_is_library(spec) and _top(spec.name) != own_package):
        return None
    locations = spec.submodule_search_locations
    folders = None if locations is None else tuple(locations)
    if spec.origin is None:  # A folder without `__init__.py`.
        return Source(folders[0], b"", spec.name, folders) if folders else None
    path = Path(spec.origin)
    if path.suffix != ".py" or not path.is_file():
        return None
    text, bytecode = path.read_bytes(), Path(str(spec.cached))
    if is_imported and bytecode.is_file() and bytecode.stat().st_mtime < path.stat().st_mtime:
        # The file was edited after its import, or so soon before it that Python ran old bytecode.
        text += f"\n# Ran as {hashlib.sha256(bytecode.read_bytes()).hexdigest()}\n".encode()
    return Source(str(path.resolve()), text, spec.parent or "", folders)


def _is_library(spec: ModuleSpec) -> bool:
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(place.parts)
    return is_installed and _top(spec.name) not in _plugin_packages()


@functools.cache
def _plugin_packages() -> set[str]:
    return {_top(entry.module) for entry in importlib.metadata.entry_points(group=_CORE)}


def _top(name: str) -> str:
    return name.partition(".")[0]
