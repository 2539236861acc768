"""A module's imports are found wherever they stand."""

import pytest

from neurobench_temporal.base.sources import Source


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import a\n\ndef f():\n\n    import b\n\n    return b\n", {"a", "b"}),
        ("from a import (\n    b,\n\n    c,\n)\n\nx = 1\n", {"a", "a.b", "a.c"}),
        ('import a\n\n"""import b\n\n"""\n', {"a"}),
        ("try:\n    import a\n\nexcept ImportError:\n    pass\n", {"a"}),
        ('x = import_module(\n\n"a")\n\ny = 1\n', {"a"}),
        ("x = 1\n\ny = 2\n", set()),
    ],
)
def test_imports_are_found_across_empty_lines(text, expected):
    assert Source("a.py", text.encode()).imports == expected
