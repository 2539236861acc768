"""The named tensors that a layer carries from one step to the next."""

from torch import Tensor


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
