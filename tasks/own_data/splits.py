"""Assigns samples to the training, validation and test parts, and batches them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import neurobench_temporal as ntb

from .classes import Indices, draw
from .layout import TEST, TRAIN, VALID

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 5_000


def assign(
    parts: Sequence[str], targets: Indices, sizes: Mapping[str, int | None], seed: int
) -> dict[str, Indices]:
    """Return each part's sample indices. A part that the files lack is held out of training."""
    random = dict(zip((TEST, VALID, TRAIN), np.random.default_rng(seed).spawn(3), strict=True))
    members = {part: np.flatnonzero(np.array(parts) == part) for part in random}
    for part, stream in random.items():
        size, own = sizes[part], members[part]
        if len(own):
            members[part], _ = draw(own, targets, size or len(own), stream)
        else:
            pool = members[TRAIN]
            count = size or min(MOST_HELD_OUT, max(1, round(HELD_OUT_SHARE * len(pool))))
            members[part], members[TRAIN] = draw(pool, targets, count, stream, spare=True)
        if len(members[part]) < (size or 1):
            wanted = f"{part}_size = {size}" if size else f"The {part} part needs a sample"
            raise ntb.UserError(
                f"{wanted}, but {len(members[part])} of the {len(parts)} samples are left for it. "
                "Training keeps one of each class."
            )
    return members


@dataclass(frozen=True, eq=False)
class SequenceSplit(ntb.Split):
    """Sequences of any length. A batch is padded to its own longest one."""

    inputs_of: Callable[[int], np.typing.NDArray[np.float32]]
    """Returns the inputs [steps, features] of the sample at an index."""
    members: Indices
    targets: Indices
    """The classes of all samples of the data set, not only of `members`."""

    def __len__(self) -> int:
        return len(self.members)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[ntb.Batch]:
        members = self.members
        if shuffle is not None:
            members = members[torch.randperm(len(self), generator=shuffle).tolist()]
        for start in range(0, len(self), size):
            chosen = members[start : start + size]
            inputs = [torch.from_numpy(self.inputs_of(n)) for n in chosen]
            lengths = torch.tensor([len(sequence) for sequence in inputs])
            yield ntb.Batch(
                pad_sequence(inputs),
                torch.from_numpy(self.targets[chosen]),
                None if (lengths == lengths[0]).all() else lengths,
            )

    def digest(self) -> str:
        digest = hashlib.sha256(self.targets[self.members].tobytes())
        for inputs in map(self.inputs_of, self.members):
            digest.update(repr(inputs.shape).encode() + inputs.tobytes())
        return digest.hexdigest()
