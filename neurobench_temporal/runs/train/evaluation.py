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


def evaluate(network: Network, split: Split, batch_size: int) -> Evaluation:
    """The metric and mean loss on a split, with the spike counts of each layer."""
    with recording(list(network.spiking_layers().values())) as activities:
        return Evaluation(*metric_and_loss(network, split, batch_size), activities)


@torch.no_grad()
def metric_and_loss(
    network: Network, split: Split, batch_size: int, recorder: CudaRecorder | None = None
) -> tuple[float, float]:
    """The metric and mean loss on a split. With a `recorder`, a long split replays a graph."""
    network.eval()
    task, device = network.task, network.decoder.weight.device

    def score_batch(batch: Batch, state: Any) -> tuple[Tensor, Any]:
        logits, targets, state = network.predict(batch, state)
        loss = task.loss(logits, targets).reshape(())
        sums = [task.score(logits, targets).sum(), loss, torch.full_like(loss, len(targets))]
        return torch.stack(sums), state

    is_long = recorder is not None and split.batch_count(batch_size) >= _FEWEST_TO_REPLAY
    step = Replayed(score_batch, recorder if is_long else None, task.continuous)
    # Read at the end, so that no batch waits for the device.
    batches = [step(batch.to(device)) for batch in split.batches(batch_size)]
    scores, losses, counts = torch.stack(batches).T.tolist()
    return task.metric_from(sum(scores) / sum(counts)), fmean(losses, counts)
