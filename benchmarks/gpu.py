"""Runs the GPU tests, then times a training step of `ntb run` on a GPU against its peers."""

import functools
import importlib.util
import itertools
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from timing import median_milliseconds, trainer_for

from neurobench_temporal.layers.agreement import coarse, coarsen_weights, difference
from neurobench_temporal.runs.studies.timing import advance
from neurobench_temporal.runs.train.replay import WARM_UP_STEPS, CudaRecorder
from neurobench_temporal.runs.train.training import Trainer
from ntb_backends.cupy_cuda import CupyCuda

TICK_SECONDS, MOST_STEPS_PER_TICK = 0.02, 16
SIDES = {
    "cupy": ("cupy", True),
    "SpikingJelly": ("spikingjelly", False),
    "SpikingJelly in a graph": ("spikingjelly", True),
    "plain loop": ("torch", False),
    "plain loop in a graph": ("torch", True),
}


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


def measure(task: str, neuron: str, recurrent: bool, rounds: int) -> list[str]:
    trainers = {}
    for side, (backend, graph) in SIDES.items():
        has_node = neuron == "lif" and not recurrent and importlib.util.find_spec("spikingjelly")
        if backend == "spikingjelly" and not has_node:
            continue
        # SpikingJelly fuses the sigmoid surrogate, but not the rectangle.
        trainers[side] = trainer = trainer_for(
            task, [neuron, "sigmoid"], backend=backend, recurrent=recurrent, device="cuda"
        )
        if backend == "spikingjelly":
            use_bare_nodes(trainer)
        trainer.recorder = CudaRecorder(trainer.device) if graph else None
        coarsen_weights(trainer.network, gain=1.0)
    expected = gradients(trainers["plain loop"])
    for side, trainer in trainers.items():
        if problem := difference(gradients(trainer), expected, tolerance=1e-2):
            return [f"not timed, as on {side} {problem}", *["–"] * (len(SIDES) - 1)]
    warm = {side: ticks(trainer) for side, trainer in trainers.items()}
    ms = median_milliseconds({side: tick for side, (tick, _) in warm.items()}, rounds)
    ms = {side: ms[side] / count for side, (_, count) in warm.items()}
    return [f"{ms[s]:.2f} ({ms[s] / ms['cupy']:.1f}×)" if s in ms else "–" for s in SIDES]


@click.command(help=__doc__)
@click.option(
    "--task", "tasks", multiple=True, default=["binary-adding", "ps-mnist"], show_default=True
)
@click.option("--plugin", "neurons", multiple=True, default=["lif", "tclif"], show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--tests/--no-tests", default=True)
def main(tasks: tuple[str, ...], neurons: tuple[str, ...], rounds: int, tests: bool) -> None:
    if reason := CupyCuda().unavailable():
        click.echo(f"Skipped: {reason}.")
        return
    pytest = [sys.executable, "-P", "-m", "pytest", "-m", "gpu and not slow"]
    if tests and (status := subprocess.call(pytest, cwd=Path(__file__).parent.parent)):
        sys.exit(status)
    # Else SpikingJelly may fall back to a loop without saying so.
    os.environ.update({f"SJ_{node}_CUDA_IMPLEMENTATION": "triton" for node in ("IF", "LIF")})
    click.echo(f"| {torch.cuda.get_device_name()}, ms | {' | '.join(SIDES)} |")
    click.echo("|---|" + "--:|" * len(SIDES))
    for task in tasks:
        for neuron in neurons:
            for recurrent in (False, True):
                label = f"{task} `{neuron}` {'recurrent' if recurrent else 'feed-forward'}"
                click.echo(f"| {label} | {' | '.join(measure(task, neuron, recurrent, rounds))} |")


if __name__ == "__main__":
    main()
