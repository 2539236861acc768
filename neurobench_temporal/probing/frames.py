"""The frame of a recording at which each rule's network responds most strongly."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batches import Batch, Split, padding_mask
from ..network.network import Network
from .verdict import FULL, TIMELESS

SAMPLES_PER_GROUP = 3
_MOST_SAMPLES = 1024
GROUPS = SAME, DIFFERENT, NEEDS_TIME, WRONG = (
    "The rules choose the same frame",
    "The rules choose different frames",
    f"{FULL} is right and {TIMELESS} wrong",
    f"{FULL} is wrong",
)


class Sample(NamedTuple):
    frames: Tensor
    """[T, features], without padding."""
    target: int
    predictions: dict[str, int]
    confident_steps: dict[str, int]

    def group(self) -> str:
        if self.predictions[FULL] != self.target:
            return WRONG
        if self.predictions[TIMELESS] != self.target:
            return NEEDS_TIME
        return SAME if len(set(self.confident_steps.values())) == 1 else DIFFERENT


@torch.no_grad()
def predict_with_peak_step(network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each sample's predicted class, and the first step at which its logits peak."""
    batch = batch.to(network.decoder.weight.device)
    x, lengths, _ = network.eval().encode(batch.inputs, None, batch.lengths)
    strength = network.decoder(network.features(x, None, lengths)[0]).amax(-1)
    if (mask := padding_mask(lengths, len(strength))) is not None:
        strength = strength.masked_fill(~mask, -torch.inf)
    ends = network.body_steps(torch.arange(1, len(batch.inputs) + 1, device=strength.device))
    peaks = (ends[:, None] <= strength.argmax(0)).sum(0)  # As steps of the input.
    return network.predict(batch)[0].argmax(-1), peaks


def examples(
    networks: Mapping[str, Network], split: Split, batch_size: int
) -> dict[str, list[Sample]]:
    """Return a few samples for each of `GROUPS` that occurs, drawn in a fixed random order."""
    found: dict[str, list[Sample]] = {group: [] for group in GROUPS}
    seen = 0
    for batch in split.batches(batch_size, torch.Generator().manual_seed(0)):
        responses = {
            rule: predict_with_peak_step(network, batch) for rule, network in networks.items()
        }
        for n, target in enumerate(batch.targets.tolist()):
            sample = Sample(
                batch.inputs[: None if batch.lengths is None else int(batch.lengths[n]), n],
                target,
                {rule: int(classes[n]) for rule, (classes, _) in responses.items()},
                {rule: int(steps[n]) for rule, (_, steps) in responses.items()},
            )
            if len(group := found[sample.group()]) < SAMPLES_PER_GROUP:
                group.append(sample._replace(frames=sample.frames.clone()))
        seen += len(batch.targets)
        if seen >= _MOST_SAMPLES or min(map(len, found.values())) == SAMPLES_PER_GROUP:
            break
    return {group: samples for group, samples in found.items() if samples}
