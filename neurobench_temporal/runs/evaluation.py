"""Scoring a network on a split."""

from statistics import fmean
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
def evaluate(network: Network, split: Split, batch_size: int, rates: bool = True) -> Evaluation:
    """Without `rates`, no spikes are counted."""
    network.eval()
    task, device = network.task, network.decoder.weight.device
    sums, counts, state = [], [], None
    with recording(list(network.spiking_layers().values()) if rates else []) as activities:
        for batch in split.batches(batch_size):
            logits, targets, state = network.predict(batch.to(device), state)
            state = detached(state, next_window=True) if task.continuous else None
            # Read at the end, so that no batch waits for the device.
            sums.append(
                torch.stack([task.score(logits, targets).sum(), task.loss(logits, targets)])
            )
            counts.append(len(targets))
    scores, losses = torch.stack(sums).T.tolist()
    return Evaluation(
        task.metric_from(sum(scores) / sum(counts)), fmean(losses, counts), activities
    )
