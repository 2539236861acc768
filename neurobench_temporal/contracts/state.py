"""The named tensors that a layer carries from one step to the next."""

from typing import Any

from torch import Tensor

from ..base.torch_private import register_dictionary

TRACES = ("input_trace", "recurrent_trace")
HISTORY = "history"
"""The past values that synapses with delays have yet to deliver."""
RECORDED = "recorded."
"""A backend returns a variable's values at every step under its name with this prefix."""


class State(dict[str, Tensor]):
    """A dictionary of tensors whose entries also read as attributes: `state.v`."""

    def __getattr__(self, name: str) -> Tensor:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The state has no {name!r}; it has {', '.join(self)}.") from None

    def __setattr__(self, name: str, value: Tensor) -> None:
        self[name] = value

    def detach(self) -> "State":
        """The same values, cut off from the gradient."""
        return State({name: value.detach() for name, value in self.items()})

    def next_window(self) -> "State":
        """Detached, for a new window of a long stream: the step count and traces start afresh."""
        return State({k: v.detach() for k, v in self.items() if k not in ("t", *TRACES)})


register_dictionary(State)


def detached(state: Any, *, next_window: bool = False) -> Any:
    """Detach the states and tensors in any nest of lists, tuples and dictionaries."""
    if isinstance(state, State) and next_window:
        return state.next_window()
    if isinstance(state, State | Tensor):
        return state.detach()
    if isinstance(state, dict):
        return {key: detached(part, next_window=next_window) for key, part in state.items()}
    if isinstance(state, list | tuple):
        parts = (detached(part, next_window=next_window) for part in state)
        return getattr(state, "_make", type(state))(parts)
    return state
