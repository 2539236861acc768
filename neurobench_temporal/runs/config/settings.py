"""Resolves one run's settings: defaults < the task's < recipes < a config file < flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import UserError, unknown
from ...base.sources import pin
from ...contracts.path_task import PathTask
from ...contracts.study import Cell
from ...contracts.task import Task
from ...energy import Costs
from ...plugin.component import Choice
from ...plugin.ownership import METHOD_KINDS, default_methods, owners, qualify
from ...plugin.registry import Claim, existing_path, file_imports, installed
from .keys import COMMON_RECIPE, DEFAULT_RECIPE, NO_ENCODER, RunKeys, TrainingKeys
from .start import Start

LEAVE_RECIPE_INTACT = ("seed", "backend", "device", "cuda_graph", "recipe", *Costs.model_fields)
"""Keys that a run may change and still count as the published cell."""


class Source(NamedTuple):
    """Values of keys, with the origin that `--dry-run` shows for them."""

    origin: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Settings:
    """Everything that configures one run: its task, its methods and its keys."""

    task: Choice[Task]
    methods: Mapping[str, Choice[Any]]
    """The architecture, neuron and other methods, by kind."""
    keys: RunKeys
    origins: Mapping[str, str]
    published: Cell | None
    """The study's cell that this run repeats, if it repeats one."""
    start: Start | None = None
    """The run that `init_from` names."""

    @property
    def choices(self) -> list[Choice[Any]]:
        return [self.task, *self.methods.values()]

    @property
    def task_name(self) -> str:
        """The name of the data set, where one task reads many."""
        return self.task.options.get("dataset") or self.task.component.name

    def flat(self) -> dict[str, Any]:
        """Return every value, with options as `component.option`."""
        return dict(self.keys) | {
            f"{choice.component.name}.{name}": value
            for choice in self.choices
            for name, value in choice.options.items()
        }

    def config(self) -> dict[str, Any]:
        """Return the content of `config.toml`."""
        options = {
            choice.component.name: {k: v for k, v in choice.options.items() if v is not None}
            for choice in self.choices
        }
        return {
            "task": self.task.component.name,
            "plugins": [c.component.name for kind, c in self.methods.items() if kind != "encoder"],
            **dict(self.keys),
            "options": {name: values for name, values in options.items() if values},
        }

    def pin_imports(self) -> None:
        """Give this run's plugin files the modules that they were loaded with.

        Another cell of a grid may have other modules of the same names.
        """
        pin(file_imports(choice.component for choice in self.choices))

    def label(self) -> str:
        """Return a short name such as "binary-adding tclif recurrent seed 0"."""
        chosen = {kind: choice.component for kind, choice in self.methods.items()}
        defaults = default_methods(Task, chosen["architecture"], chosen.get("neuron"))
        names = [
            choice.component.name
            for kind, choice in self.methods.items()
            if kind == "neuron" or choice.component.name != defaults.get(kind)
        ]
        network = ["recurrent"] if self.keys.recurrent else []
        fold = [f"fold {self.keys.fold}"] if self.keys.fold else []
        return " ".join([self.task_name, *names, *network, f"seed {self.keys.seed}", *fold])


def resolve(
    task: type[Task] | Claim, methods: Mapping[str, Any], given: Sequence[Source]
) -> Settings:
    """Merge the defaults with the user's sources, weakest first. Skip other components' keys."""
    if isinstance(task, Claim):
        task, given = task.task, [*given, Source("--task", {f"{task.name}.path": str(task.path)})]
    from_data = []
    if issubclass(task, PathTask):
        given, sized = _read_path(task, given)
        from_data.append(sized)
    offered = methods.get("encoder")
    methods = {kind: method for kind, method in methods.items() if kind != "encoder"}
    early = _recipe_keys(given)
    TrainingKeys.parse(task.training, f"{task.name}.training")
    recipes, study, lead = _recipes(task, methods, RunKeys.parse(early))
    if lead is not None and study != early.get("recipe", DEFAULT_RECIPE):
        given = [*given, Source(f"the study that has {lead.method}", {"recipe": study})]
    body = methods["architecture"]
    widths = (
        [Source(body.name, body.training_keys)] if body.name in _non_default(task, methods) else []
    )
    defaults = [Source(f"task {task.name}", task.training), *from_data, *widths, *recipes]
    defaults.append(Source(f"architecture {body.name}", body.default_options))
    if body.solves and not any(source.values.get("init_from") for source in given):
        defaults.append(Source(f"architecture {body.name}", {"epochs": 1}))
    if "neuron" in methods and "surrogate" in methods:
        neuron, surrogate = methods["neuron"], methods["surrogate"]
        own = {f"{surrogate.name}.{k}": v for k, v in neuron.surrogate_defaults.items()}
        defaults.append(Source(f"neuron {neuron.name}", own))
    if offered:
        given = [Source("plugin", {"encoder": offered.name}), *given]

    def merge(sources: Sequence[Source], published: Cell | None) -> Settings:
        values, origins = {}, {}
        encoder = _encoder(sources, offered)
        components = [task, *methods.values(), *filter(None, [encoder])]
        for source in sources:
            for key, value in source.values.items():
                if key in RunKeys.model_fields or owners(key, components):
                    full = qualify(key, components, RunKeys.model_fields)
                    values[full], origins[full] = value, source.origin
        choices = {}
        for component in components:
            own = {
                n: values[k]
                for n in component.options.model_fields
                if (k := f"{component.name}.{n}") in values
            }
            choices[component.kind] = Choice(
                component, dict(component.options.parse(own, component.name))
            )
        values["encoder"] = encoder.name if encoder else NO_ENCODER
        plain = RunKeys.parse({k: v for k, v in values.items() if k in RunKeys.model_fields})
        return Settings(choices.pop("task"), choices, plain, origins, published)

    wanted = merge([*defaults, *given], None)
    if lead is None or lead.value is None:
        return wanted
    as_published = merge(
        [*defaults, Source("", {**early, **lead.settings, **lead.quirks})], None
    ).flat()
    differs = any(
        v != as_published.get(k) for k, v in wanted.flat().items() if k not in LEAVE_RECIPE_INTACT
    )
    further = set(_non_default(task, methods)) - {lead.method, *lead.plugins}
    missing = set(lead.plugins) - {method.name for method in methods.values()}
    return wanted if differs or further or missing else merge([*defaults, *given], lead)


def recipe_plugins(
    task: type[Task] | Claim, methods: Mapping[str, Any], given: Sequence[Source]
) -> list[Any]:
    """Return the methods that the recipe of these takes in place of the defaults."""
    methods = {kind: method for kind, method in methods.items() if kind != "encoder"}
    own = task.task if isinstance(task, Claim) else task
    lead = _recipes(own, methods, RunKeys.parse(_recipe_keys(given))).lead
    names = lead.plugins if lead else ()
    return [method for name in names for method in installed().resolve(name, *METHOD_KINDS)]


def _recipe_keys(given: Sequence[Source]) -> dict[str, Any]:
    """Return the given values of the keys that choose a recipe."""
    return {k: v for s in given for k, v in s.values.items() if k in ("recipe", "recurrent")}


def _encoder(sources: Sequence[Source], offered: Any) -> Any:
    """Return the class that the key `encoder` names, or None. `offered` need not be installed."""
    named = [source.values["encoder"] for source in sources if "encoder" in source.values]
    name = str(named[-1]) if named else NO_ENCODER
    known = {NO_ENCODER: None, **installed().of_kind("encoder")}
    known |= {offered.name: offered} if offered else {}
    if name not in known and name.lower() not in known:
        raise unknown("encoder", name, known)
    return known[name if name in known else name.lower()]


def _read_path(task: Any, given: Sequence[Source]) -> tuple[list[Source], Source]:
    """Add the data's absolute path and name to `given`. Also return the keys that fit the data."""
    options: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for source in given:
        own = {k.rpartition(".")[2]: v for k, v in source.values.items() if owners(k, [task])}
        if "path" in own:
            own["path"] = str(own["path"])
            if "path" in options and not _same_path(options["path"], own["path"]):
                options.pop("dataset", None)  # It named other data.
        options |= own
        origins |= dict.fromkeys(own, source.origin)
    if not (named := options.get("path") or task.options.model_fields["path"].default):
        return list(given), Source("", {})
    path = existing_path(named)
    if not options.get("dataset"):
        options["dataset"], origins["dataset"] = task.name_of(path), "the path"
    options["path"] = str(path)
    sized = task(**options).training_for_data()
    TrainingKeys.parse(sized, f"{task.name}.training_for_data")
    located = [
        Source(origins.get(key, "default"), {f"{task.name}.{key}": options[key]})
        for key in ("path", "dataset")
    ]
    return [*given, *located], Source(f"task {task.name}, for these data", sized)


def _same_path(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _non_default(task: type[Task], methods: Mapping[str, Any]) -> list[str]:
    """Return the names of the methods that are not their kind's default."""
    defaults = default_methods(task, methods["architecture"], methods.get("neuron"))
    return [m.name for kind, m in methods.items() if m.name != defaults.get(kind)]


class _Recipes(NamedTuple):
    sources: list[Source]
    study: str = ""
    lead: Cell | None = None


def _recipes(task: type[Task], methods: Mapping[str, Any], keys: RunKeys) -> _Recipes:
    """Return the sources for these methods, and the leading method's study and cell.

    Each method takes its options from its own cell, and all else comes from the leading one.
    """
    studies = installed().of_kind("study")
    is_common = keys.recipe == COMMON_RECIPE
    study = DEFAULT_RECIPE if is_common else keys.recipe
    if study not in studies:
        raise unknown("recipe", study, [*studies, COMMON_RECIPE])
    offered = [(study, studies[study]().cells())]
    if study == DEFAULT_RECIPE:
        offered += [(name, other().default_cells()) for name, other in studies.items()]
    cells: dict[str, Cell] = {}
    study_of: dict[str, str] = {}
    for name, own in offered:
        for cell in own:
            if cell.task == task.name and cell.recurrent == keys.recurrent:
                cells.setdefault(cell.method, cell)
                study_of.setdefault(cell.method, name)

    def source(cell: Cell, values: Mapping[str, Any]) -> Source:
        status = " (inferred)" if cell.inferred else "" if cell.value is None else " (published)"
        place = f"table {cell.table}, {cell.method}"
        return Source(f"recipe {study_of[cell.method]}: {place}{status}", values)

    names = [method.name for method in methods.values()]
    companions = {plugin for name in names if name in cells for plugin in cells[name].plugins}
    chosen = [name for name in _non_default(task, methods) if name not in companions]
    sources = [
        source(cell, {k: v for k, v in cell.settings.items() if k.rpartition(".")[0] == name})
        for name in names
        if (cell := cells.get(name))
    ]
    known = sorted((n for n in names if n in cells), key=lambda n: cells[n].value is None)
    leader = next(iter(chosen or known), "")
    lead = cells.get(leader)
    if lead is None or is_common:
        return _Recipes(sources)
    study = study_of[leader]
    rest = {k: v for k, v in lead.settings.items() if k.rpartition(".")[0] not in chosen}
    for key in rest:
        if "." not in key and key not in TrainingKeys.model_fields:
            raise UserError(f"The study {study} sets {key!r}, which is no training key.")
    return _Recipes([*sources, source(lead, rest)], study, lead)
