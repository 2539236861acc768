"""The least time that a LIF network's training step could take on this machine."""

import timeit
from collections.abc import Callable

import torch

from neurobench_temporal.runs.evaluation import evaluate
from neurobench_temporal.runs.training import Trainer
from ntb_backends.numba_cpu.linear import product

_STATE_BYTES = 8  # A potential and a spike.


def _best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=30))


def floor_milliseconds(trainer: Trainer) -> dict[str, float]:
    """Products at the best rate of a large dense one, and states at the rate of a copy.

    Each spike adds a row of weights, and a row to their gradient. The gradient that goes back
    through the weights is dense. Every state is written once and read once.
    """
    network, data, batch = trainer.network, trainer.data, trainer.keys.batch_size
    activities = evaluate(network, data.valid, batch).activities
    network.train()
    products = neurons = 0.0
    for depth, (layer, seen) in enumerate(zip(network.body.chain(), activities, strict=True)):
        products += layer.input.weight.numel() * (2 * seen.input.rate + bool(depth))
        if layer.recurrent:
            products += layer.recurrent.weight.numel() * (2 * seen.output.rate + 1)
        neurons += layer.spec.size
    square = torch.rand(1024, 1024)
    per_product = _best_seconds(lambda: product(square, square)) / 1024**3
    # As large as what the threads hold: one sample each.
    states = torch.zeros(torch.get_num_threads(), int(data.steps * neurons), _STATE_BYTES // 4)
    target = torch.empty_like(states)
    per_sample = _best_seconds(lambda: target.copy_(states)) / len(states)
    return {
        "arithmetic": 1000 * per_product * products * data.steps * batch,
        "traffic": 1000 * per_sample * batch,
    }
