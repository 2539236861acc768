"""Decides how one step runs. A shortcut is taken only where it gives the plain route's result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import nn

from ..base.torch_private import has_hooks, module_tree
from ..compiler.cache import has_drawn, impurity
from ..contracts.backend import StackBackend
from ..contracts.encoder import Encoder
from ..contracts.rule import LearningRule
from ..contracts.shortcuts import lapse, runs_as
from ..data.batches import Batch
from ..layers.backend_choice import LayerPlan, plan_layer
from ..layers.dropout import Dropout, LockedDropout
from ..layers.layer import SpikingLayer
from ..layers.placement import placed
from ..layers.synapses import is_dense
from .folding import fold_refusal, stacked_place
from .model import Model

STACK, LAST_STEP, TIME_CHUNKS = "stack", "last step", "time chunks"
FUSED_LOSS, LOSS_CHUNKS, REPLAY = "fused loss", "loss chunks", "graph replay"
_MOST_STACKED_CLASSES = 1024
_MOST_TAPED_INPUTS = 1 << 21
_DROPOUTS = (Dropout, LockedDropout)


@dataclass(frozen=True)
class StepPlan:
    """How a network runs one batch. `network.plan(batch, rule)` makes it."""

    layers: Mapping[str, LayerPlan]
    """The backend of each spiking layer, and the place of its input synapses."""
    body: Literal["stack", "last step", "layers"]
    """All layers in one fused kernel; `last_output`; or the body's `forward`."""
    time: Literal["whole", "chunks", "steps"]
    """The sequence at once; in chunks, to bound memory; or with an update at every step."""
    loss: Literal["fused", "chunks", "task"]
    """Inside the stack; on a part of the logits at a time; or the task's `loss` on all of them."""
    replayable: bool
    """Whether a recording, which on a GPU is a CUDA graph, may stand in for the step."""
    taken: tuple[str, ...]
    declined: Mapping[str, str]
    """The reason for each shortcut that is not taken."""
    chain: Sequence[nn.Module]
    """The layers of a stack, and the dropout after them."""

    def describe(self) -> dict[str, Any]:
        """The plan as `result.json` has it."""
        layers = self.layers.items()
        return {
            "layers": {
                name: {"backend": plan.backend.name, "input": plan.layer.input_place}
                for name, plan in layers
            },
            **{key: getattr(self, key) for key in ("body", "time", "loss", "replayable")},
            "declined": {
                **{f"{n} on {b}": why for n, plan in layers for b, why in plan.declined.items()},
                **self.declined,
            },
        }


def plan_step(model: Model, batch: Batch, rule: LearningRule | None, carries: bool) -> StepPlan:
    """The plan for training on this batch under `rule`, or without one for predicting it.

    `carries` says that a state comes in, or that the final one is needed.

    It is made anew for every step, since hooks and attributes may change at any time. What is
    costly, tracing a layer and trying its kernel, is cached.
    """
    facts = _Facts(model, batch, rule, carries)
    taken: list[str] = []
    declined: dict[str, str] = {}

    def takes(shortcut: str, refusal: Callable[[], str | None]) -> bool:
        if reason := "it is switched off" if shortcut in model.switched_off else refusal():
            declined[shortcut] = reason
        else:
            taken.append(shortcut)
        return not reason

    body: Any = "layers"
    time: Any = "whole"
    loss: Any = "task"
    if getattr(rule, "update_every_step", False):
        time = "steps"
    elif takes(STACK, facts.stack_refusal):
        body = STACK
        loss = "fused" if rule is not None and takes(FUSED_LOSS, facts.fused_loss_refusal) else loss
    elif takes(LAST_STEP, facts.last_step_refusal):
        body = LAST_STEP
    elif takes(TIME_CHUNKS, facts.time_chunks_refusal):
        time = "chunks"
    elif rule is not None and model.task.per_step and takes(LOSS_CHUNKS, facts.loss_chunks_refusal):
        loss = "chunks"
    replayable = takes(REPLAY, facts.graph_refusal if facts.like.is_cuda else facts.tape_refusal)
    layers = facts.stacked if body == STACK else facts.layers
    chain = facts.chain if body == STACK else ()
    return StepPlan(layers, body, time, loss, replayable, tuple(taken), declined, chain)


def chunk_refusal(model: Model) -> str | None:
    """Why a sequence might give another result in chunks than whole, or None."""
    return body_refusal(model) or _hook(model) or parts_refusal(model, lambda layer: layer.streams)


def body_refusal(model: Model) -> str | None:
    """Why the body's `forward` might not carry its state from one chunk to the next, or None."""
    if not model.body.streams:
        return f"{model.body.name} needs the whole sequence"
    return lapse(model.body, "streams")


def parts_refusal(model: Model, streams: Callable[[SpikingLayer], bool]) -> str | None:
    """The same of the `Encoder` and the spiking layers, whose methods `streams` judges."""
    if reason := encoder_refusal(model):
        return reason
    for name, layer in model.spiking_layers().items():
        if not streams(layer):
            methods = " and ".join(method.name for method in (layer.neuron, layer.norm) if method)
            return f"{name}, of {methods}, needs the whole sequence"
        if reason := impurity(layer, model.decoder.weight):
            return f"{name} may keep state of its own: {reason}"
    return None


def encoder_refusal(model: Model) -> str | None:
    """Why the `Encoder` might give another result in chunks than whole, or None."""
    if not isinstance(encoder := model.encoder, Encoder):
        return None
    if not encoder.streams:
        return f"{encoder.name} needs the whole sequence"
    return lapse(encoder, "streams")


def encoder_gradient_refusal(model: Model) -> str | None:
    """Why the `Encoder` would let a gradient pass from one chunk to another, or None."""
    if not isinstance(encoder := model.encoder, Encoder):
        return None
    if any(parameter.requires_grad for parameter in encoder.parameters()):
        return f"{encoder.name} has parameters that learn"
    if model.task.per_step and encoder.out_steps(2) < 2 * encoder.out_steps(1):
        return f"{encoder.name} gives one output for several targets"
    return None


def _hook(model: Model) -> str | None:
    for module, path in module_tree(model).items():
        if has_hooks(module):
            return f"{path or 'the network'} has a hook"
    return None


class _Facts:
    """Each method says why a shortcut does not hold for this step, or returns None."""

    def __init__(
        self, model: Model, batch: Batch, rule: LearningRule | None, carries: bool
    ) -> None:
        self.carries, self.input_count, batch = carries, batch.inputs.numel(), model.outline(batch)
        self.model, self.batch, self.rule, self.task = model, batch, rule, model.task
        self.like = model.decoder.weight.new_empty(()).expand(*batch.inputs.shape[:2], 1)
        self.modules = model.spiking_layers()
        self.layers = {name: plan_layer(layer, self.like) for name, layer in self.modules.items()}
        self.stacked: dict[str, LayerPlan] = {}
        self.chain: Sequence[nn.Module] = ()

    @cached_property
    def hook(self) -> str | None:
        return _hook(self.model)

    @cached_property
    def skipped_code(self) -> str | None:
        """User code that only the network's own `forward` would call."""
        if self.hook:
            return self.hook
        if not runs_as(self.model, Model):
            return "the network has a forward of its own"
        decoder = self.model.decoder
        if self.model.body.has_readout or is_dense(decoder):
            return None
        # Routes of a per-step task do call the decoder, but on chunks of time.
        if self.task.per_step and not getattr(decoder, "spans_time", True):
            return lapse(decoder, "spans_time")
        return "the decoder has a forward of its own"

    def stack_refusal(self) -> str | None:
        body, names = self.model.body, {layer: name for name, layer in self.modules.items()}
        if reason := lapse(body, "chain") or self.step_decoder_refusal() or self.skipped_code:
            return reason
        self.chain = body.chain() or ()
        chain: list[Any] = [part for part in self.chain if not runs_as(part, *_DROPOUTS)]
        if not chain or runs_as(self.chain[0], *_DROPOUTS):
            return f"{body.name} is no plain chain of spiking layers"
        if len(set(chain)) < len(chain) or not all(runs_as(a, SpikingLayer) for a in chain):
            return "a part of the chain is repeated, is no layer, or has a forward of its own"
        drops = len(chain) < len(self.chain)
        if drops and self.needs_rates:
            return "firing rates are those before dropout"
        plans = {names[layer]: self.layers[names[layer]] for layer in chain}
        backend = plans[names[chain[0]]].backend
        for name, plan in plans.items():
            layer = self.modules[name]
            if plan.backend is not backend or not isinstance(backend, StackBackend):
                return f"{name} runs on {plan.backend.name}, which cannot take the whole stack"
            if has_drawn(layer):
                return f"{name} draws random numbers, which a stack would draw in another order"
            if not plan.layer.fuses_input:
                plan = plan._replace(layer=placed(layer, stacked_place(layer)))
                reason = fold_refusal(layer, chain, self.batch, drops=drops)
                if reason := reason or backend.refusal(plan.layer, self.like):
                    return f"{name}: {reason}"
            self.stacked[name] = plan
        return None

    def step_decoder_refusal(self) -> str | None:
        """Why a stack cannot give the logits of every step, if those are needed."""
        model = self.model
        if not model.decodes_each_step:
            return None
        if self.task.per_step and self.carries:
            return "the state is carried from one batch to the next"
        if self.task.per_step and isinstance(model.encoder, Encoder):
            return "the targets follow the steps of the encoder's input"
        if model.body.has_readout or not is_dense(model.decoder) or model.precision != "float32":
            return "every step is decoded, and not by plain float32 weights"
        if model.decoder.out_features > _MOST_STACKED_CLASSES:
            return f"every step has over {_MOST_STACKED_CLASSES:,} logits"
        return None

    def last_step_refusal(self) -> str | None:
        model = self.model
        if self.task.per_step or model.readout != "last" or model.readout_filter is not None:
            return "more than the last step counts"
        if self.batch.lengths is not None:
            return "the samples have lengths of their own"
        if self.needs_rates:
            return "firing rates need every step"
        return lapse(model.body, "last_output") or self.skipped_code

    def time_chunks_refusal(self) -> str | None:
        if self.rule is None:
            if self.task.per_step or torch.is_grad_enabled():
                return "every step's output or gradient is kept"
        elif not self.rule.cuts_every_step:
            return f"{self.rule.name} is no online rule"
        elif reason := lapse(self.rule, "cuts_every_step") or encoder_gradient_refusal(self.model):
            return reason
        if self.task.per_step and (reason := self.own_loss or self.leaky_readout):
            return reason
        return self.model.pooling_refusal() or self.skipped_code or chunk_refusal(self.model)

    def fused_loss_refusal(self) -> str | None:
        if self.model.rate_penalty:
            return "the loss has a rate penalty"
        found = self.model.readout_filter
        if not self.task.per_step:
            return self.model.pooling_refusal() or self.own_loss or self.unusual_logits
        if found is not None and self.model.leaky_filter is None:
            return f"the filter {found.name} runs outside the stack"
        return self.own_loss or self.unusual_logits

    def loss_chunks_refusal(self) -> str | None:
        if isinstance(self.model.encoder, Encoder):
            return "the targets follow the steps of the encoder's input"
        return self.own_loss or self.unusual_logits or self.leaky_readout or self.skipped_code

    def tape_refusal(self) -> str | None:
        if not self.like.is_cpu or self.rule is None:
            return "it needs an NVIDIA GPU, or training on the CPU"
        if self.carries and self.task.per_step:
            return "the state is carried from one batch to the next"
        if getattr(self.rule, "update_every_step", False):
            return "the weights are updated at every step"
        for name, plan in self.layers.items():
            if not (plan.backend.replayable and plan.backend.device_type == "cpu"):
                return f"{name} runs on {plan.backend.name}"
            if plan.layer.activity is not None:
                return f"the spikes of {name} are being counted"
        if self.input_count > _MOST_TAPED_INPUTS:
            return "copying so large a batch would cost more than a replay saves"
        return self.own_step or self.hook or self.model.replay_fault

    def graph_refusal(self) -> str | None:
        if self.batch.lengths is not None:
            return "the samples have lengths of their own"
        if reason := self.own_step:
            return reason
        for name, plan in self.layers.items():
            if not plan.backend.replayable:
                return f"{name} runs on {plan.backend.name}"
            if reason := impurity(plan.layer, self.like):
                return f"{name}: {reason}"
        return self.hook

    @property
    def needs_rates(self) -> bool:
        is_counted = any(layer.activity is not None for layer in self.modules.values())
        return is_counted or bool(self.model.rate_penalty)

    @property
    def own_step(self) -> str | None:
        if (rule := self.rule) is not None and (rule.owns_step() or "train_step" in vars(rule)):
            return f"{rule.name} has a training step of its own"
        return None

    @property
    def own_loss(self) -> str | None:
        return f"{self.task.name} has a loss of its own" if self.task.defines("loss") else None

    @property
    def unusual_logits(self) -> str | None:
        if not self.task.target_objective.is_cross_entropy:
            return "the loss is not plain cross-entropy"
        if (targets := self.batch.targets).dtype != torch.int64 or (
            targets.dim() != 1 + self.task.per_step
        ):
            return "the targets are not class indices"
        return "the body has a readout of its own" if self.model.body.has_readout else None

    @property
    def leaky_readout(self) -> str | None:
        return None if self.model.readout_filter is None else "the readout integrates over time"
