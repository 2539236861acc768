"""Writes the pages that follow from the code: the catalogue, the reference and the Python API."""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import neurobench_temporal as ntb
from neurobench_temporal.cli import main
from neurobench_temporal.plugin.component import Component
from neurobench_temporal.plugin.hookspecs import HOOK_OF_KIND
from neurobench_temporal.plugin.options import as_typed
from neurobench_temporal.plugin.registry import DISTRIBUTION, installed
from neurobench_temporal.runs.config.keys import RunKeys

NOTICE = "<!-- Written by docs/generate.py. -->"
EQUATIONS = {
    "neuron": ("initial_state", "signals", "prepare", "constants", "step", "after_update"),
    "synapses": ("taps",),
    "surrogate": ("derivative", "value"),
    "normalization": ("forward",),
    "rule": ("carry",),
    "encoder": ("forward",),
    "architecture": (),
    "task": (),
}
"""By kind, the methods whose source is the model's equations."""


def options_table(model: Any) -> Iterator[str]:
    if model.model_fields:
        yield "| Option | Default | Meaning |\n|---|---|---|" + "".join(
            f"\n| `{name}` | `{as_typed(field.default) or ' '}` | {field.description} |"
            for name, field in model.model_fields.items()
        )


def contract_of(kind: str) -> Any:
    return next(c for c in Component.__subclasses__() if getattr(c, "kind", None) == kind)


def describe(component: Any) -> Iterator[str]:
    yield f"### `{component.name}`"
    yield inspect.cleandoc(component.__doc__)
    if component.citation:
        yield f"Source: {component.citation}."
    contract = contract_of(component.kind)
    own = [
        textwrap.dedent(inspect.getsource(method))
        for name in EQUATIONS[component.kind]
        if (method := getattr(component, name, None)) is not getattr(contract, name, None)
    ]
    if own:
        yield "```py\n" + "\n\n".join(own) + "```"
    yield from options_table(component.options)


def catalogue() -> Iterator[str]:
    yield "# Catalogue"
    yield "Every built-in method and task. The equations are shown as the code that runs them."
    registry = installed()
    for kind in EQUATIONS:
        yield f"## {HOOK_OF_KIND[kind].removeprefix('register_').title()}"
        for name, component in sorted(registry.of_kind(kind).items()):
            if registry.packages[name] == DISTRIBUTION:
                yield from describe(component)


def reference() -> Iterator[str]:
    yield "# Reference"
    yield "Commands, settings and hooks. The files of a run are in [Run format](run-format.md)."
    yield "## Commands"
    for name, command in sorted(main.commands.items()):
        context = click.Context(
            command, info_name=f"ntb {name}", terminal_width=98, **main.context_settings
        )
        yield f"### `ntb {name}`\n\n```text\n{command.get_help(context)}\n```"
    yield "## Settings of a run"
    yield "Give them with `--set`. Tasks and recipes replace some of these defaults."
    yield from options_table(RunKeys)
    yield "## Hooks"
    yield (
        "Each of these is handed `register`, to call with any number of subclasses of its "
        "contract. [Running](running.md#following-a-run) describes the hooks that follow a run."
    )
    for kind, hook in HOOK_OF_KIND.items():
        contract = contract_of(kind)
        yield f"### `{hook}`: `ntb.{contract.__name__}`"
        yield inspect.cleandoc(contract.__doc__)
        yield from methods_table(contract)


def parameters_of(function: Any) -> str:
    """The parameters' names and defaults. Annotations would print differently by Python version."""
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    listed = signature.replace(parameters=plain, return_annotation=signature.empty)
    return str(listed)[1:-1]


def methods_table(owner: Any) -> Iterator[str]:
    rows = [
        f"\n| `{name}({', '.join(list(inspect.signature(method).parameters)[1:])})`"
        f"{' (required)' * hasattr(method, '__isabstractmethod__')} "
        f"| {' '.join(method.__doc__.split())} |"
        for name, method in vars(owner).items()
        if inspect.isfunction(method) and method.__doc__ and not name.startswith("_")
    ]
    if rows:
        yield "| Method | Meaning |\n|---|---|" + "".join(rows)


def api() -> Iterator[str]:
    yield "# Python API"
    yield "The functions and classes of `import neurobench_temporal as ntb`, from their docstrings."
    public = {name: getattr(ntb, name) for name in sorted(ntb.__all__, key=str.lower)}
    yield "## Functions"
    for name, value in public.items():
        if inspect.isfunction(value):
            yield f"### `ntb.{name}`"
            yield f"`{name}({parameters_of(value)})`"
            yield inspect.cleandoc(value.__doc__).replace("Example:\n", "Example:\n\n")
    yield "## Classes"
    hooks = {contract_of(kind): hook for kind, hook in HOOK_OF_KIND.items()}
    for name, value in public.items():
        if not inspect.isclass(value):
            continue
        yield f"### `ntb.{name}`"
        if value in hooks:
            hook = hooks[value]
            yield f"The contract of [`{hook}`](reference.md#{hook}-ntb{name.lower()})."
        else:
            yield inspect.cleandoc(value.__doc__).replace("Example:\n", "Example:\n\n")
            yield from methods_table(value)


def pages() -> dict[Path, str]:
    folder = Path(__file__).parent
    return {
        folder / f"{page.__name__}.md": "\n\n".join([NOTICE, *page()]) + "\n"
        for page in (catalogue, reference, api)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
