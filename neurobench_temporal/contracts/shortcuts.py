"""When a faster way to a result may stand in for the code that a user wrote."""

import functools
import inspect
from typing import Any

from torch import nn

from ..base.torch_private import has_hooks

_CONTRACTS = __name__.rpartition(".")[0]
_SHORTCUTS = ("chain", "last_output", "scale_and_shift", "each_step", "implementations")
_BESIDE_THE_EQUATIONS = {
    *_SHORTCUTS,
    *("check", "energy_formula", "extra_repr", "kept_floats", "kept_for_last", "nir_node"),
    *("operations", "unused_parameters", "init_decoder", "init_synapses", "parameter_groups"),
    *("start_epoch", "after_update", "train_step", "solve", "__repr__", "__annotate_func__"),
}


def lapse(component: object, shortcut: str) -> str | None:
    """Why a component's declared shortcut, such as `chain` or `streams`, does not hold; or None.

    A shortcut speaks for the code of the class that declares it. It lapses when a subclass or an
    instance replaces any method of that class that could change the result. A subclass renews it
    by declaring it again: `chain = Parent.chain`.
    """
    kind: Any = type(component)
    declarer, methods, replaced = _inheritance(kind, shortcut)
    if declarer is None or (declarer.__module__.startswith(_CONTRACTS) and shortcut in _SHORTCUTS):
        return f"{kind.__name__} declares no {shortcut}"
    if changed := replaced or methods.intersection(vars(component)):
        return (
            f"{kind.__name__} replaces {', '.join(sorted(changed))}, so the {shortcut} of "
            f"{declarer.__name__} no longer holds"
        )
    return None


@functools.lru_cache(1024)
def _inheritance(kind: type, shortcut: str) -> tuple[type | None, frozenset[str], frozenset[str]]:
    """The class that declares the shortcut, its methods, and those that subclasses replace."""
    declarer = next((base for base in kind.__mro__ if shortcut in vars(base)), None)
    if declarer is None:
        return None, frozenset(), frozenset()
    members = {name: inspect.getattr_static(declarer, name) for name in dir(declarer)}
    methods = frozenset(
        name
        for name, member in members.items()
        if (inspect.isroutine(member) or isinstance(member, property))
        and name not in (*_BESIDE_THE_EQUATIONS, "__init_subclass__", "__subclasshook__")
    )
    replaced = {name for name in methods if inspect.getattr_static(kind, name) is not members[name]}
    return declarer, methods, frozenset(replaced)


def runs_as(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether calling the module only runs the `forward` of one of these classes, with no hook."""
    kind = type(module)
    return (
        any(kind.forward is known.forward for known in classes)
        and kind.__call__ is nn.Module.__call__
        and "forward" not in vars(module)
        and not has_hooks(module)
    )
