"""What every kind of component has: a name, a summary, a citation and typed options."""

import copy
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import pydantic
from pydantic.fields import FieldInfo

from .options import Options
from .sources import module_digest


def option(default: Any, description: str, **limits: Any) -> Any:
    """Declare an option as a class attribute. `limits` are pydantic's: `gt`, `ge`, `lt`, `le`."""
    return pydantic.Field(default, description=description, **limits)


class Component:
    """Base of all components. An instance has the value of each option as an attribute."""

    kind: ClassVar[str]
    name: ClassVar[str]
    citation: ClassVar[str] = ""
    options: ClassVar[type[Options]] = Options
    source_digest: ClassVar[str] = ""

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
        cls.source_digest = module_digest(cls.__module__)

    def __init__(self, **options: Any) -> None:
        super().__init__()
        for key, value in self.options.parse(options, self.name):
            setattr(self, key, value)

    @classmethod
    def summary(cls) -> str:
        """The first line of the class's own docstring."""
        return (cls.__doc__ or "").strip().partition("\n")[0]

    def start_epoch(self, epoch: int, epochs: int) -> None:
        """Follow a schedule. `epoch` counts from 0; a resumed run skips the earlier calls."""


C = TypeVar("C", bound=Component)


@dataclass(frozen=True)
class Choice(Generic[C]):
    """A component with values for its options, from which each layer makes its own instance."""

    component: type[C]
    options: Mapping[str, Any] = field(default_factory=dict)

    def create(self, *args: Any) -> C:
        return self.component(*args, **self.options)
