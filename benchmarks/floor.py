"""The least time that a LIF network's training step could take on this machine."""

import ctypes
import timeit
from collections.abc import Callable, Iterator

import torch
from timing import Row, Session, median_milliseconds
from torch import Tensor
from training import Training

import neurobench_temporal as ntb
from neurobench_temporal.layers.backend_choice import plain_loop
from neurobench_temporal.network.readout import pool
from neurobench_temporal.runs.studies.timing import training_steps
from neurobench_temporal.runs.train.training import Trainer
from ntb_backends.numba_cpu.frames import panels
from ntb_backends.numba_cpu.products import multiply

_SAMPLES, _SIDE = 16, 256
_STATE_FLOATS = 2  # A potential and a spike.


def _best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=500))


def _share(values: Tensor) -> float:
    return float(values.count_nonzero() / values.numel())


def _products_per_step(trainer: Trainer) -> float:
    """Count the products of a weight with a non-zero spike or gradient, per sample and step."""
    network, seen = trainer.network, []
    x, targets, _ = next(trainer.data.train.batches(_SAMPLES))
    for layer in network.body.chain():
        current, state = layer.feed(x, layer.begin(x).state)
        call = ntb.LayerCall(ntb.compiler.placed(layer, "outside"), state, {}, 0)
        spikes, _ = plain_loop().run_layer(call, current)
        seen.append((layer, _share(x), _share(spikes), current))
        x = spikes
    weights = network.time_weights(x, None)
    loss = network.task.loss(network.decode(pool(x, weights), weights), targets)
    errors = map(_share, torch.autograd.grad(loss, [current for *_, current in seen]))
    total = 0.0
    for depth, ((layer, entering, leaving, _), error) in enumerate(zip(seen, errors, strict=True)):
        total += layer.input.weight.numel() * (2 * entering + bool(depth) * error)
        if layer.recurrent:
            total += layer.recurrent.weight.numel() * (2 * leaving + error)
    return total


def _floor_milliseconds(trainer: Trainer) -> dict[str, float]:
    """Return lower bounds on a step's time, from its arithmetic and from its memory traffic."""
    threads, steps, batch = torch.get_num_threads(), trainer.data.steps, trainer.keys.batch_size
    left = torch.rand(_SIDE, _SIDE)
    tensors = (torch.empty_like(left), left, panels(left))
    pointers = [ctypes.cast(t.data_ptr(), ctypes.POINTER(ctypes.c_float)) for t in tensors]
    run = multiply.compiled.ctypes
    per_product = _best_seconds(lambda: run(*pointers, _SIDE, _SIDE, _SIDE)) / _SIDE**3
    # Each thread holds one sample's states, which it writes once and reads once.
    states = torch.zeros(threads, steps, sum(trainer.keys.hidden), _STATE_FLOATS)
    target = torch.empty_like(states)
    per_sample = _best_seconds(lambda: target.copy_(states))
    return {
        "arithmetic": 1000 * per_product * _products_per_step(trainer) * steps * batch / threads,
        "traffic": 1000 * per_sample * batch / threads,
    }


def above_floor(cell: Training, session: Session) -> Iterator[Row]:
    """Compare a training step with the larger of the two bounds."""
    trainer = cell.trainer(session)
    bound, floor = max(_floor_milliseconds(trainer).items(), key=lambda pair: pair[1])
    ms = median_milliseconds({"ntb": training_steps(trainer)}, session.rounds)
    yield Row(ms | {"floor": floor}, "ms", f"bound by {bound}")
