"""Random changes to training batches: a shift in time, noise, and dropped channels."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...base.errors import Incompatible
from ...contracts.encoder import Encoder
from ...data.batches import Batch, Data, padding_mask
from ...data.schema import UNLABELLED
from ...network.network import Network
from ..config.keys import TrainingKeys

_KEYS = ("time_shift", "input_noise", "channel_dropout")


def check_augmentation(keys: TrainingKeys, network: Network, data: Data) -> None:
    """Refuse an augmentation that would change what these data mean."""
    task, asked = network.task, [key for key in _KEYS if getattr(keys, key)]
    if asked and not isinstance(network.encoder, Encoder | None):
        raise Incompatible(f"{task.name} embeds its inputs itself, so {asked[0]} does not apply.")
    if keys.channel_dropout and data.features == 1:
        raise Incompatible("channel_dropout needs several channels, and these data have one.")
    if not keys.time_shift:
        return
    if data.target and data.target.objective == "forecast":
        raise Incompatible(
            "A forecast starts where its window ends, so time_shift does not apply. "
            "For windows at more offsets, lower stride."
        )
    if task.continuous:
        raise Incompatible(f"{task.name} is one continuous stream, so time_shift does not apply.")
    if task.per_step and task.defines("loss"):
        raise Incompatible(
            f"time_shift leaves steps without a target, and {task.name} has a loss of its own."
        )
    if keys.time_shift > data.steps // 2:
        raise Incompatible(
            f"time_shift = {keys.time_shift}: expected at most {data.steps // 2:,}, "
            "which is half of the longest sequence."
        )


def augmented(
    batches: Iterator[Batch], keys: TrainingKeys, per_step: bool, seed: int
) -> Iterator[Batch]:
    """Augment batches, with random numbers of their own that follow from `seed` alone."""
    if not any(getattr(keys, key) for key in _KEYS):
        return batches
    seeds = np.random.default_rng(seed)
    return (_augment(batch, keys, per_step, int(seeds.integers(2**32))) for batch in batches)


def _augment(batch: Batch, keys: TrainingKeys, per_step: bool, seed: int) -> Batch:
    x, targets, lengths = batch
    (steps, samples), device = x.shape[:2], x.device
    random = torch.Generator(device).manual_seed(seed)
    if keys.time_shift:
        ends = torch.full((samples,), steps, device=device) if lengths is None else lengths
        most = (ends // 2).clamp(max=keys.time_shift)
        shifts = (torch.rand(samples, generator=random, device=device) * (2 * most + 1)).long()
        now = torch.arange(steps, device=device)[:, None]
        source = now - (shifts - most)
        source = source.where((source < ends) & (now < ends), -1)
        x = _taken(x, source, 0)
        if per_step:
            targets = _taken(
                targets, source, math.nan if targets.is_floating_point() else UNLABELLED
            )
    if keys.input_noise:
        noise = keys.input_noise * torch.randn(x.shape, generator=random, device=device)
        mask = padding_mask(lengths, steps)
        x = x + (noise if mask is None else noise * mask[..., None])
    if keys.channel_dropout:
        x = x * (torch.rand(x.shape[1:], generator=random, device=device) >= keys.channel_dropout)
    return Batch(x, targets, lengths)


def _taken(values: Tensor, source: Tensor, missing: float) -> Tensor:
    """Each sample's values [T, B, …] at the steps `source` [T, B]; `missing` where negative."""
    taken = values[source.clamp(min=0), torch.arange(source.shape[1], device=source.device)]
    return taken.masked_fill((source < 0)[(..., *[None] * (values.dim() - 2))], missing)
