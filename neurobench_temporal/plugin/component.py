"""What every kind of component has: a name, a summary, a citation and typed options."""

import copy
import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import pydantic
from pydantic.fields import FieldInfo

from ..base.errors import UserError
from ..base.sources import Snapshot, digest, loaded_source, module_sources
from .options import Options


@dataclass(frozen=True)
class Between:
    """A range for `ntb tune` to search, from `low` to `high`, on a log scale if `log` is true.

    An `int` option gets whole numbers. Raises `UserError` if the range is empty.
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not (0 if self.log else -math.inf) < self.low < self.high < math.inf:
            raise UserError(
                f"Cannot search from {self.low} to {self.high}: expected a low end under the "
                "high end, and over 0 on a log scale."
            )


Space = Between | Sequence[Any]
"""What `ntb tune` tries for one key: a range, or a list of values."""


@dataclass(frozen=True)
class _Searched:
    space: Space


@dataclass(frozen=True)
class _Legacy:
    value: Any


def option(
    default: Any,
    description: str,
    *,
    search: Space | None = None,
    legacy: Any = None,
    **limits: Any,
) -> Any:
    """Declare an option as a class attribute. `limits` are pydantic's: `gt`, `ge`, `lt`, `le`.

    `search` is what `ntb tune` tries. `legacy` is for a new option whose default changes what the
    component computes: runs that were stored without the option are loaded with this value.
    """
    declared = pydantic.Field(default, description=description, **limits)
    if search is not None:
        declared.metadata.append(_Searched(search if isinstance(search, Between) else (*search,)))
    if legacy is not None:
        declared.metadata.append(_Legacy(legacy))
    return declared


class Component:
    """The base class of neurons, rules, tasks and every other kind of plugin.

    A subclass sets `name`, and declares its options with `option`. An instance has each option's
    value as an attribute. Creating one raises `UserError` for an unknown or invalid option.
    """

    kind: ClassVar[str]
    name: ClassVar[str]
    citation: ClassVar[str] = ""
    options: ClassVar[type[Options]] = Options
    source_digest: ClassVar[str] = ""
    """A hash of the file that defined the class."""
    imported_sources: ClassVar[Snapshot] = {}
    """The local modules that this file imports."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        fields: dict[str, Any] = {}
        for base in reversed(cls.__mro__[1:]):
            if issubclass(base, Component):
                fields |= {k: (f.annotation, f) for k, f in base.options.model_fields.items()}
        for key, value in vars(cls).items():
            if isinstance(value, FieldInfo):
                annotation = inspect.get_annotations(cls).get(key, type(value.default))
                if isinstance(annotation, str):
                    annotation = eval(annotation, vars(sys.modules[cls.__module__]))
                fields[key] = (annotation, value)
            elif key in fields:  # A plain value gives an inherited option a new default.
                annotation, inherited = fields[key]
                fields[key] = (annotation, copy.copy(inherited))
                fields[key][1].default = value
        cls.options = pydantic.create_model(f"{cls.__name__}Options", __base__=Options, **fields)
        # Read now: the file may be edited while this process goes on running the old code.
        source, cls.imported_sources = module_sources(cls.__module__)
        cls.source_digest = source.digest

    def __init__(self, **options: Any) -> None:
        super().__init__()
        for key, value in self.options.parse(options, self.name):
            setattr(self, key, value)

    @classmethod
    def summary(cls) -> str:
        """Return the first line of the class's own docstring."""
        return (cls.__doc__ or "").strip().partition("\n")[0]

    @classmethod
    def search_space(cls) -> dict[str, Space]:
        """Return the range or values that `ntb tune` tries for each option that declares them."""
        return {name: mark.space for name, mark in cls._marked(_Searched).items()}

    @classmethod
    def legacy_options(cls) -> dict[str, Any]:
        """The value of each option in runs that were stored before it existed, where declared."""
        return {name: mark.value for name, mark in cls._marked(_Legacy).items()}

    @classmethod
    def _marked(cls, kind: type) -> dict[str, Any]:
        """By option, the mark of this kind that `option` left on it."""
        fields = cls.options.model_fields.items()
        return {name: m for name, field in fields for m in field.metadata if isinstance(m, kind)}

    def start_epoch(self, epoch: int, epochs: int) -> None:
        """Called before each training epoch: override it to follow a schedule.

        `epoch` counts from 0. A resumed run does not repeat the calls for earlier epochs.
        """

    def after_update(self) -> None:
        """Called after each step of the optimiser, without gradients: override it to set bounds.

        Change parameters in place, as `self.delay.clamp_(min=0)` does. Read no tensor's value in
        Python, since a GPU would have to wait for it.
        """


def code_digest(component: type[Component]) -> str:
    """Hash the files of a component and its base classes, with their local imports."""
    digests = set()
    for base in component.__mro__:
        if issubclass(base, Component):
            digests.add(("", base.source_digest))
            for name, source in base.imported_sources.items():
                # These two differ if the module has been reloaded since the class was defined.
                digests |= {(name, s.digest) for s in (source, loaded_source(name) or source)}
    return digest(sorted(digests))


C = TypeVar("C", bound=Component)


@dataclass(frozen=True)
class Choice(Generic[C]):
    """A component with values for its options, from which each layer makes its own instance."""

    component: type[C]
    options: Mapping[str, Any] = field(default_factory=dict)

    def create(self, *args: Any) -> C:
        return self.component(*args, **self.options)
