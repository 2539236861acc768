"""A trained network that takes whole sequences or one step at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import UserError
from ..base.files import PathLike
from ..compiler.cache import impurity
from ..contracts.shortcuts import lapse
from ..contracts.state import TRACES, detached
from ..data.batches import Batch, Data, Split, padding_mask
from ..layers.layer import SpikingLayer
from ..network.model import NetworkState
from ..network.network import Network
from ..runs.config.assembly import load_task
from ..runs.config.settings import Settings
from .recording import Recording, record


class StepState(NamedTuple):
    """The state that `TrainedModel.step` passes from one step to the next."""

    steps: int = 0
    network: NetworkState | None = None
    """The network's state after the latest step."""
    summed: Tensor | float = 0.0
    """The sum of the logits of all steps."""
    held: tuple[Tensor, ...] = ()
    """For a network that cannot stream: the inputs to run again, from the state `before_held`."""
    before_held: NetworkState | None = None


@dataclass(frozen=True, eq=False)
class _Unscaled(Split):
    """A split with its scaling undone, so that its values are those of the user's files."""

    split: Split
    scaling: Tensor

    def __len__(self) -> int:
        return len(self.split)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        offset, divisor = self.scaling
        for batch in self.split.batches(size, shuffle):
            yield batch._replace(inputs=batch.inputs * divisor + offset)

    def digest(self) -> str:
        return self.split.digest()


class TrainedModel(nn.Module):
    """The network of a stored run, as `ntb.load_model` returns it.

    It checks its inputs and scales them as in training. `features`, `classes` and `steps` are the
    sizes that it was trained on.

        logits = model(x)  # x is [steps, batch, features]
        logits, state = model.step(x[0])
        logits, state = model.step(x[1], state)
    """

    def __init__(
        self, network: Network, settings: Settings, shape: Data, data_dir: PathLike | None
    ) -> None:
        super().__init__()
        self.network, self.settings, self.data_dir = network, settings, data_dir
        self.features, self.classes, self.steps = shape.features, shape.classes, shape.steps
        scaling = getattr(shape, "scaling", None)
        self.scaling = scaling and torch.tensor(scaling, dtype=torch.float64)

    @property
    def layers(self) -> dict[str, SpikingLayer]:
        """The spiking layers, by name."""
        return self.network.spiking_layers()

    def load_data(self) -> Data:
        """Load the training, validation and test splits, in the units that the model takes."""
        data = load_task(self.settings, self.data_dir)[1]
        if data.scaling is None:
            return data
        scaling = torch.tensor(data.scaling, dtype=torch.float64)
        train, valid, test = (_Unscaled(s, scaling) for s in (data.train, data.valid, data.test))
        return replace(data, train=train, valid=valid, test=test, scaling=None)

    def forward(self, inputs: Any, lengths: Any = None) -> Tensor:
        """Return the logits [B, classes] for features [T, B, F] or tokens [T, B].

        On a task with a target at every step, the logits are [T, B, classes]. `lengths` [B] marks
        the later steps of each sample as padding. Arrays and lists are accepted. Raises a
        `UserError` for a wrong shape, NaN or infinity.
        """
        x = self._checked(inputs, "steps", "batch")
        ends = self._checked_lengths(lengths, x)
        if not self.network.task.continuous:
            return self.network(x, None, ends)[0]
        windows, state = [], None
        for window in x.split(self.steps):  # As in training, where the step count restarts.
            logits, state = self.network(window, detached(state, next_window=True))
            windows.append(logits)
        return torch.cat(windows)

    def step(self, inputs: Any, state: StepState | None = None) -> tuple[Tensor, StepState]:
        """Advance by one time step of features [B, F] or tokens [B].

        Returns the logits [B, classes] for the sequence so far, and the state to pass to the next
        call. `state` is None at the start of a sequence.
        """
        network, x = self.network, self._checked(inputs, "batch")
        steps, carried, summed, held, before = state or StepState()
        if network.task.continuous and steps % self.steps == 0:
            held, before = (), detached(carried, next_window=True)
            carried = before
        if not self.streams:
            logits, carried = network(torch.stack([*held, x]), before)
            logits = logits[-1] if network.task.per_step else logits
            return logits, StepState(steps + 1, carried, summed, (*held, x), before)
        features, body = network.features(x[None], carried.body if carried else None, None)
        logits = (1 - network.readout_decay) * network.decoder(features)[0]
        if carried and carried.readout is not None:
            logits = logits + network.readout_decay * carried.readout
        state = StepState(steps + 1, NetworkState(body, logits), summed + logits)
        if network.task.per_step or network.readout == "last":
            return logits, state
        return (summed + logits) / (state.steps if network.readout == "mean" else 1), state

    def record(
        self,
        inputs: Any,
        targets: Any = None,
        lengths: Any = None,
        layers: Sequence[str] | str | None = None,
    ) -> dict[str, Recording]:
        """Run the model, and return each spiking layer's spikes and state at every step, by name.

        `layers` chooses among them, or names other modules of the body. With `targets`, each
        recording also holds the norm of the loss's gradient at every step. Raises a `UserError`
        for an unknown layer or targets of the wrong shape.

            model.record(x)["layers.0"].spikes  # [T, B, N]
        """
        modules = dict(self.network.body.named_modules())
        names = [layers] if isinstance(layers, str) else layers or list(self.layers)
        if not names or not set(names) <= modules.keys():
            raise UserError(
                f"Pass as `layers` some of: {', '.join(map(repr, modules))}. "
                f"Found {list(names)}; '' is the whole body."
            )

        def loss() -> Tensor | None:
            logits = self(inputs, lengths)
            return None if targets is None else self._loss(logits, targets, lengths)

        return record({name: modules[name] for name in names}, self, loss, targets is not None)

    @cached_property
    def streams(self) -> bool:
        """Whether `step` takes constant time. If not, each call reruns the sequence so far."""
        body, like = self.network.body, self.network.decoder.weight
        return (
            body.streams
            and not lapse(body, "streams")
            and not any(impurity(layer, like) for layer in self.layers.values())
            and all(
                layer.streams or _streams_in_evaluation(layer, self.steps, like)
                for layer in self.layers.values()
            )
        )

    def _loss(self, logits: Tensor, targets: Any, lengths: Any) -> Tensor:
        wanted = torch.as_tensor(targets)
        axes = logits.dim() - 1
        if wanted.shape[:axes] != logits.shape[:axes]:
            raise UserError(
                f"Expected targets of shape {list(logits.shape[:axes])}, "
                f"found {list(wanted.shape)}."
            )
        dtype = logits.dtype if wanted.is_floating_point() else torch.int64
        wanted = wanted.to(dtype).to(logits.device)
        if self.network.task.per_step and lengths is not None:
            mask = padding_mask(torch.as_tensor(lengths).long().to(logits.device), len(logits))
            return self.network.task.loss(logits[mask], wanted[mask])
        return self.network.task.loss(logits.flatten(0, axes - 1), wanted.flatten(0, axes - 1))

    def _checked(self, inputs: Any, *axes: str) -> Tensor:
        like, encoded = self.network.decoder.weight, self.network.encoder is not None
        x = torch.as_tensor(inputs)  # It may be float64, which some devices (MPS) lack.
        if encoded and x.dim() == len(axes) and x.numel() and not x.is_floating_point():
            return x.to(like.device, torch.int64)
        if x.shape[len(axes) :] != (self.features,) or not x.numel():
            tokens = f"tokens [{', '.join(axes)}] or " if encoded else ""
            raise UserError(
                f"Expected {tokens}inputs of shape [{', '.join(axes)}, {self.features}], "
                f"found {x.dtype} of shape {list(x.shape)}."
            )
        if not x.isfinite().all():  # A threshold would turn them into plausible logits.
            raise UserError("The inputs hold NaN or infinity. Fill in or drop those values.")
        if self.scaling is not None:
            offset, divisor = self.scaling
            x = (x.cpu() - offset) / divisor
        return x.to(like.dtype).to(like.device)

    def _checked_lengths(self, lengths: Any, x: Tensor) -> Tensor | None:
        if lengths is None:
            return None
        ends = torch.as_tensor(lengths).long().to(x.device)
        if ends.shape != x.shape[1:2] or ends.min() < 1 or ends.max() > len(x):
            raise UserError(f"Expected {x.shape[1]} lengths from 1 to {len(x)}, found {ends}.")
        return ends


@torch.no_grad()
def _streams_in_evaluation(layer: SpikingLayer, steps: int, like: Tensor) -> bool:
    """Whether a layer that needs whole sequences in training, as for batch norm, streams now."""
    if not (layer.neuron.stepwise and layer.neuron.carries_state):
        return False
    shape = (steps, 1, layer.spec.in_features or layer.width)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like)
    state = layer.initial_state(1, like)
    whole, after = layer.feed(x, state)
    stepped = torch.cat([layer.feed(x[t : t + 1], state, t)[0] for t in range(steps)])
    keeps_state = all(after[name] is state[name] for name in state if name not in TRACES)
    return keeps_state and torch.allclose(whole, stepped, rtol=1e-3, atol=1e-4)
