"""Built-ins use only what a stranger's package can, and the core knows none of them."""

import ast
from pathlib import Path

import pytest

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed

ROOT = Path(__file__).parent.parent
CORE, OUTER = "neurobench_temporal", ("plugins", "backends", "tasks")
PUBLIC = {CORE: ntb.__all__, f"{CORE}.compiler": ntb.compiler.__all__}


def violations(source, path):
    folder, depth = path.parts[0], len(path.parts) - 1
    for node in ast.walk(ast.parse(source)):
        imports = []
        if isinstance(node, ast.Import):
            imports = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level:
            if node.level > depth:
                yield "a relative import leaves the folder"
        elif isinstance(node, ast.ImportFrom):
            imports = [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module = {"ntb": CORE, "compiler": f"{CORE}.compiler"}.get(node.value.id)
            imports = [(module, node.attr)] if module else []
        elif isinstance(node, ast.Compare) and folder == CORE:
            constants = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
            yield from (f"branches on {name}" for name in constants & installed().components.keys())
        for module, name in imports:
            top = module.partition(".")[0]
            if top in OUTER:
                yield f"{module} loads a second copy"
            elif top.removeprefix("ntb_") in OUTER and folder in (CORE, *OUTER):
                yield f"imports {module}"
            elif top == CORE and folder in OUTER:
                is_public = module in PUBLIC and name in (None, *PUBLIC[module])
                yield from [] if is_public else [f"{module}: {name} is not public"]


def test_the_project_keeps_the_rule():
    folders = (CORE, *OUTER, "tests", "benchmarks")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 50
    found = {p: list(violations(p.read_bytes(), p.relative_to(ROOT))) for p in paths}
    assert {path: problems for path, problems in found.items() if problems} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("plugins/a.py", "from neurobench_temporal.layer import Methods"),
        ("plugins/a.py", "ntb.registry.installed()"),
        ("plugins/a.py", "from ..tasks import binary_adding"),
        ("tasks/a.py", "import ntb_plugins.neurons.lif"),
        ("tests/a.py", "import plugins"),
        (f"{CORE}/a.py", "from ntb_backends import torch_loop"),
        (f"{CORE}/a.py", "neuron.name == 'lif'"),
    ],
)
def test_a_planted_violation_is_found(path, source):
    assert list(violations(source, Path(path)))
