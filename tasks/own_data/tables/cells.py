"""What the text of a single cell may be: a number, a truth value, a date or a sound's path."""

import math
import re

import numpy as np

from ..layout import SOUND_SUFFIX
from ..samples import MISSING, Array, Floats

TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "wahr", "ja", "verdadero", "sí", "si", "oui", "是"), 1.0),
    **dict.fromkeys(("false", "no", "off", "falsch", "nein", "falso", "non", "否"), 0.0),
}
_NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)([eE][-+−]?\d+)?|(?i:inf(inity)?))")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[,.]\d{3}")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?|\d{4}-\d\d|\d\d?:\d\d(:\d\d)?"
    rf"([.,]\d+)?|\d\d?[ -]{_MONTH}[ -]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})(,?[ T].*)?"
)


def value(cell: str) -> float:
    """Return a cell's number, with either decimal mark, or its truth as 0 or 1; else NaN."""
    if _NUMBER.fullmatch(cell):
        return float(cell.replace(",", ".").replace("−", "-"))
    return TRUTH.get(cell.lower(), math.nan)


def values(words: Array) -> Floats:
    """Return the `value` of each cell."""
    are_digits = all(map(str.isdecimal, words))
    return np.fromiter(map(float if are_digits else value, words), np.float64, len(words))


def kind(cell: str) -> str:
    """Return number, missing, truth, date, sound or word."""
    if _NUMBER.fullmatch(cell):
        return "number"
    if (lower := cell.lower()) in MISSING:
        return "missing"
    if lower in TRUTH:
        return "truth"
    if lower.endswith(SOUND_SUFFIX):
        return "sound"
    return "date" if _DATE.fullmatch(cell) else "word"


def may_be_grouped(cell: str) -> bool:
    """Return whether a number's mark could set off thousands, as in 1,234."""
    return bool(_GROUPED.fullmatch(cell))
