"""Times a training step beside the `torch` backend and other libraries, as lines of JSON.

Every peer must first give the same spikes and gradients.
"""

import copy
import functools
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import click
import torch
from cells import Cell, SparseChannels, groups
from floor import floor_milliseconds
from peers import PEERS, OwnLoop
from timing import favour_pytorch, median_milliseconds, trainer_for

import neurobench_temporal as ntb
from neurobench_temporal.base.errors import Incompatible
from neurobench_temporal.runs.studies.timing import advance, training_steps
from neurobench_temporal.runs.train.training import Trainer

SIZES = {"train_size": 12_800, "valid_size": 256, "test_size": 256}
# Enough rows for a batch norm to go into the kernels, as it does when it is timed.
CHECKED_SAMPLES, CHECKED_STEPS, TRIALS = 52, 40, 5


def require_agreement(ours: Trainer, peer: Any) -> None:
    """Fail unless both give the same spikes and gradients. Leaves both with our weights."""
    weights = copy.deepcopy(ours.network.state_dict())
    # Sums of such numbers are exact in any order, so rounding cannot flip a spike.
    coarse = {name: (value * 1024).round() / 1024 for name, value in weights.items()}
    for network in (ours.network, peer.network):
        network.load_state_dict(coarse)
    # A norm or a sigmoid still rounds, which flips a spike now and then. A bug fails every trial.
    for x, targets, _ in itertools.islice(ours.data.train.batches(CHECKED_SAMPLES), TRIALS):
        batch = ntb.Batch((x[:CHECKED_STEPS] * 16).round() / 16, targets)
        if not (differing := _differing(ours.network.train(), peer, batch)):
            break
        click.echo(f"On one batch these differ: {differing}", err=True)
    else:
        raise click.ClickException("A peer computes something else.")
    for network in (ours.network, peer.network):
        network.load_state_dict(weights)
        network.zero_grad()


def _differing(network: Any, peer: Any, batch: ntb.Batch) -> list[str]:
    torch.manual_seed(0)
    spikes = network.body(batch.inputs, None, None)[0]
    torch.manual_seed(0)
    network.zero_grad()
    network.backward(batch)
    found = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    torch.manual_seed(0)
    expected = peer.outcome(batch)
    if not torch.equal(spikes, expected["spikes"]):
        return ["spikes"]
    has_batch_norm = any(isinstance(m, ntb.SequenceBatchNorm) for m in network.modules())
    if has_batch_norm:
        # PyTorch's variance in float32 is rough enough to flip spikes on most batches.
        peer.network.double()
        expected = peer.outcome(batch._replace(inputs=batch.inputs.double()))
        peer.network.float()
    sizes = {name: value.abs().max() for name, value in found.items()}
    largest = max(sizes.values())
    if has_batch_norm:  # It cancels the input bias, whose gradient is then rounding alone.
        sizes |= {n: sizes[n.replace("bias", "weight")] for n in sizes if n.endswith("input.bias")}
    return [
        name
        for name, value in found.items()
        if not (value - expected[name]).abs().max() <= 1e-3 * sizes[name] + 1e-6 * largest
    ]


def trainer_of(cell: Cell, backend: str) -> Trainer:
    task, sizes = (SparseChannels, {}) if cell.task == SparseChannels.name else (cell.task, SIZES)
    settings = {**sizes, **cell.settings, "recurrent": cell.recurrent, "backend": backend}
    return trainer_for(task, [cell.plugin], **settings)


def measure(cell: Cell, rounds: int) -> Iterator[dict[str, Any]]:
    torch.compiler.reset()
    make = functools.partial(trainer_of, cell)
    try:
        ours, reference, done = make("numba"), make("torch"), 0
    except Incompatible:
        return
    steps_of = (lambda t: OwnLoop(t).training_steps()) if cell.own_loop else training_steps
    steps = steps_of(ours)
    peers = {name: peer(make("torch")) for name, peer in PEERS[cell.peers].items()}
    for count in cell.updates:
        advance(steps, count - done)
        done = count
        reference.network.load_state_dict(ours.network.state_dict())
        # Uncompiled: the check is small, and another size would only compile again.
        with torch.compiler.set_stance("force_eager"):
            for peer in peers.values():
                require_agreement(ours, peer)
        row = cell._asdict() | {"updates": count}
        if cell.peers == "all":
            row["floor_ms"] = floor_milliseconds(ours)
        sides = {"ntb": steps, "torch backend": steps_of(reference)}
        sides |= {name: peer.training_steps() for name, peer in peers.items()}
        yield row | {"ms": median_milliseconds(sides, rounds)}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(groups())))
@click.option("--plugin", "plugins", multiple=True, help="Only the cells of these methods.")
@click.option("--rounds", default=3, show_default=True, help="How often the sides alternate.")
def main(names: tuple[str, ...], plugins: tuple[str, ...], rounds: int) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    favour_pytorch()
    for name in names or groups():
        for cell in groups()[name]:
            for row in measure(cell, rounds) if cell.plugin in (plugins or [cell.plugin]) else ():
                click.echo(json.dumps({"group": name} | row))


if __name__ == "__main__":
    main()
