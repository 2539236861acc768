"""An encoder, an architecture's body and a readout. `forward` defines the right answer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.errors import UserError
from ..base.memory import FLOAT_BITS
from ..base.precision import Precision, dense_products
from ..base.torch_private import module_tree
from ..contracts.architecture import Architecture, Readout
from ..contracts.encoder import Encoder
from ..contracts.shortcuts import lapse, runs_as
from ..contracts.task import Task
from ..data.batches import Batch, padding_mask
from ..layers.layer import SpikingLayer
from ..layers.synapses import is_dense
from .filters import Filter, FilterState, FixedFilter
from .readout import LINEAR_READOUTS, counted_steps, pool, scores, time_weights


class Encoding(NamedTuple):
    """How many input steps an `Encoder` has seen, and its own state."""

    steps: int = 0
    state: Any = None


class NetworkState(NamedTuple):
    """What a network carries from one call to the next."""

    body: Any
    readout: Tensor | None = None
    """The latest logits, which answer the input steps for which an `Encoder` gives no output."""
    encoding: Encoding | None = None
    filter: FilterState | None = None
    each_step: Tensor | None = None
    """Under the readout `step-loss`, the logits [T, B, classes] of which the loss is taken."""


class NoDecoder(nn.Linear):
    """For a body that gives logits itself. Its empty weight still tells the device and dtype."""

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.register_buffer("weight", torch.empty(0, 0), persistent=False)
        self.in_features = self.out_features = 0
        self.register_parameter("bias", None)

    def forward(self, input: Tensor) -> Tensor:
        return input


class Model(nn.Module):
    """The parts of a `Network`, and the plain way through them.

    `encoder` is the run's `Encoder`, the task's own module, or None. An `Encoder` may give the body
    more or fewer steps than the inputs have.
    """

    chunk_steps = 80
    """The length of a chunk, where a sequence need not be held whole."""
    switched_off: frozenset[str] = frozenset()
    """Shortcuts that no plan may take, by their names in `StepPlan.declined`."""
    replay_fault: str | None = None
    """Why a training step cannot be replayed on the CPU, if an attempt to record one has shown."""
    weight_bits, sparsity = FLOAT_BITS, 0.0
    """The run's keys of these names, by which the weights' footprint and energy are counted."""

    def __init__(
        self,
        task: Task,
        encoder: nn.Module | None,
        body: Architecture,
        decoder: nn.Linear,
        *,
        readout: Readout,
        readout_filter: Filter | None,
        readout_skip: int,
        rate_penalty: float,
        precision: Precision = "float32",
    ) -> None:
        super().__init__()
        self.task, self.encoder, self.body, self.decoder = task, encoder, body, decoder
        self.readout, self.readout_filter, self.readout_skip = readout, readout_filter, readout_skip
        self.rate_penalty, self.precision = rate_penalty, precision

    @property
    def readout_decay(self) -> float:
        """The decay of a fixed filter, or 0 if there is no such filter."""
        return self.readout_filter.decay if isinstance(self.readout_filter, FixedFilter) else 0.0

    def forward(
        self, inputs: Tensor, state: NetworkState | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, NetworkState]:
        """Return logits [B, classes], or [T, B, classes] on a per-step task, and the state."""
        body, latest, before, filtered, _ = state = state or NetworkState(None)
        x, lengths, encoding = self.encode(inputs, before, lengths)
        if not len(x) and latest is not None:  # The encoder waits for more input.
            return latest.expand(len(inputs), -1, -1), state._replace(encoding=encoding)
        features, body = self.features(x, body, lengths)
        if not self.decodes_each_step:
            weights = self.time_weights(features, lengths)
            if is_dense(self.decoder):
                logits = self.decode(pool(features, weights), weights)
            else:
                logits = pool(self.decoder(features), weights)
            return logits, NetworkState(body, None, encoding)
        logits = self.decode_steps(features).to(features.dtype)
        filtered = filtered if self.task.per_step else None
        logits, filtered = self.filter_steps(logits, filtered, lengths)
        if not self.task.per_step:
            pooled, each_step = self.pool_steps(logits, lengths)
            return pooled, NetworkState(body, None, encoding, None, each_step)
        if encoding is None:
            return logits, NetworkState(body, filter=filtered)
        # Each input step is answered by the body's latest step, which an earlier call may have run.
        start = encoding.steps - len(inputs)
        seen = torch.arange(start + 1, encoding.steps + 1, device=logits.device)
        known = torch.cat([logits[:1] if latest is None else latest[None], logits])
        answers = known[self.body_steps(seen) - self.body_steps(start)]
        return answers, NetworkState(body, logits[-1], encoding, filtered)

    def loss(
        self, logits: Tensor, targets: Tensor, state: NetworkState | None, lengths: Tensor | None
    ) -> Tensor:
        """The task's loss of a prediction, or under `step-loss` its sum over the steps that count.

        `state` came with the logits, and `lengths` are those of the inputs.
        """
        if state is None or (steps := state.each_step) is None:
            return self.task.loss(logits, targets)
        wanted = targets.expand(len(steps), *targets.shape)
        if lengths is None:  # A mask would wait for the device.
            first = min(self.readout_skip, len(steps) - 1)
            rows, wanted = steps[first:].flatten(0, 1), wanted[first:].flatten(0, 1)
        else:
            counted = counted_steps(steps, self.body_steps(lengths), self.readout_skip)
            rows, wanted = steps[counted], wanted[counted]
        weigh = self.task.target_objective.loss_weights
        steps_a_sample = (weigh(wanted).sum() / weigh(targets).sum()).nan_to_num()
        return self.task.loss(rows, wanted) * steps_a_sample

    @property
    def decodes_each_step(self) -> bool:
        """Whether the logits of every step are needed, and not only those of pooled features."""
        return self.task.per_step or self.pooling_refusal() is not None

    @property
    def leaky_filter(self) -> Filter | None:
        """The readout's filter, if it is the plain leaky integrator that shortcuts compute."""
        found = self.readout_filter
        return found if found is not None and runs_as(found, Filter) else None

    def pooling_refusal(self) -> str | None:
        """Why a sequence's logits are no sum of its steps' under `time_weights`, or None."""
        if self.readout not in LINEAR_READOUTS:
            return f"the readout {self.readout} needs the logits of every step"
        found = self.readout_filter
        if found is None or isinstance(self.leaky_filter, FixedFilter):
            return None
        return f"the filter {found.name} needs the logits of every step"

    def pool_steps(self, logits: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A sequence's prediction from its filtered logits; and those, if the loss needs them."""
        pooled = scores(self.readout, logits, lengths, self.readout_skip)
        return pooled, logits if self.readout == "step-loss" else None

    def filter_steps(
        self, logits: Tensor, state: FilterState | None, lengths: Tensor | None
    ) -> tuple[Tensor, FilterState | None]:
        """The logits of every step after the filter, and the filter's state."""
        if self.readout_filter is None:
            return logits, None
        return self.readout_filter(logits, state, padding_mask(lengths, len(logits)))

    def spiking_layers(self) -> dict[str, SpikingLayer]:
        """Every spiking layer of the body, by its path there."""
        return {n: m for m, n in module_tree(self.body).items() if isinstance(m, SpikingLayer)}

    def chain(self) -> Sequence[SpikingLayer] | None:
        """The body's layers, if it now only runs them in turn and no subclass has changed that."""
        chain = None if lapse(self.body, "chain") else self.body.chain()
        layers = [part for part in chain or () if isinstance(part, SpikingLayer)]
        return layers if chain and len(layers) == len(chain) else None

    def parameter_count(self) -> int:
        """The number of parameters, without weights that a neuron's mask rules out."""
        unused = sum(layer.neuron.unused_parameters() for layer in self.spiking_layers().values())
        return sum(parameter.numel() for parameter in self.parameters()) - unused

    def body_steps(self, steps: Any) -> Any:
        """The steps that the body runs for this many input steps, an int or a tensor."""
        return self.encoder.out_steps(steps) if isinstance(self.encoder, Encoder) else steps

    def encode(
        self, inputs: Tensor, before: Encoding | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Encoding | None]:
        """The output of the `Encoder`, its lengths and its state. Without one, what was given."""
        if not isinstance(self.encoder, Encoder):
            return inputs, lengths, None
        start, state = before or Encoding()
        x, state = self.encoder(inputs, state)
        done = self.body_steps(start)
        steps = self.body_steps(start + len(inputs)) - done
        shape = (steps, inputs.shape[1], self.encoder.out_features)
        if x.shape != shape or x.dtype != inputs.dtype:
            raise UserError(
                f"{self.encoder.name} gave {x.dtype} of shape {list(x.shape)}. Its out_steps and "
                f"out_features promise {list(shape)}, and the dtype must stay {inputs.dtype}."
            )
        ends = None if lengths is None else self.body_steps(start + lengths) - done
        if (mask := padding_mask(ends, len(x))) is not None:
            x = x.where(mask[..., None], 0)
        return x, ends, Encoding(start + len(inputs), state)

    def encoded(self, batch: Batch) -> Batch:
        """A batch of whole sequences after the `Encoder`. Its targets stay as they are."""
        inputs, lengths, _ = self.encode(batch.inputs, None, batch.lengths)
        return batch._replace(inputs=inputs, lengths=lengths)

    def outline(self, batch: Batch) -> Batch:
        """The steps and lengths of `encoded(batch)`, without computing any values."""
        if not isinstance(self.encoder, Encoder):
            return batch
        steps, samples = batch.inputs.shape[:2]
        inputs = batch.inputs.new_empty(()).expand(self.body_steps(steps), samples)
        lengths = None if batch.lengths is None else self.body_steps(batch.lengths)
        return batch._replace(inputs=inputs, lengths=lengths)

    def embed(self, x: Tensor) -> Tensor:
        """The body's input [T, B, features]: encoded inputs, after any module of the task."""
        return x if self.encoder is None or isinstance(self.encoder, Encoder) else self.encoder(x)

    def features(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        """The body's output [T, B, out_features] for encoded inputs, and its state."""
        x = self.embed(x)
        with dense_products(self.precision, x.device):
            features, state = self.body(x, state, lengths)
        return features.to(self.decoder.weight.dtype), state

    def time_weights(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        """The weight [T, B] of each step of x in the prediction for a sequence."""
        return time_weights(self.readout, self.readout_decay, x, lengths, self.readout_skip)

    def decode(self, pooled: Tensor, weights: Tensor) -> Tensor:
        """Logits from features pooled with `weights`: a linear decoder commutes with pooling."""
        if self.body.has_readout:
            return pooled
        return functional.linear(pooled, self.decoder.weight) + self.pooled_bias(weights)

    def pooled_bias(self, weights: Tensor) -> Tensor:
        """The decoder's bias [B, classes], pooled over time."""
        bias = self.decoder.bias
        if bias is None:
            bias = self.decoder.weight.new_zeros(self.decoder.out_features)
        return weights.sum(0)[:, None] * bias

    def decode_steps(self, features: Tensor) -> Tensor:
        """The decoder's output at every step."""
        with dense_products(self.precision, features.device):
            return self.decoder(features)

    def rate_weights(self, batch: Batch) -> Tensor | None:
        """The weight [T, B] in the loss of a layer's mean output; None without a rate penalty."""
        if not self.rate_penalty:
            return None
        batch = self.outline(batch)
        real = time_weights("sum", 0, batch.inputs, batch.lengths)
        return real * (self.rate_penalty / max(1, len(self.spiking_layers())) / real.sum())

    @contextmanager
    def penalties(
        self, weights: Tensor | None, steps: slice = slice(None)
    ) -> Iterator[list[Tensor]]:
        """Collect the rate penalty, for these steps, of each layer that runs in the block."""
        found: list[Tensor] = []

        def collect(_: nn.Module, arguments: Any, output: tuple[Tensor, Any]) -> None:
            assert weights is not None
            own, spikes = weights[steps], output[0]
            if spikes.shape[:2] != own.shape:  # The layer has steps of its own.
                even = time_weights("sum", 0, spikes, arguments[2] if arguments[2:] else None)
                own = even * (own.sum() / even.sum())
            found.append((spikes.mean(-1) * own).sum())

        with ExitStack() as hooks:
            for layer in () if weights is None else self.spiking_layers().values():
                hooks.enter_context(layer.register_forward_hook(collect))
            yield found
