"""A trained network that takes whole sequences or one step at a time."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.errors import UserError
from ..base.files import PathLike
from ..contracts.path_task import PathTask
from ..contracts.state import detached
from ..data.batches import Batch, Data, padding_mask
from ..data.schema import Target
from ..layers.layer import SpikingLayer
from ..network.network import Network
from ..plugin.registry import existing_path, logger
from ..runs.config.settings import Settings
from .inputs import as_tensor, checked_lengths, finite_features
from .recording import Recording, record
from .same_data import load_again
from .streaming.step import Trained
from .streaming.stepper import Stepper, StepState
from .units import Units, Unscaled

if TYPE_CHECKING:
    import pandas as pd

_LARGE = 1e20
"""Raw values of this size might overflow when they are scaled."""


class TrainedModel(nn.Module):
    """The network of a stored run, as `ntb.load_model` returns it.

    It takes values, and gives real-valued predictions, in the units of the training file.
    `features`, `classes` and `steps` are the sizes that it was trained on. `channels` names its
    inputs and `class_names` its logits, where the data had names; `target` says what it predicts.

        logits = model(x)  # x is [steps, batch, features]
        logits, state = model.step(x[0])
        logits, state = model.step(x[1], state)
    """

    def __init__(
        self,
        network: Network,
        settings: Settings,
        shape: Data,
        data_dir: PathLike | None,
        stored_data: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.network, self.settings, self.data_dir = network, settings, data_dir
        self._stored_data = stored_data
        self.features, self.classes, self.steps = shape.features, shape.classes, shape.steps
        self.target, self.schema = shape.target, shape.schema
        self.channels = shape.schema.channels if shape.schema else ()
        is_classes = self.target and self.target.objective in ("classify", "multi-label")
        self.class_names = self.target.names if self.target and is_classes else shape.class_names
        self.input_units, self.output_units = Units(shape.scaling), Units.of_target(self.target)
        self.trained = Trained(
            network, self.features, self.steps, self.input_units, self.output_units
        )
        self._takes_rows = self.features == 1 and not self.trained.takes_tokens
        """Whether inputs may leave out the axis of channels."""
        self._steppers: dict[int | None, Stepper] = {}

    @property
    def layers(self) -> dict[str, SpikingLayer]:
        """The spiking layers, by name."""
        return self.network.spiking_layers()

    def load_data(self) -> Data:
        """Load the training, validation and test splits, in the units that the model takes.

        Raises `UserError` if they are no longer those that the model was trained and tested on.
        """
        data = load_again(self.settings, self._stored_data, self.data_dir)[1]
        inputs, outputs = Units(data.scaling), Units.of_target(data.target)
        if not (inputs.scaling or outputs.scaling):
            return data

        def unscaled(batch: Batch) -> Batch:
            return Batch(
                inputs.unscaled(batch.inputs), outputs.unscaled(batch.targets), batch.lengths
            )

        splits = data.train, data.valid, data.test
        train, valid, test = (Unscaled(s, unscaled, inputs) for s in splits)
        target = data.target and replace(data.target, scaling=None)
        return replace(data, train=train, valid=valid, test=test, scaling=None, target=target)

    def forward(self, inputs: Any, lengths: Any = None) -> Tensor:
        """Return logits or real values [B, classes] for features [T, B, F] or tokens [T, B].

        With a target at every step, the result is [T, B, classes]. A model of one channel also
        takes a row for each sample, [B, T]. A sample ends after its `lengths` [B], or else where
        a tail of NaN begins. Arrays and lists are accepted. Raises a `UserError` for a wrong
        shape, and for any other NaN or infinity.
        """
        return self.trained.in_units(self._outputs(*self._sequences(inputs, lengths)))

    def step(
        self, inputs: Any, state: StepState | None = None, *, forget: int | None = None
    ) -> tuple[Tensor, StepState]:
        """Advance by one time step of features [B, F] or tokens [B].

        Returns what `forward` gives for the sequence so far, [B, classes], and the state to pass
        to the next call. `state` is None at the start. A sample that has ended in NaN keeps its
        last output. With `forget`, the readout pools about that many of the latest steps.
        """
        if (stepper := self._steppers.get(forget)) is None:
            stepper = self._steppers[forget] = Stepper(self.trained, forget)
        x, ended = as_tensor(inputs), None
        if x.dim() == 1 and self._takes_rows:
            x = x[:, None]
        # Most steps need only this test, which a NaN fails too.
        if not (
            state
            and x.shape == state.shape
            and state.ended is None
            and abs(x.sum().item()) < _LARGE
        ):
            x, ended = self._checked_step(x, state)
            state = state or stepper.start(x, self.streams)
            if ended is not None and ended.all():
                return state.output, state._replace(ended=ended)
        after = stepper.advance(x, state)
        if ended is not None:
            output = state.output.where(ended.to(after.output.device), after.output)
            after = after._replace(output=output, ended=ended)
        return after.output, after

    def _checked_step(self, x: Tensor, state: StepState | None) -> tuple[Tensor, Tensor | None]:
        """One step's inputs with zeros for the samples that have ended, and those [B, 1] if any."""
        x, ended = self._shaped(x, "batch"), None
        if state and len(x) != state.shape[0]:
            raise UserError(f"The state is of {state.shape[0]} samples, and the step of {len(x)}.")
        if x.dim() > 1 and state:
            ended = x.isnan().all(1, keepdim=True).cpu()
            if state.ended is not None and (state.ended & ~ended).any():
                raise UserError("A sample goes on after a step of NaN. Fill that step in.")
            x = x.masked_fill(ended.to(x.device), 0)
        self._scaled(x[None], None)  # It refuses any other NaN.
        return x, ended if ended is not None and ended.any() else None

    @torch.no_grad()
    def predict(self, path: PathLike) -> "pd.DataFrame":
        """Read a new file as the training file was read, and return the table of `ntb predict`.

        Its column `prediction` holds class names, or values in the file's units. The others say
        which sample, window or step a row is for. Raises a `UserError` if the file does not fit
        the model, or the run was not trained on a file.

            model.predict("new.csv")["prediction"]
        """
        from .predictions import prediction_table  # pandas is slow to import.

        task = self.network.task
        if not isinstance(task, PathTask):
            raise UserError(
                f"This run was trained on the task {task.name}, not on a file, so it cannot read "
                "one. In Python, call ntb.load_model(RUN) on the values."
            )
        if self.schema is None:
            raise UserError(
                f"This run does not record how {task.path} was read, so the columns of another "
                "file cannot be matched. Train it again, or call ntb.load_model(RUN) on the values."
            )
        found = task.read(existing_path(os.fspath(path)), self.schema)
        for warning in found.warnings:
            logger.warning("Warning: %s", warning)

        def decide(inputs: Tensor, lengths: Tensor) -> Tensor:
            outputs = self._outputs(*self._sequences(inputs, lengths)).cpu()
            return self.output_units.unscaled(task.target_objective.decide(outputs))

        names = self.class_names or tuple(map(str, range(self.classes)))
        target = self.target or Target("classify", names, task.per_step)
        return prediction_table(found, target, decide, self.settings.keys.batch_size)

    def for_network(self, batch: Batch) -> Batch:
        """Return a batch with its inputs checked and scaled, as `self.network` takes them."""
        x, lengths = self._sequences(batch.inputs, batch.lengths)
        return batch._replace(inputs=x, lengths=lengths)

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
            x, ends = self._sequences(inputs, lengths)
            outputs = self._outputs(x, ends)
            return None if targets is None else self._loss(outputs, targets, ends)

        return record({name: modules[name] for name in names}, self, loss, targets is not None)

    @cached_property
    def streams(self) -> bool:
        """Whether `step` takes constant time. If not, each call reruns the sequence so far."""
        return self.trained.step_refusal() is None

    @property
    def _like(self) -> Tensor:
        return self.network.decoder.weight

    def _outputs(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        """The network's outputs for scaled inputs."""
        if self.network.task.continuous:
            windows, state = [], None
            for window in x.split(self.steps):  # As in training, where the step count restarts.
                logits, state = self.network(window, detached(state, next_window=True))
                windows.append(logits)
            return torch.cat(windows)
        # A method with parameters for each step has none for padding beyond the training length.
        steps = len(x) if lengths is None else max(self.steps, int(lengths.max()))
        logits = self.network(x[:steps], None, lengths)[0]
        if self.network.task.per_step and steps < len(x):
            return functional.pad(logits, (0, 0, 0, 0, 0, len(x) - steps))
        return logits

    def _loss(self, outputs: Tensor, targets: Any, lengths: Tensor | None) -> Tensor:
        wanted, axes = as_tensor(targets), outputs.dim() - 1
        shape = outputs.shape if self.output_units.scaling else outputs.shape[:axes]
        if wanted.shape[: len(shape)] != shape:
            raise UserError(f"Expected targets of shape {list(shape)}, found {list(wanted.shape)}.")
        wanted = self.output_units.scaled(wanted)
        wanted = wanted.to(outputs.dtype if wanted.is_floating_point() else torch.int64)
        wanted = wanted.to(outputs.device)
        if self.network.task.per_step and lengths is not None:
            mask = padding_mask(lengths, len(outputs))
            return self.network.task.loss(outputs[mask], wanted[mask])
        return self.network.task.loss(outputs.flatten(0, axes - 1), wanted.flatten(0, axes - 1))

    def _sequences(self, inputs: Any, lengths: Any) -> tuple[Tensor, Tensor | None]:
        """A user's sequences as the network takes them, and their lengths."""
        x = as_tensor(inputs)
        # [n, 1] is more likely one sample without its batch axis than n samples of one step.
        if x.dim() == 2 and self._takes_rows and (x.shape[1] > 1 or self.steps == 1):
            x = x.T[..., None]
        ends = checked_lengths(lengths, self._shaped(x, "steps", "batch"))
        return self._scaled(x, ends), None if ends is None else ends.to(self._like.device)

    def _shaped(self, x: Tensor, *axes: str) -> Tensor:
        is_tokens = self.trained.takes_tokens and x.dim() == len(axes) and not x.is_floating_point()
        if not (x.numel() and (is_tokens or x.shape[len(axes) :] == (self.features,))):
            tokens = f"tokens [{', '.join(axes)}] or " if self.trained.takes_tokens else ""
            raise UserError(
                f"Expected {tokens}inputs of shape [{', '.join(axes)}, {self.features}], "
                f"found {x.dtype} of shape {list(x.shape)}."
            )
        return x

    def _scaled(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        x = self.trained.scaled(x, 2)
        return x if x.dim() == 2 else finite_features(x, lengths)
