"""Parses the KEY=VALUE arguments of flags such as `--set`."""

from collections.abc import Sequence
from typing import Any

from ..base.errors import UserError


def grouped(assignments: Sequence[str], flag: str, example: str) -> dict[str, list[str]]:
    """Parse KEY=VALUE arguments into a list of values for each key."""
    values: dict[str, list[str]] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UserError(f"{flag} takes KEY=VALUE, as in {example}, not {assignment!r}.")
        values.setdefault(key, []).append(value)
    return values


def assigned(assignments: Sequence[str], listed: dict[str, list[Any]]) -> dict[str, Any]:
    """Return the settings of `--set`, together with those that other flags have `listed`."""
    from ..runs.config.config_file import Several

    for key, values in grouped(assignments, "--set", "lr=0.001").items():
        if key in listed:
            raise UserError(f"{key} is set twice, to {listed[key][0]} and to {values[0]}.")
        listed[key] = values
    return {key: Several(v) if len(v) > 1 else v[0] for key, v in listed.items()}
