"""Builds a run's network, and checks that it can run here."""

from typing import Any

import torch

from ..contracts.architecture import Blueprint
from ..contracts.neuron import LayerSpec
from ..contracts.task import Task
from ..data import Data
from ..dispatch import candidates, choose_backend
from ..errors import UserError
from ..layer import Methods, SpikingLayer
from ..memory import FLOAT_BYTES, require_memory
from ..network import Network
from .settings import Settings


def build_network(settings: Settings, task: Task, data: Data) -> Network:
    keys = settings.keys
    candidates(keys.backend)
    choices = dict(settings.methods)
    architecture = choices.pop("architecture")
    shared: dict[str, Any] = {}

    def spiking_layer(
        size: int, in_features: int | None = None, recurrent: bool = False
    ) -> SpikingLayer:
        spec = LayerSpec(size, in_features, recurrent, data.steps, max(size, *keys.hidden), shared)
        return SpikingLayer(spec, Methods(**choices, backend=keys.backend))

    blueprint = Blueprint(data.features, keys.hidden, data.steps, keys.recurrent, spiking_layer)
    network = Network(task, data, architecture.create(blueprint), keys.readout)
    return network.to(usable_device(keys.device))


def usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UserError(f"The device {name!r} cannot be used: {reason}. Try cpu.") from None


def check_fit(network: Network, data: Data, batch_size: int) -> None:
    """Refuse a batch that cannot fit in memory."""
    batch = min(batch_size, len(data.train))
    layers = list(network.spiking_layers().values())
    if stack_backend := network.stack_backend():
        needed = stack_backend.stack_bytes(layers, data.steps, batch)
    else:
        like = network.decoder.weight
        needed = sum(choose_backend(a, like).activation_bytes(a, data.steps, batch) for a in layers)
    require_memory(
        needed + FLOAT_BYTES * data.steps * batch * data.features,
        f"Training on batches of {batch:,} samples and {data.steps:,} steps",
        "Lower batch_size, steps or hidden.",
    )


def rehearse(network: Network, data: Data) -> None:
    """Run a few samples, which compiles the kernels and shows mistakes before a run starts."""
    with torch.no_grad():
        network.eval().predict(next(data.valid.batches(2)).to(network.decoder.weight.device))
