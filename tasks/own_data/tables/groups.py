"""Finds the column that says who or what each sample comes from."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

import neurobench_temporal as ntb

from .column import Column
from .evidence import count, determines
from .labels import Labels, is_code
from .sequences import Rows
from .table import Table

_FEWEST_GROUPS = 3


def find_group(
    table: Table, columns: Sequence[Column], rows: Rows, labels: Labels | None, may_ask: bool
) -> tuple[Column, str] | None:
    """Choose among `columns`, which describe whole samples. Return the group and the reason."""
    firsts = np.sort(rows.firsts)
    codes = {c: pd.factorize(c.codes[firsts])[0] for c in columns if c.kind != "sound"}
    if labels and 2 * count(classes := pd.factorize(labels.codes[firsts])[0]) <= len(firsts):
        codes = {c: own for c, own in codes.items() if not determines(classes, own)}
    codes = {column: own for column, own in codes.items() if count(own) > 1}
    for name in ("group", "session"):
        if named := [column for column in codes if column.hint == name]:
            return max(named, key=lambda column: count(codes[column])), "by its name"
    found: list[Column] = []
    for column, own in codes.items():
        nests = count(own) >= _FEWEST_GROUPS and 3 * count(own) <= 2 * len(own)
        is_new = not any(count(codes[c]) == count(own) and determines(codes[c], own) for c in found)
        if column.is_discrete and nests and is_new:
            found.append(column)
    found = [column for column in found if column.hint != "sample"] or [
        column for column in found if rows.cuts and (np.diff(codes[column]) >= 0).all()
    ]
    blocks = [column for column in found if (np.diff(codes[column]) >= 0).all()]
    # A person's age follows from the person, and is no second candidate.
    found = [
        column
        for column in found
        if column in blocks
        or not any(c is not column and determines(codes[c], codes[column]) for c in found)
    ]
    names = [column for column in found if column.kind == "word"]
    if len(found) == 1 and (blocks or is_code(found[0])):
        return found[0], "has several samples for each value"
    if len(names) == 1 and blocks == names:
        return names[0], "has several samples for each value"
    if not may_ask or all(count(codes[c]) == _FEWEST_GROUPS and c not in blocks for c in found):
        return None
    likely = (blocks or found)[0]
    others = "".join(f" or {column}" for column in found[:4] if column is not likely)
    raise ntb.UserError(
        f"{table.path}: several samples share each value of {likely}{others}, as those of one "
        "person or device do. To test on unseen ones, name the column, as in --set "
        f"group_column={likely.flag}. To split the samples freely, use --set group_column=none."
    )
