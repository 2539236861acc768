"""The default methods, and finding the component that an option belongs to."""

from collections.abc import Collection, Sequence
from typing import Any

from ..base.errors import UserError, unknown
from .component import Component

METHOD_KINDS = (
    "architecture",
    "neuron",
    "synapses",
    "normalization",
    "surrogate",
    "rule",
    "encoder",
)
DEFAULT_METHODS = {"architecture": "mlp", "neuron": "lif", "surrogate": "rectangle", "rule": "stbp"}


def default_methods(task: Any, architecture: Any, neuron: Any = None) -> dict[str, str]:
    """Return the default method of each kind, given the task, and any architecture and neuron."""
    of_body, of_neuron = (getattr(c, "default_methods", {}) for c in (architecture, neuron))
    return {**DEFAULT_METHODS, **task.methods, **of_body, **of_neuron}


def owners(key: str, components: Sequence[type[Component]]) -> list[str]:
    """Return every option that `key` could mean, each as `component.option`."""
    owner, _, name = key.rpartition(".")
    return [
        f"{component.name}.{name}"
        for component in components
        if name in component.options.model_fields and owner in ("", component.name)
    ]


def qualify(key: str, components: Sequence[type[Component]], plain: Collection[str] = ()) -> str:
    """Return `key` as `component.option`, unless it is `plain`. Raise if unknown or ambiguous."""
    if key in plain:
        return key
    found = owners(key, components)
    if len(found) > 1:
        raise UserError(f"{key!r} could mean {' or '.join(found)}. Write the full name.")
    if not found:
        names = [
            f"{component.name}.{name}" if "." in key else name
            for component in components
            for name in component.options.model_fields
        ]
        chosen = ", ".join(component.name for component in components)
        raise unknown(f"setting (with {chosen})", key, [*names, *plain])
    return found[0]
