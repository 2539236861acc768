"""The contract of a task that reads a file or folder which the user names."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from ..base.errors import UserError
from ..data.recordings import Recordings
from ..data.schema import Schema
from ..plugin.component import option
from .task import Task


class PathTask(Task):
    """A task that `--task PATH` stands for, if it claims that path.

    Of several that claim one, a third party's goes before a built-in.
    """

    takes_path = True
    reads: ClassVar[str] = ""
    """What it claims, in words, for the error about a path that no task claims."""

    path: str = option("", "The file or folder; a run records it as an absolute path")
    dataset: str = option("", "What labels and tables call these data; by default from the path")

    @classmethod
    @abstractmethod
    def claims(cls, path: Path) -> bool:
        """Whether this existing file or folder looks like one of the task's. Must be quick."""

    @classmethod
    def name_of(cls, path: Path) -> str:
        """The default of `dataset`."""
        return path.name

    def read(self, path: Path, schema: Schema) -> Recordings:
        """Read a new file by a run's stored schema, as the samples that its model predicts.

        They are in the file's units, already cut into windows, and need no labels.
        """
        raise UserError(f"{self.name} does not define `read`, so it cannot predict from {path}.")

    def methods_for_data(self) -> Sequence[str]:
        """The names of the methods that suit these data, for a run that names no plugin."""
        return ()

    def training_for_data(self) -> Mapping[str, Any]:
        """Training keys that follow from the data, such as `epochs`. They override `training`."""
        return {}
