"""Times a training step of `ntb run` on a GPU against its peers."""

import functools
import importlib.util
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from timing import Row, median_milliseconds, trainer_for

from neurobench_temporal.layers.agreement import coarse, coarsen_weights, difference
from neurobench_temporal.runs.studies.timing import advance
from neurobench_temporal.runs.train.replay import WARM_UP_STEPS, CudaRecorder
from neurobench_temporal.runs.train.training import Trainer

TICK_SECONDS, MOST_STEPS_PER_TICK = 0.02, 16
SIDES = {
    "ntb": ("cupy", True),
    "SpikingJelly": ("spikingjelly", False),
    "SpikingJelly in a graph": ("spikingjelly", True),
    "plain loop": ("torch", False),
    "plain loop in a graph": ("torch", True),
}


class _Recorder(CudaRecorder):
    is_used = False

    def record(self, work: Any) -> Any:
        replay = super().record(work)
        self.is_used = replay is not None
        return replay


def use_bare_nodes(trainer: Trainer) -> None:
    """Run each layer as one call of a SpikingJelly node, without converting its final state."""
    from spikingjelly.activation_based import neuron, surrogate

    for layer in trainer.network.spiking_layers().values():
        decay = layer.neuron.decay
        leaky = functools.partial(neuron.LIFNode, 1 / (1 - decay), False) if decay < 1 else None
        node = (leaky or neuron.IFNode)(
            v_threshold=float(np.nextafter(np.float32(layer.neuron.threshold), np.float32("inf"))),
            surrogate_function=surrogate.Sigmoid(4 / layer.surrogate.surrogate_width),
            step_mode="m",
        )

        def forward(x: Any, *_: Any, node: Any = node, synapses: Any = layer.input) -> Any:
            spikes = node(synapses(x))
            node.reset()
            return spikes, None

        layer.forward = forward


def gradients(trainer: Trainer) -> dict[str, Any]:
    network = trainer.network
    torch.manual_seed(0)  # For dropout.
    batch = next(trainer.data.valid.batches(8)).to(trainer.device)
    loss, _ = network.backward(batch._replace(inputs=coarse(batch.inputs)))
    found = {"loss": loss} | {name: p.grad for name, p in network.named_parameters()}
    network.zero_grad()
    return found


def ticks(trainer: Trainer) -> tuple[Iterator[None], int]:
    """Warm up, then return an iterator whose `next` runs and awaits N training steps, and N."""
    order = torch.Generator().manual_seed(0)
    steps = (step for _ in itertools.count() for step in trainer.queued_steps(order))

    def several(count: int) -> Iterator[None]:
        while True:
            advance(steps, count)
            torch.cuda.synchronize()
            yield

    next(several(WARM_UP_STEPS + 1 if trainer.recorder else 1))
    count = min(MOST_STEPS_PER_TICK, math.ceil(TICK_SECONDS / advance(several(1), 1)))
    return several(count), count


def measure(task: str, plugin: str, recurrent: bool, rounds: int = 3) -> Row:
    # Else SpikingJelly may fall back to a loop without saying so.
    os.environ.update({f"SJ_{node}_CUDA_IMPLEMENTATION": "triton" for node in ("IF", "LIF")})
    trainers = {}
    for side, (backend, graph) in SIDES.items():
        has_node = plugin == "lif" and not recurrent and importlib.util.find_spec("spikingjelly")
        if backend == "spikingjelly" and not has_node:
            continue
        # SpikingJelly fuses the sigmoid surrogate, but not the rectangle.
        trainers[side] = trainer = trainer_for(
            task, [plugin, "sigmoid"], backend=backend, recurrent=recurrent, device="cuda"
        )
        if backend == "spikingjelly":
            use_bare_nodes(trainer)
        trainer.recorder = _Recorder(trainer.device) if graph else None
        coarsen_weights(trainer.network, gain=1.0)
    expected = gradients(trainers["plain loop"])
    for side, trainer in trainers.items():
        if problem := difference(gradients(trainer), expected, tolerance=1e-2):
            raise ValueError(f"On {side}, {problem}")
    warm = {side: ticks(trainer) for side, trainer in trainers.items()}
    ms = median_milliseconds({side: tick for side, (tick, _) in warm.items()}, rounds)
    eager = [side for side, own in trainers.items() if own.recorder and not own.recorder.is_used]
    note = f"not recorded as a graph: {', '.join(eager)}" if eager else ""
    return Row({side: ms[side] / count for side, (_, count) in warm.items()}, "ms", note)
