"""Completing the names of components in a shell."""

from collections.abc import Callable
from typing import Any

from click.shell_completion import CompletionItem


def names_of(*kinds: str) -> Callable[[Any, Any, str], list[CompletionItem]]:
    """Return a completer that offers installed components of these kinds, or else file names."""

    def complete(context: Any, parameter: Any, typed: str) -> list[CompletionItem]:
        from ..plugin.registry import installed

        found = [
            CompletionItem(name, help=component.summary())
            for name, component in installed().of_kind(*kinds).items()
            if name.startswith(typed)
        ]
        return found or [CompletionItem(typed, type="file")]

    return complete
