"""The base of the tasks whose parts the core draws, and which can therefore be cross-validated."""

from collections.abc import Mapping

from ..contracts.task import Task
from .drawing import Fold, Share, Wanted
from .pool import PARTS


class SplittingTask(Task):
    """A task with the options `train_size`, `valid_size`, `test_size` and `data_seed`."""

    fold: Fold | None = None
    """The fold that `load` makes the test part. A run sets it from its keys."""
    data_seed: int

    def _wanted(self, shares: Mapping[str, Share]) -> Wanted:
        sizes = {part: getattr(self, f"{part}_size") for part in PARTS}
        return Wanted(sizes, shares, self.data_seed, self.fold)
