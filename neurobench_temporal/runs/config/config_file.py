"""Reads settings from a TOML file. Such a file names plugins, and never loads code."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import UserError

_LARGEST_BYTES = 1 << 20


class Several(tuple[Any, ...]):
    """The values that a grid gives one key in turn. Any other sequence is one value."""


class ConfigFile(NamedTuple):
    tasks: list[str]
    plugins: list[str]
    values: dict[str, Any]
    seeds: int = 1


def read_config(path: Path) -> ConfigFile:
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise UserError(f"{path} is larger than 1 MB, so it is no config file.")
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"Cannot read {path} as TOML in UTF-8: {error}") from None
    tasks, plugins = (_names(path, key, content.pop(key, [])) for key in ("task", "plugins"))
    seeds = content.pop("seeds", 1)
    if not str(seeds).isdecimal() or int(seeds) < 1:
        raise UserError(f"{path}: seeds takes a count, such as 3, not {seeds!r}.")
    values: dict[str, Any] = {}
    for full_key, value in _flattened(content):
        key = full_key.removeprefix("grid.").removeprefix("options.")
        if full_key.startswith("grid."):
            if key in ("task", "plugins", "seeds"):
                raise UserError(f"{path}: move {key} above the first [table].")
            value = several(f"{path}: {full_key}", value)
        if key in values:
            raise UserError(f"{path} sets {key} twice.")
        values[key] = value
    return ConfigFile(tasks, plugins, values, int(seeds))


def several(where: str, values: Any) -> Several:
    """Check that `values` is a non-empty list, and mark it as an axis of the grid."""
    if not isinstance(values, list | tuple | range) or not values:
        raise UserError(f"{where} takes a list of one or more values, not {values!r}.")
    return Several(values)


def _names(path: Path, key: str, value: Any) -> list[str]:
    names = value if isinstance(value, list) else [value]
    for name in names:
        if not isinstance(name, str):
            raise UserError(f"{path}: {key} takes names in quotes, not {name!r}.")
        if name.endswith(".py") or ".py:" in name:
            raise UserError(
                f"{path}: a config file cannot load {name}. Pass that file on the command line."
            )
    return names


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
