"""Scoring a network on a split."""

from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.batches import Batch, Split
from ...layers.activity import Activity, recording
from ...network.network import Network
from .replay import CudaRecorder, Replayed

_FEWEST_TO_REPLAY = 32


class Evaluation(NamedTuple):
    metric: float
    loss: float
    activities: list[Activity]


def evaluate(network: Network, split: Split, batch_size: int, metric: str = "") -> Evaluation:
    """A metric, by default the task's, and the mean loss on a split, with each layer's spikes."""
    with recording(list(network.spiking_layers().values())) as activities:
        return Evaluation(*metric_and_loss(network, split, batch_size, None, metric), activities)


def metric_and_loss(
    network: Network,
    split: Split,
    batch_size: int,
    recorder: CudaRecorder | None = None,
    metric: str = "",
) -> tuple[float, float]:
    """A metric and the mean loss on a split. With a `recorder`, a long split may replay a graph."""
    if metric in ("", network.task.metric):
        return _means(network, split, batch_size, recorder, None)
    _, loss, predictions, targets = predict_split(network, split, batch_size)
    return network.task.target_objective.measure(metric, predictions, targets), loss


def predict_split(
    network: Network, split: Split, batch_size: int
) -> tuple[float, float, Tensor, Tensor]:
    """The task's metric and the mean loss on a split, and all its predictions and targets."""
    kept: list[tuple[Tensor, Tensor]] = []
    metric, loss = _means(network, split, batch_size, None, kept)
    predictions, targets = (torch.cat(parts).cpu() for parts in zip(*kept, strict=True))
    return metric, loss, predictions, targets


@torch.no_grad()
def _means(
    network: Network,
    split: Split,
    batch_size: int,
    recorder: CudaRecorder | None,
    kept: list[tuple[Tensor, Tensor]] | None,
) -> tuple[float, float]:
    network.eval()
    task, device = network.task, network.decoder.weight.device
    objective = task.target_objective

    def score_batch(batch: Batch, state: Any) -> tuple[Tensor, Any]:
        logits, targets, state = network.predict(batch, state, carries=task.continuous)
        if kept is not None:
            kept.append((objective.decide(logits), targets))
        loss = network.loss(logits, targets, state, batch.lengths).reshape(())
        weight = objective.loss_weights(targets).sum()
        sums = [*task.score_sums(logits, targets), loss.where(weight > 0, 0), weight]
        return torch.stack(sums), state

    is_long = recorder is not None and split.batch_count(batch_size) >= _FEWEST_TO_REPLAY
    step = Replayed(score_batch, recorder if is_long else None, task.continuous)
    # Read at the end, so that no batch waits for the device.
    batches = [step(batch.to(device)) for batch in split.batches(batch_size)]
    scores, counts, losses, weights = torch.stack(batches).T.tolist()
    loss = fmean(losses, weights) if any(weights) else 0.0
    return task.metric_from(sum(scores) / (sum(counts) or 1)), loss
