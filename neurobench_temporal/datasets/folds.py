"""The base of the tasks that can be cross-validated."""

from collections.abc import Mapping

from ..contracts.task import Task
from .drawing import Fold, Share, Wanted
from .pool import PARTS


class SplittingTask(Task):
    """Base of tasks that take the key `folds`. `load` reads `fold` to know which one to give."""

    fold: Fold | None = None
    """The fold to test on, from 1, and the number of folds. A run sets it from its keys."""
    data_seed: int

    def _wanted(self, shares: Mapping[str, Share]) -> Wanted:
        """For a task with the options `train_size`, `valid_size`, `test_size` and `data_seed`."""
        sizes = {part: getattr(self, f"{part}_size") for part in PARTS}
        return Wanted(sizes, shares, self.data_seed, self.fold)
