"""The errors that reach a user as one message."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in what was asked for. The command line exits with status 2."""


class Incompatible(UserError):
    """Methods that have no meaning together. A grid skips such a cell."""


class RunError(RuntimeError):
    """A run that was set up correctly could not finish. The command line exits with status 1."""


def unknown(what: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not one of `known`, with the nearest that is."""
    choices = sorted(set(known))
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(choices) or 'none'}.")
