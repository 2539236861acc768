"""Writes a new plugin package from the templates in this folder."""

import re
from pathlib import Path

import jinja2

from ..base.errors import UserError
from ..contracts.version import CONTRACT
from ..plugin.hookspecs import HOOK_OF_KIND

_PREFIX = "ntb-"


def write_package(folder: Path, kind: str) -> str:
    """Create the package `folder`, and return the name of its one component."""
    from ..plugin.registry import installed

    package = folder.name
    name = re.sub(r"[-_]+", "-", package.lower()).removeprefix(_PREFIX)
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise UserError(
            f"{package!r} cannot name a package. Use letters, digits and hyphens, "
            f"starting with a letter, as in {_PREFIX}myneuron."
        )
    if owner := installed().packages.get(name):
        raise UserError(f"The name {name!r} is taken by {owner}. Choose another.")
    module = (_PREFIX + name).replace("-", "_")
    class_name = name.title().replace("-", "")
    values = {
        "package": package,
        "module": module,
        "name": name,
        # Ending in the kind, the name cannot clash with one such as `None` or `Tensor`.
        "class_name": class_name.removesuffix(kind.title()) + kind.title(),
        "kind": kind,
        "hook": HOOK_OF_KIND[kind],
        "contract": CONTRACT,
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    files = {
        "pyproject.toml": "package/pyproject.toml.jinja",
        "README.md": "package/README.md.jinja",
        f"{module}.py": f"kinds/{kind}.py.jinja",
        f"tests/test_{module}.py": "package/test.py.jinja",
    }
    try:
        folder.mkdir(parents=True)
        (folder / "tests").mkdir()
        for path, template in files.items():
            (folder / path).write_text(templates.get_template(template).render(values), "utf-8")
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}.") from None
    return name
