"""The errors that reach a user as one message."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a user's settings, data or plugin.

    Its message says what was found, what was expected and what to do. The command line prints it
    without a traceback, and exits with status 2.
    """


class Incompatible(UserError):
    """A `UserError` for methods that cannot be combined. A grid skips such a run."""


class RunError(RuntimeError):
    """A correctly set up run could not finish, for example because its loss diverged.

    The command line prints the message without a traceback, and exits with status 1.
    """


def unknown(what: str, name: str, known: Iterable[str]) -> UserError:
    """Return the error for an unknown name, which suggests the closest of the `known` names."""
    choices = sorted(set(known))
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(choices) or 'none'}.")
