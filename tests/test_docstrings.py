"""Every public class and function has a docstring that was written for it."""

import ast
import inspect
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

import pytest

import neurobench_temporal as ntb

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (ntb, ntb.compiler)
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name)) or inspect.isroutine(inspect.unwrap(value))
}


def written_docstring(value):
    """Read the docstring from the source, since `__doc__` may be inherited or generated."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    return ast.get_docstring(definition)


def test_every_public_class_and_function_has_its_own_docstring():
    assert {"neurobench_temporal.run", "neurobench_temporal.compiler.Program"} <= PUBLIC.keys()
    assert [name for name, value in PUBLIC.items() if not written_docstring(value)] == []


class Inheriting(ntb.Task):
    pass


@dataclass
class PlainDataclass:
    value: int


class PlainTuple(NamedTuple):
    value: int


@pytest.mark.parametrize("undocumented", [Inheriting, PlainDataclass, PlainTuple])
def test_inherited_and_generated_docstrings_do_not_count(undocumented):
    assert inspect.getdoc(undocumented)
    assert written_docstring(undocumented) is None
