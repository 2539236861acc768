"""The support table of `ntb list`."""

from collections.abc import Mapping

from ..layers.support import Refusals
from .display import print_table, say

Support = Mapping[str, Mapping[str, Refusals]]


def show_support(support: Support) -> None:
    backends = next(iter(support.values()), {})
    say("", "The backends that run each neuron here, at its default options:", "")
    print_table(
        ["neuron", *backends],
        [[neuron, *map(_verdict, row.values())] for neuron, row in support.items()],
    )
    say("", "`ntb list NAME` gives the reasons, for a neuron or a backend.")


def show_reasons(heading: str, cells: Mapping[str, Refusals]) -> None:
    rows = [
        [name, _verdict(cell), next(filter(None, cell.values()), "")]
        for name, cell in cells.items()
    ]
    say("")
    print_table([heading, "runs", "why not"], rows)


def _verdict(cell: Refusals) -> str:
    forms = [form for form, refusal in cell.items() if refusal is None]
    if not forms:
        return "no"
    return "yes" if len(forms) == len(cell) else f"{forms[0]} only"
