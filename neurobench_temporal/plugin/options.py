"""Typed options, whether they come from Python, TOML or the command line."""

import typing
from collections.abc import Mapping
from typing import Any, Self

import pydantic

from ..base.errors import UserError, unknown


class Options(pydantic.BaseModel):
    """Base of the models that validate a component's options and a run's keys."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_default=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _parse_text(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and annotation in (int, float):
            raise ValueError("expected a number")
        if typing.get_origin(annotation) is tuple:
            if isinstance(value, str):
                return [part.strip() for part in value.strip("[]() ").split(",")]
            if isinstance(value, int | float):
                return [value]
        if typing.get_origin(annotation) is typing.Literal and isinstance(value, str):
            return value.strip().lower()
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any], owner: str = "") -> Self:
        """Validate `values`, or raise a `UserError` that names the option as `owner.option`."""
        for key in values.keys() - cls.model_fields.keys():
            raise unknown(f"option of {owner}" if owner else "setting", key, cls.model_fields)
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            field = cls.model_fields[key]
            expected = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "missing":
                expected = "too few values"
            elif problem["loc"][1:] == () and _is_unexpected_list(
                values.get(key), field.annotation
            ):
                expected = "expected one value. For a grid, repeat --set or use a [grid] table"
            raise UserError(
                f"{owner + '.' if owner else ''}{key} = {values.get(key, field.default)!r}: "
                f"{expected[0].lower()}{expected[1:]}. The default is {field.default!r}."
            ) from None


def _is_unexpected_list(value: Any, annotation: Any) -> bool:
    is_list = isinstance(value, list) or (isinstance(value, str) and "," in value)
    return is_list and typing.get_origin(annotation) is not tuple


def as_typed(value: Any) -> str:
    """Format a value as it is typed after `--set KEY=`, such as `128,128` or `true`."""
    if isinstance(value, tuple | list):
        return ",".join(map(as_typed, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)
