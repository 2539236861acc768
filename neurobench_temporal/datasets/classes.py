"""Turns written labels into class numbers."""

import math
import unicodedata
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from typing import Any

_MISSING = frozenset({"", "?", "nan", "n/a", "#n/a"})
_MOST_DIGITS = 100


def class_key(label: str) -> int | str:
    """Return what two labels share if they name one class.

    Whole numbers are equal by value, so `1` is `1.0`. Other numbers are equal as written, so `1.1`
    is not `1.10`. `Walk` is `walk`, but the single letters `a` and `A` differ.
    """
    text = " ".join(unicodedata.normalize("NFKC", label).split())
    value = _number(text)
    if value is None:
        return text.casefold() if len(text) > 1 else text
    return int(value) if value == value.to_integral_value() else _with_point(text)


def is_missing(label: str) -> bool:
    return class_key(label) in _MISSING


def number_classes(labels: Iterable[Any]) -> tuple[dict[Any, int], tuple[str, ...]]:
    """Return each label's class, and the classes' names: numbers by size, then words.

    The order does not depend on that of the labels. A word is named by its first spelling.
    """
    keys = {label: class_key(str(label)) for label in dict.fromkeys(labels)}
    spelling = {key: str(label).strip() for label, key in reversed(keys.items())}
    ordered = sorted(spelling, key=_rank)
    number_of = {key: n for n, key in enumerate(ordered)}
    names = tuple(spelling[key] if _rank(key)[0] == math.inf else str(key) for key in ordered)
    return {label: number_of[key] for label, key in keys.items()}, names


def _rank(key: int | str) -> tuple[Decimal | float, str]:
    value = _number(str(key))
    return math.inf if value is None else value, str(key)


def _with_point(text: str) -> str:
    return text.replace(",", ".").replace("−", "-")


def _number(text: str) -> Decimal | None:
    try:
        value = Decimal(_with_point(text))
    except InvalidOperation:
        return None
    # Python reads 1_2 as twelve.
    is_number = value.is_finite() and "_" not in text and abs(value.adjusted()) < _MOST_DIGITS
    return value if is_number else None
