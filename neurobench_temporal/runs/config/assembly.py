"""Builds a run's network, and checks that it can run here."""

import dataclasses
from typing import Any

import torch

from ...base.devices import forked_random, isolated, usable_device
from ...base.errors import Incompatible, UserError
from ...base.files import PathLike
from ...base.memory import FLOAT_BYTES, require_memory
from ...base.precision import has_bf16
from ...contracts.architecture import Blueprint
from ...contracts.encoder import Encoder, InputSpec
from ...contracts.neuron import LayerSpec, Neuron
from ...contracts.rule import LearningRule
from ...contracts.synapse_model import SynapseModel
from ...contracts.task import Task
from ...data.batches import Data, Split
from ...data.downloads import data_directory
from ...data.shuffled import ShuffledSteps
from ...datasets.reader_task import ReaderTask
from ...layers.backend_choice import candidates
from ...layers.layer import Methods, SpikingLayer
from ...layers.synapses import ConvSynapses, Synapses
from ...network.model import NoDecoder
from ...network.network import Network
from ...network.plan import (
    LAST_STEP,
    REPLAY,
    STACK,
    StepPlan,
    encoder_gradient_refusal,
    encoder_refusal,
)
from ...plugin.component import Choice
from .folds import choose_fold
from .readouts import check_pool, make_filter, start_decoder
from .reuse import check_reuse
from .settings import Settings

_SAMPLES_TO_SHOW_PADDING = 16
_FIT_BATCH, _FIT_SAMPLES, _FIT_VALUES = 16, 4096, 1 << 26


def load_task(settings: Settings, data_dir: PathLike | None) -> tuple[Task, Data]:
    """The run's task and its data."""
    task = settings.task.create()
    choose_fold(task, settings)
    if settings.start and isinstance(task, ReaderTask):
        task.prior = settings.start.prior()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # A task that draws from this generator still has one data set.
        data = task.load(data_directory(data_dir))
    task.adopt(data.target, data.classes)
    data = check_reuse(settings, data).declaring(task.per_step)
    return task, _shuffled(task, data) if settings.keys.shuffle_steps else data


def _shuffled(task: Task, data: Data) -> Data:
    if task.given_steps() is not None:
        raise Incompatible(f"{task.name} feeds its outputs back, so shuffle_steps does not apply.")
    train, valid, test = (
        ShuffledSteps(split, task.per_step) for split in (data.train, data.valid, data.test)
    )
    return dataclasses.replace(data, train=train, valid=valid, test=test)


def build_network(settings: Settings, task: Task, data: Data) -> Network:
    """The run's untrained network, on its device."""
    keys = settings.keys
    candidates(keys.backend)
    task.adopt(data.target, data.classes)
    choices: dict[str, Any] = {"rule": Choice(LearningRule), **settings.methods}
    architecture = choices.pop("architecture")
    encoder = _encoder(choices.pop("encoder", None), task, data, keys.hidden)
    is_plugin = isinstance(encoder, Encoder)
    steps = encoder.out_steps(data.steps) if is_plugin else data.steps
    shared: dict[str, Any] = {}

    def spiking_layer(
        size: int,
        in_features: int | None = None,
        recurrent: bool = False,
        *,
        max_steps: int = steps,
        neuron: type[Neuron] | None = None,
        **options: Any,
    ) -> SpikingLayer:
        spec = LayerSpec(size, in_features, recurrent, max_steps, max(size, *keys.hidden), shared)
        own = choices | {"neuron": Choice(neuron, options)} if neuron else choices
        return SpikingLayer(spec, Methods(**own, backend=keys.backend))

    blueprint = Blueprint(
        in_features=data.features if encoder is None else encoder.out_features,
        hidden=keys.hidden,
        steps=steps,
        recurrent=keys.recurrent,
        recurrent_last=keys.recurrent_last,
        dropout=keys.dropout,
        spiking_layer=spiking_layer,
        frame=encoder.out_frame if is_plugin else data.frame,
        per_step=task.per_step,
        embedded=encoder is not None and not is_plugin,
        classes=data.classes,
        readout=keys.readout,
        forecasts_inputs=encoder is None and _forecasts_inputs(data),
    )
    if architecture.component.solves:
        _check_solvable(architecture.component.name, task, blueprint)
    check_pool(keys, task, steps)
    body = architecture.create(blueprint)
    if "synapses" in choices and not any(isinstance(m, SynapseModel) for m in body.modules()):
        model = choices["synapses"].component
        raise Incompatible(
            f"{body.name} has no {model.acts_on} synapses for {model.name} to delay."
        )
    network = Network(
        task,
        encoder,
        body,
        NoDecoder() if body.has_readout else _decoder(task, data, body.out_features, encoder),
        readout=keys.readout,
        readout_filter=make_filter(keys, data.classes),
        readout_skip=keys.readout_skip,
        rate_penalty=keys.rate_penalty,
        precision=keys.precision,
    )
    if choices["rule"].options.get("update_every_step") and (
        reason := encoder_refusal(network) or encoder_gradient_refusal(network)
    ):
        raise Incompatible(f"{reason}, so weights cannot be updated at every step.")
    network.weight_bits, network.sparsity = keys.weight_bits, keys.sparsity
    if not keys.cuda_graph:
        network.switched_off = frozenset([REPLAY])
    for module in network.modules():
        if isinstance(module, Synapses | ConvSynapses):
            module.backend = keys.backend
    if not blueprint.embedded:
        body.init_decoder(network.decoder)
    owner = body.name if body.has_readout else task.name if task.defines("decoder") else None
    start_decoder(network.decoder, keys, owner)
    return network.to(usable_device(keys.device))


def _forecasts_inputs(data: Data) -> bool:
    target, schema = data.target, data.schema
    return bool(target and schema and target.horizon and target.names == schema.channels)


def _check_solvable(name: str, task: Task, blueprint: Blueprint) -> None:
    if task.per_step:
        raise Incompatible(f"{name} predicts once a sequence, and there is a target at every step.")
    if blueprint.embedded or task.defines("decoder") or not task.follows_objective:
        raise Incompatible(
            f"{task.name} has an encoder, a decoder or targets of its own, which {name} cannot "
            "solve for."
        )


def _encoder(
    chosen: Choice[Encoder] | None, task: Task, data: Data, hidden: tuple[int, ...]
) -> Any:
    """The run's encoder, the task's own module, or None."""
    own = task.encoder(data, hidden)
    if chosen is None:
        return own
    if own is not None:
        raise Incompatible(
            f"{task.name} has an encoder of its own, so {chosen.component.name} does not apply. "
            "Set encoder=none."
        )
    sample_rate = data.schema.sample_rate if data.schema else None
    return chosen.create(InputSpec(data.features, data.frame, sample_rate))


def fit_encoder(network: Network, train: Split) -> None:
    """Fit the run's encoder to the training split, or to a fixed random part of a large one."""
    if not isinstance(encoder := network.encoder, Encoder):
        return
    sequences: list[torch.Tensor] = []
    values, cpu = 0, torch.device("cpu")
    with isolated(cpu, seed=0), torch.no_grad():
        for batch in train.batches(_FIT_BATCH, torch.Generator().manual_seed(0)):
            sequences += batch.to(cpu).sequences()
            values += batch.inputs.numel()
            if len(sequences) >= _FIT_SAMPLES or values >= _FIT_VALUES:
                break
        encoder.to(cpu).fit(sequences)
    encoder.to(network.decoder.weight.device)


def _decoder(task: Task, data: Data, features: int, encoder: Any) -> torch.nn.Linear:
    """The task's own decoder, or the default one as synapses that can skip silent inputs."""
    if type(task).decoder is Task.decoder:
        return Synapses(features, data.classes)
    return task.decoder(data, features, None if isinstance(encoder, Encoder) else encoder)


def training_plan(network: Network, rule: LearningRule, data: Data, batch_size: int) -> StepPlan:
    """The plan for a full batch of the training split, which leaves the network as it was."""
    batch, was_training = min(batch_size, len(data.train)), network.training
    with forked_random():  # A split may augment its samples.
        sample = next(data.train.batches(min(batch, _SAMPLES_TO_SHOW_PADDING)))
    full = sample._replace(
        inputs=torch.empty(data.steps, batch, *sample.inputs.shape[2:], device="meta")
    )
    try:
        return network.train().plan(full, rule)
    finally:
        network.train(was_training)


def check_fit(network: Network, data: Data, batch_size: int) -> None:
    """Refuse a batch that cannot fit in memory, and a precision that the device lacks."""
    device, body = network.decoder.weight.device, network.body
    if network.precision == "bf16" and not has_bf16(device):
        raise UserError(f"precision=bf16: this {device.type} has no such products. Use float32.")
    batch = min(batch_size, len(data.train))
    rule = next((layer.rule for layer in network.spiking_layers().values()), LearningRule())
    plan = training_plan(network, rule, data, batch_size)
    layers = list(plan.layers.values())
    all_steps = network.body_steps(data.steps)
    chunk = {"chunks": network.chunk_steps, "steps": 1}.get(plan.time, all_steps)
    is_chunk_of_inputs = network.task.per_step and plan.time != "whole"
    steps = min(all_steps, network.body_steps(chunk) if is_chunk_of_inputs else chunk)
    if plan.body == LAST_STEP:
        # Counting energy still runs every step, and holds a layer's input and output.
        whole = 0 if network.streams else 2 * steps * body.out_features
        counted = min(batch_size, len(data.test)) * whole
        needed = FLOAT_BYTES * max(batch * body.kept_for_last(steps), counted)
    else:
        needed = FLOAT_BYTES * batch * body.kept_floats(steps)
        if plan.body == STACK:
            backend: Any = layers[0].backend
            needed += backend.stack_bytes([a.layer for a in layers], steps, batch)
        else:
            needed += sum(a.backend.activation_bytes(a.layer, steps, batch) for a in layers)
    if isinstance(network.encoder, Encoder):
        width = max(network.encoder.out_features, network.encoder.state_size)
        needed += FLOAT_BYTES * all_steps * batch * width
    if network.task.per_step:  # Evaluation holds the logits and their softmax.
        needed += 2 * FLOAT_BYTES * steps * batch * data.classes
    require_memory(
        needed + FLOAT_BYTES * data.steps * batch * data.features,
        f"Training on batches of {batch:,} samples and {all_steps:,} steps",
        "Lower batch_size, steps or hidden.",
        device,
    )


def try_samples(network: Network, data: Data) -> None:
    """Predict two samples, so that a plugin's mistake shows before a run folder is made."""
    with torch.no_grad():
        network.eval().predict(next(data.valid.batches(2)).to(network.decoder.weight.device))
