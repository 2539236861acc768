"""Digests of source code, so that a run of edited code is a different run."""

import functools
import hashlib
import sys
import uuid
from pathlib import Path


def module_digest(module_name: str) -> str:
    """A digest of a module's file. Code without one, as in a notebook, is new every time."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None or not Path(file).is_file():
        return uuid.uuid4().hex
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


@functools.cache  # The files may be edited while this process goes on running the old code.
def package_digest(module_name: str) -> str:
    """A digest of all Python files in the top-level package that holds a module, if one does."""
    package = sys.modules.get(module_name.partition(".")[0])
    digest = hashlib.sha256()
    for folder in map(Path, getattr(package, "__path__", [])):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.relative_to(folder).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()
