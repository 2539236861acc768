"""Times a training step of `ntb run` beside other libraries, after showing equal results."""

import copy
import functools
import itertools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import click
import torch
from peers import FOR_ANY_NEURON, FOR_LIF
from timing import favour_pytorch, median_milliseconds, trainer_for

import neurobench_temporal as ntb
from neurobench_temporal.runs.timing import advance, peak_bytes, training_steps
from neurobench_temporal.runs.training import Trainer

SIZES = {"train_size": 12_800, "valid_size": 256, "test_size": 256}
CHECKED_SAMPLES, CHECKED_STEPS = 8, 40


def require_agreement(ours: Trainer, peer: Any) -> None:
    """Fail unless both give the same spikes and gradients. Leaves both with our weights."""
    weights = copy.deepcopy(ours.network.state_dict())
    # Sums of such numbers are exact in any order, so rounding cannot flip a spike.
    coarse = {name: (value * 1024).round() / 1024 for name, value in weights.items()}
    for network in (ours.network, peer.network):
        network.load_state_dict(coarse)
    x, targets, _ = next(ours.data.train.batches(CHECKED_SAMPLES))
    batch = ntb.Batch((x[:CHECKED_STEPS] * 16).round() / 16, targets)
    torch.manual_seed(0)
    found = {"spikes": ours.network.train().body(batch.inputs, None, None)[0]}
    torch.manual_seed(0)
    ours.network.backward(batch)
    found |= {name: p.grad for name, p in ours.network.named_parameters() if p.grad is not None}
    torch.manual_seed(0)
    expected = peer.outcome(batch)
    largest = max(float(value.abs().max()) for name, value in found.items() if name != "spikes")
    for name, value in found.items():
        tolerance = 0 if name == "spikes" else 1e-3 * float(value.abs().max()) + 1e-6 * largest
        torch.testing.assert_close(value, expected[name], rtol=0, atol=tolerance)
    for network in (ours.network, peer.network):
        network.load_state_dict(weights)
        network.zero_grad()


def peak_megabytes(task: str, neuron: str, recurrent: bool, side: str) -> float:
    trainer = trainer_for(task, [neuron], recurrent=recurrent, **SIZES)
    steps = FOR_LIF[side](trainer).training_steps() if side in FOR_LIF else training_steps(trainer)
    advance(steps, 2)
    return peak_bytes(trainer.device) / 1e6


def in_new_process(*arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(peak_megabytes, *arguments).result()


@click.command(help=__doc__)
@click.option("--task", "tasks", multiple=True, default=["binary-adding", "ps-mnist"])
@click.option("--plugin", "neurons", multiple=True, default=["lif"], help="Neurons.")
@click.option("--updates", multiple=True, default=[0, 200], help="Time after this many steps.")
@click.option("--rounds", default=5, help="Turns that each side takes.")
@click.option("--memory", is_flag=True, help="Measure peak memory instead, feed-forward.")
def main(
    tasks: list[str], neurons: list[str], updates: list[int], rounds: int, memory: bool
) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if memory:
        for task, neuron in itertools.product(tasks, neurons):
            peaks = {side: in_new_process(task, neuron, False, side) for side in ("ntb", *FOR_LIF)}
            click.echo(json.dumps({"task": task, "neuron": neuron, "peak_mb": peaks}))
        return
    favour_pytorch()
    for task, neuron, recurrent in itertools.product(tasks, neurons, (False, True)):
        torch.compiler.reset()
        make = functools.partial(trainer_for, task, [neuron], recurrent=recurrent, **SIZES)
        ours, done = make(backend="numba"), 0
        steps = training_steps(ours)
        peers = {n: p(make()) for n, p in (FOR_LIF if neuron == "lif" else FOR_ANY_NEURON).items()}
        for count in sorted(updates):
            advance(steps, count - done)
            done = count
            # Uncompiled: the check is small, and another size would only compile again.
            with torch.compiler.set_stance("force_eager"):
                for peer in peers.values():
                    require_agreement(ours, peer)
            sides = {"ntb": steps} | {name: peer.training_steps() for name, peer in peers.items()}
            ms = median_milliseconds(sides, rounds, 3 if ours.data.steps <= 100 else 1)
            row = {"task": task, "neuron": neuron, "recurrent": recurrent, "updates": count}
            ratio = min(ms[name] for name in peers) / ms["ntb"]
            click.echo(json.dumps(row | {"ms": ms, "ratio": ratio}))


if __name__ == "__main__":
    main()
