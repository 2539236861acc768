"""Keeps users' text from running as a formula when a CSV file is opened in a spreadsheet."""

import re

_HARMLESS = re.compile(r"[-+]?[\d.]*([eE][-+]?\d+)?")
"""A number or a lone sign, both of which are common names of classes."""


def as_text(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula, even in quotes."""
    is_formula = text.lstrip().startswith(tuple("=+-@")) and not _HARMLESS.fullmatch(text)
    return "'" + text if is_formula else text
