"""Turns written labels into class numbers, and draws stratified samples."""

import unicodedata

import numpy as np

from .samples import number


def class_key(label: str) -> int | float | str:
    """Normalise a label: 1 equals 1.0 and Walk equals walk, but the letters a and A differ."""
    text = " ".join(unicodedata.normalize("NFKC", label).split())
    if text.isdecimal() and len(text) < 100:
        return int(text)
    value = number(text.replace(",", "."))
    if value is not None and np.isfinite(value):
        return int(value) if value.is_integer() else value
    return text.casefold() if len(text) > 1 else text
