"""Scoring a network on a split."""

from typing import NamedTuple

import torch

from ..activity import Activity, recording
from ..data import Split
from ..network import Network
from ..state import detached


class Evaluation(NamedTuple):
    metric: float
    loss: float
    activities: list[Activity]


@torch.no_grad()
def evaluate(network: Network, split: Split, batch_size: int) -> Evaluation:
    network.eval()
    task, device = network.task, network.decoder.weight.device
    score = loss = 0.0
    count, state = 0, None
    with recording(list(network.spiking_layers().values())) as activities:
        for batch in split.batches(batch_size):
            logits, targets, state = network.predict(batch.to(device), state)
            state = detached(state, next_window=True) if task.continuous else None
            score += float(task.score(logits, targets).sum())
            loss += float(task.loss(logits, targets)) * len(targets)
            count += len(targets)
    return Evaluation(task.metric_from(score / count), loss / count, activities)
