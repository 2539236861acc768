"""The score of a guess that ignores the input."""

import torch

from ..contracts.task import Task
from ..data.batches import Data, padding_mask


def chance_level(task: Task, data: Data, batch_size: int) -> tuple[float, int]:
    """Return the best constant prediction's test score, and the number of test targets.

    The score is the commonest class's share for accuracy, and the unigram model for perplexity.
    """
    parts = []
    for _, targets, lengths in data.test.batches(batch_size):
        if task.per_step:
            mask = padding_mask(lengths, len(targets))
            targets = targets.flatten(0, 1) if mask is None else targets[mask]
        parts.append(targets)
    targets = torch.cat(parts)
    if targets.is_floating_point() or targets.dim() > 1:
        guess = targets.float().mean(0)
    else:
        guess = (torch.bincount(targets, minlength=data.classes) / len(targets)).log()
    total = sum(float(task.score(guess.expand(len(p), data.classes), p).sum()) for p in parts)
    return task.metric_from(total / len(targets)), len(targets)
