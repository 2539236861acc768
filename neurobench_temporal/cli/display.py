"""Tables and summaries on stdout. Names from users and plugins are never read as markup."""

import functools
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from ..base.digits import metric_heading, score_text, unit_of
from ..plugin.options import as_typed
from ..runs.config.settings import Settings
from ..runs.store.results import REFERENCES, Result

_UNWRAPPED_WIDTH = 200


def _console() -> Console:
    width = None if sys.stdout.isatty() else _UNWRAPPED_WIDTH
    return Console(markup=False, highlight=False, emoji=False, width=width)


def say(*lines: str) -> None:
    _console().print(*lines, sep="\n", soft_wrap=True)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int | None = None
) -> None:
    columns = [Column(header, overflow="fold") for header in headers]
    for column in columns[numbers_from or len(columns) :]:
        column.justify = "right"
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    _console().print(table)


def show_settings(settings: Settings) -> None:
    say(settings.label())
    rows = [(kind, choice.component.name, "") for kind, choice in settings.methods.items()]
    rows = [row for row in rows if row[0] not in settings.flat()]  # The encoder is also a key.
    rows += [
        (k, as_typed(v), settings.origins.get(k, "default")) for k, v in settings.flat().items()
    ]
    print_table(["setting", "value", "from"], rows)
    say("")


def show_result(label: str, result: Result) -> None:
    unit = f" {unit_of(result.metric, result.get('unit'))}".rstrip()
    energy, chance = result.energy, score_text(result.get("chance"))
    is_last = result["config"].get("keep_epoch") == "last"
    choice = "the last, whatever its validation score" if is_last else "chosen on validation"
    say(
        "",
        label,
        f"test {result.metric} {score_text(result.test)}{unit} at epoch {result.best_epoch}, "
        f"{choice} ({score_text(result.valid)}{unit})" + (chance and f"; chance is {chance}{unit}"),
    )
    if caveat := result.data.get("caveat"):
        say(f"Not comparable with published scores: {caveat}")
    if result.published:
        say(*_comparison(result, unit))
    if len(result.get("metrics", ())) > 1:
        _show_metrics(result)
    say(
        f"{result.parameters:,} parameters, {1000 * result.seconds_per_step:.1f} ms a batch",
        f"energy {energy['nj_per_step']:,.2f} nJ per step, "
        f"{energy['nj_per_sample']:,.1f} nJ per sample",
        *(_other_energy_figures(energy) if "neurobench" in energy else ()),
        "",
    )
    rows = [
        (
            layer["name"],
            result.backends.get(layer["name"], ""),
            "" if layer["firing_rate"] is None else f"{layer['firing_rate']:.3f}",
            *(f"{layer[key]:,.1f}" for key in ("acs", "macs")),
            f"{layer['nj']:,.3f}",
        )
        for layer in energy["layers"]
    ]
    bits = energy.get("weight_bits", 32)
    on_weights = f", or {bits}/32 of that on a weight of {bits} bits" if bits < 32 else ""
    print_table(["layer", "backend", "firing rate", "ACs/step", "MACs/step", "nJ/step"], rows, 2)
    say(
        "",
        f"An AC costs {energy['e_ac_pj']} pJ and a MAC {energy['e_mac_pj']} pJ{on_weights}. "
        f"Left out: {', '.join(energy['excluded'])}.",
        *(f"Not counted: {part}" for part in energy["uncounted"]),
        f"Saved in {result.folder}",
    )


def _show_metrics(result: Result) -> None:
    columns = {"test": result.metrics} | {
        name: result[key] for name, key in REFERENCES.items() if result.get(key)
    }
    rows = [
        (
            metric_heading(name, **kind),
            *(score_text(scores.get(name)) for scores in columns.values()),
        )
        for name, kind in result.metric_kinds.items()
    ]
    say("")
    print_table(["metric", *columns], rows, numbers_from=1)
    say("")


def show_folds(label: str, result: Result) -> None:
    unit, folds = f" {result.unit}".rstrip(), result.folds
    chance = "" if result.chance is None else f"; chance {score_text(result.chance)}{unit}"
    say(
        "",
        label,
        f"test {result.metric} {score_text(result.test)}{unit}, the mean of {len(folds)} folds "
        f"(deviation {score_text(result.test_std, result.test)}){chance}",
        *dict.fromkeys(filter(None, (fold.data["caveat"] for fold in folds))),
    )
    _show_metrics(result)
    rows = [
        (str(n), str(fold.folder), score_text(fold.valid), score_text(fold.test))
        for n, fold in enumerate(folds, 1)
    ]
    print_table(["fold", "saved in", "valid", "test"], rows, 2)


def _comparison(result: Result, unit: str) -> Iterator[str]:
    published = result.published
    path = published["statistic"]
    ours = functools.reduce(operator.getitem, path.split("."), result)
    unit = "" if "." in path else unit
    yield (
        f"{'best test epoch' if path == 'test_best' else path}: {ours:.2f}{unit} here, "
        f"{published['value']:.2f}{unit} in {published['study']} table {published['table']}"
        + (" (settings inferred)" if published["inferred"] else "")
    )
    yield from published.get("remarks", ())
    if caveat := published.get("caveat"):
        yield f"Not comparable: {caveat}"


def _other_energy_figures(energy: Mapping[str, Any]) -> list[str]:
    metrics = energy["neurobench"]
    basis = "by the published formula" if energy["paper_basis"] == "formula" else "synapses only"
    basis += ", priced as floats" if energy.get("weight_bits", 32) < 32 else ""
    operations = (f"{name} {count:,.0f}" for name, count in metrics["SynapticOperations"].items())
    return [
        f"  hidden layers, {basis}: {energy['paper_nj_per_step']:,.2f} nJ per step",
        f"  with memory traffic at {energy['e_byte_pj']} pJ a byte: "
        f"{energy['with_memory_nj_per_step']:,.2f} nJ per step",
        f"NeuroBench: Footprint {metrics['Footprint']:,} bytes, "
        f"ConnectionSparsity {metrics['ConnectionSparsity']:.4f}, "
        f"ActivationSparsity {metrics['ActivationSparsity']:.4f}",
        f"  SynapticOperations per sample: {', '.join(operations)}",
    ]


def show_components(entries: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        ("" if number else kind, entry["name"], entry["package"], _summary(entry))
        for kind, group in itertools.groupby(entries, lambda entry: entry["kind"])
        for number, entry in enumerate(group)
    ]
    print_table(["kind", "name", "package", "summary"], rows)
    say("", "`ntb list NAME` shows a component's options, and `ntb list keys` a run's.")


def show_component(entry: Mapping[str, Any]) -> None:
    say(f"{entry['name']} ({entry['kind']}, from {entry['package']})", _summary(entry))
    if entry["citation"]:
        say(f"Source: {entry['citation']}")
    if entry["options"]:
        say("")
        show_options(entry["options"])


def show_options(options: Mapping[str, Mapping[str, Any]]) -> None:
    rows = [(name, as_typed(o["default"]), o["description"]) for name, o in options.items()]
    print_table(["option", "default", "meaning"], rows)


def _summary(entry: Mapping[str, Any]) -> str:
    reason = entry["unavailable"]
    return f"{entry['summary']} Does not run here: {reason}." if reason else entry["summary"]
