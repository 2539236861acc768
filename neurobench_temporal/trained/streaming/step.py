"""The streaming step: from one step's raw values and a flat state, the prediction so far."""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...base.devices import forked_random
from ...base.errors import UserError
from ...base.snapshot import undoing
from ...base.torch_private import has_hooks
from ...compiler.ir import Unsupported
from ...compiler.trace import cause
from ...contracts.encoder import Encoder
from ...contracts.shortcuts import runs_as
from ...contracts.state import detached
from ...layers.layer import SpikingLayer
from ...network.model import Model
from ...network.plan import body_refusal
from ...network.readout import running_scores
from ...network.streaming import single_step_refusal
from ..units import Units
from .parts import AsItIs, Chain, Flattened, Named, Part, SteppedLayer, plain_chain, with_layers

_LONGEST_HOP = 1 << 16


class Trained(NamedTuple):
    """A network, with the sizes and units of the data that it was trained on."""

    network: Model
    features: int
    steps: int
    input_units: Units
    output_units: Units

    @property
    def takes_tokens(self) -> bool:
        return not isinstance(self.network.encoder, Encoder | None)

    def scaled(self, x: Tensor, axes: int) -> Tensor:
        """The network's input for raw values, or for tokens, which have only this many axes."""
        like = self.network.decoder.weight
        if x.dim() == axes:
            return x.to(like.device, torch.int64)
        # The dtype changes first: x may be float64, which some devices (MPS) lack.
        return self.input_units.scaled(x).to(like.dtype).to(like.device)

    def in_units(self, outputs: Tensor) -> Tensor:
        return self.output_units.unscaled(outputs).to(outputs.dtype).to(outputs.device)

    def step_refusal(self) -> str | None:
        """Why the network cannot take a sequence one step at a time, or None."""
        reason = None if plain_chain(self.network) else body_refusal(self.network)
        return reason or single_step_refusal(self.network, self.steps)


class StreamingStep(nn.Module):
    """`prediction, *state = step(x, *state)`, with scaling, encoder, body and readout inside.

    x is [B, hop, features], or tokens [B, hop]. `hop` is the number of input steps after which the
    encoder has new output: 1, but for one like `log-mel`. `names` are those of the state's entries.
    With `forget`, the readout's total fades once it has that many input steps.

    This class calls the network's own modules, hooks and all, and carries their states as they
    are. Its hop is 1, and its prediction None while the encoder waits.
    """

    hop = 1

    def __init__(self, trained: Trained, forget: int | None = None) -> None:
        super().__init__()
        self.trained, network = trained, trained.network
        self.pool: Any = "last" if network.task.per_step else network.readout
        if forget is not None:
            if isinstance(forget, bool) or not isinstance(forget, int) or not 0 < forget < 2**24:
                raise UserError(f"forget must be from 1 to {2**24 - 1:,} steps, not {forget!r}.")
            if self.pool == "last":
                raise UserError(
                    "This model predicts from its latest step, so its readout has nothing to "
                    "forget. Leave forget out."
                )
        self.memory = forget and int(network.body_steps(forget))
        self.encoder, self.body, self.filter = self._parts()
        with forked_random(network.decoder.weight.device):
            self.names = tuple(self.initial_state(1))

    def _parts(self) -> tuple[Part | None, Part, Part | None]:
        network = self.trained.network

        def encode(x: Tensor, state: Any) -> tuple[Tensor, Any]:
            return network.encode(x, state)[::2]

        return (
            AsItIs("encoder", encode),
            AsItIs("body", functools.partial(network.features, lengths=None)),
            AsItIs("filter", functools.partial(network.filter_steps, lengths=None)),
        )

    def initial_state(self, batch: int) -> Named:
        """The state before the first step, by name."""
        like = self.trained.network.decoder.weight
        state: Named = {"steps": like.new_zeros(batch, 1, dtype=torch.int64)}
        for part in filter(None, (self.encoder, self.body, self.filter)):
            state |= part.initial(batch)
        if self.pool != "last":
            state["total"] = self._no_total(batch)
        return state

    def _no_total(self, batch: int) -> Tensor:
        return self.trained.network.decoder.weight.new_zeros(batch, 1)

    def forward(self, x: Tensor, *values: Any) -> tuple[Any, ...]:
        trained, network = self.trained, self.trained.network
        state = dict(zip(self.names, values, strict=True))
        steps, prediction = state["steps"], None
        x = trained.scaled(x.flatten(0, 1), 1).unflatten(0, (-1, self.hop)).transpose(0, 1)
        x = self.encoder(x, state, steps) if self.encoder else x
        if len(x):
            done = network.body_steps(steps)
            logits = self._logits(x, state, done)
            logits = self.filter(logits, state, done) if self.filter else logits
            prediction = trained.in_units(self._pooled(logits, state, done))
        state["steps"] = steps + self.hop
        return prediction, *state.values()

    def _logits(self, x: Tensor, state: Named, done: Tensor) -> Tensor:
        network = self.trained.network
        if network.task.continuous and int(state["steps"][0]) % self.trained.steps == 0:
            state["body"] = detached(state["body"], next_window=True)
        return network.decode_steps(self.body(x, state, done)).to(network.decoder.weight.dtype)

    def _pooled(self, logits: Tensor, state: Named, done: Tensor) -> Tensor:
        if self.pool == "last":
            return logits[-1]
        skip = self.trained.network.readout_skip
        scores, state["total"] = running_scores(
            self.pool, logits, state["total"], done, skip, self.memory
        )
        return scores


class PureStep(StreamingStep):
    """The streaming step as tensor arithmetic alone, which can be traced.

    Each entry of the state is a tensor with the batch as its first axis. `example` is an input for
    one sample. Raises `Unsupported`, naming the part, if the network has no such form.
    """

    def _parts(self) -> tuple[Part | None, Part, Part | None]:
        network = self.trained.network
        if reason := own_code(network) or self.trained.step_refusal():
            raise Unsupported(reason)
        with undoing(network.encoder, network.body) as before:
            try:
                with torch.no_grad(), forked_random(network.decoder.weight.device):
                    parts = self._tried_parts()
            except Unsupported:
                raise
            except Exception as error:
                raise Unsupported(f"a single step fails: {cause(error)}") from error
            if changed := before.changed():
                raise Unsupported(f"its step changes {changed}, which is no part of its state")
        return parts

    def _tried_parts(self) -> tuple[Part | None, Part, Part | None]:
        """Make the parts, running each on an example."""
        trained, network = self.trained, self.trained.network
        self.hop, like = _hop(network), network.decoder.weight
        window = int(network.body_steps(trained.steps)) if network.task.continuous else None
        if window and trained.steps % self.hop:
            raise Unsupported(f"the windows of {network.task.name} end within a hop of its encoder")
        self.limits: dict[str, int] = {}
        """The body steps for which each method has parameters. The caller must keep to them."""
        layers = network.spiking_layers()
        stepped = {name: SteppedLayer(a, window, self.limits) for name, a in layers.items()}
        self.example = (
            torch.zeros(1, self.hop, dtype=torch.int64)
            if trained.takes_tokens and trained.features == 1
            else torch.zeros(1, self.hop, trained.features)
        )
        x = trained.scaled(self.example.transpose(0, 1), 2)
        encoder = body = readout_filter = None
        if isinstance(network.encoder, Encoder):
            encoder, x = self._flattened("encoder", network.encoder, network.encoder, x)
        x = _without_draws(network.task.name, like, network.embed, x)
        for name, layer in layers.items():
            row = like.new_zeros(1, 1, layer.spec.in_features or layer.width)
            _without_draws(f"{layer.neuron.name} in {name}", like, stepped[name], row)
        if chain := plain_chain(network):
            body = Chain({name: stepped[name] for name in chain}, like)
            x = like.new_zeros(len(x), 1, network.body.out_features)
        else:
            run = functools.partial(_without_lengths, with_layers(network.body, stepped))
            body, x = self._flattened("body", network.body, run, x)
        x = network.decoder(x)
        self.outputs = x.shape[-1]
        if (found := network.readout_filter) is not None:
            run = functools.partial(_without_lengths, found)
            readout_filter, _ = self._flattened("filter", found, run, x)
        hops = [rows // network.body_steps(1) for rows in self.limits.values() if not window]
        self.longest = min(hops) * self.hop if hops else None
        """The most input steps that a stream may have."""
        return encoder, body, readout_filter

    def _flattened(self, role: str, method: Any, run: Any, x: Tensor) -> tuple[Any, Tensor]:
        like = self.trained.network.decoder.weight
        y, _ = _without_draws(f"the {role} {method.name}", like, run, x, None)
        try:
            return Flattened(role, run, x), y
        except Unsupported as error:
            raise Unsupported(f"in {method.name}, {error}") from None

    def _no_total(self, batch: int) -> Tensor:
        return self.trained.network.decoder.weight.new_zeros(batch, self.outputs)

    def _logits(self, x: Tensor, state: Named, done: Tensor) -> Tensor:
        network = self.trained.network
        return network.decoder(self.body(network.embed(x), state, done))


def own_code(network: Model) -> str | None:
    """Why only the network's own modules may run it, or None."""
    for path, module in network.named_modules():
        if module.training:
            return f"{path or 'the network'} is in training mode"
        if has_hooks(module):
            return f"{path or 'the network'} has a hook"
        if isinstance(module, SpikingLayer):
            if not runs_as(module, SpikingLayer) or type(module).run is not SpikingLayer.run:
                return f"{path} has a forward of its own"
            if module.form is not None:
                return f"{path} comes from ntb.spiking_layer, not from the blueprint's"
            if module.activity or module.step_observer:
                return f"{path} is being watched"
    return None if network.precision == "float32" else f"it computes in {network.precision}"


def _without_lengths(module: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    return module(x, state, None)


def _hop(network: Model) -> int:
    """The input steps from one output of the encoder to the next."""
    steps = torch.arange(1, 2 * _LONGEST_HOP + 2)
    outputs = network.body_steps(steps)
    hop = int((outputs == outputs[0]).sum())
    if hop > _LONGEST_HOP or not torch.equal(outputs, outputs[0] * ((steps - 1) // hop + 1)):
        raise Unsupported("its encoder gives its steps at no fixed interval")
    return hop


def _without_draws(name: str, like: Tensor, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the function's result, or raise `Unsupported` if it draws random numbers."""

    def next_draws() -> tuple[float, ...]:
        on_device = torch.rand((), device=like.device).item()
        return random.random(), np.random.rand(), torch.rand(()).item(), on_device

    with forked_random(like.device):
        untouched = next_draws()
    result = function(*arguments)
    if next_draws() != untouched:
        raise Unsupported(f"{name} draws random numbers")
    return result
