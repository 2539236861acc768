"""The support table of `ntb list`."""

from collections.abc import Mapping

from ..support import Refusals
from .display import _say, _table

Support = Mapping[str, Mapping[str, Refusals]]


def show_support(support: Support) -> None:
    backends = next(iter(support.values()), {})
    _say("", "The backends that run each neuron here, at its default options:", "")
    _table(
        ["neuron", *backends],
        [[neuron, *map(_verdict, row.values())] for neuron, row in support.items()],
    )
    _say("", "`ntb list NAME` gives the reasons, for a neuron or a backend.")


def show_reasons(heading: str, cells: Mapping[str, Refusals]) -> None:
    rows = [
        [name, _verdict(cell), next(filter(None, cell.values()), "")]
        for name, cell in cells.items()
    ]
    _say("")
    _table([heading, "runs", "why not"], rows)


def _verdict(cell: Refusals) -> str:
    forms = [form for form, refusal in cell.items() if refusal is None]
    if not forms:
        return "no"
    return "yes" if len(forms) == len(cell) else f"{forms[0]} only"
