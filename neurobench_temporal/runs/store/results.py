"""Reading the results of finished runs."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...base.checkpoints import CHECKPOINT_FILE, check_format
from ...base.errors import UserError
from ...base.files import replacing

if TYPE_CHECKING:
    import pandas

RESULT_FILE = "result.json"
HISTORY_FILE = "history.csv"
CONFIG_FILE = "config.toml"
RUN_FILES = frozenset({RESULT_FILE, CHECKPOINT_FILE, HISTORY_FILE, CONFIG_FILE})
REFERENCES = {"chance": "chance_metrics", "last value": "last_value_metrics"}
"""The predictions that take no learning, and the entry of a result that has each one's scores."""
logger = logging.getLogger(__name__)


class Result(dict[str, Any]):
    """A finished run: the content of its `result.json`, as a dictionary.

    Entries also read as attributes, as in `result.test` and `result.energy["nj_per_sample"]`.
    `result.folder` is the run's folder. docs/run-format.md lists the entries.
    """

    def __init__(self, content: dict[str, Any], folder: Path) -> None:
        super().__init__(content)
        self.folder = folder

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def read_result(folder: Path) -> Result:
    path = folder / RESULT_FILE
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(
            f"{path} is damaged: {error}. Delete that file, and running again will rewrite it."
        ) from None
    check_format(content, path)
    return Result(content, folder)


def finished_runs(roots: Iterable[Path], problems: list[str]) -> Iterator[Result]:
    """Yield each finished run under `roots` once. Add a line to `problems` for each other run."""

    def unreadable(error: OSError) -> None:
        problems.append(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for root in roots:
        for folder, subfolders, files in os.walk(root, onerror=unreadable, followlinks=True):
            path = Path(folder)
            status = path.stat()
            if (place := (status.st_dev, status.st_ino or folder)) in seen:
                subfolders.clear()
                continue
            seen.add(place)
            subfolders.sort()
            if RESULT_FILE in files:
                try:
                    yield read_result(path)
                except UserError as error:
                    problems.append(str(error))
            elif RUN_FILES.intersection(files):
                problems.append(f"{folder} has not finished: it has no {RESULT_FILE}.")


def write_beside_runs(path: Path, content: bytes) -> None:
    """Write a report or an export where the user asks, unless that is a run's own file."""
    if path.name in RUN_FILES and path.exists():
        raise UserError(f"{path} belongs to a run. Choose another name.")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is no ordinary file. Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def load_results(folder: str | os.PathLike[str] = "runs") -> pandas.DataFrame:
    """Return a table with one row for each finished run under `folder`.

    The columns are the task, the methods, the scores, chance, each metric as `metrics.NAME`, the
    energy, each key, and each option as `component.option`. A damaged or unfinished run is left
    out, with a warning. Raises `UserError` if there is no such folder.

    Example:
        ntb.load_results("runs").groupby("neuron")["test"].mean()
    """
    import pandas  # Slow to import, and training does not need it.

    root = Path(folder)
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Pass the `out` folder of your runs.")
    rows = []
    problems: list[str] = []
    for result in finished_runs([root], problems):
        try:
            rows.append(_row(result))
        except (AttributeError, KeyError, TypeError) as error:
            problems.append(f"{result.folder / RESULT_FILE} is damaged: {error!r}.")
    for problem in problems:
        logger.warning("Left out: %s", problem)
    return pandas.DataFrame(rows)


def _row(result: Result) -> dict[str, Any]:
    config = dict(result.config)
    options = config.pop("options")
    task = config.pop("task")
    del config["plugins"]
    scores = (
        "metric",
        "valid",
        "test",
        "test_best",
        "best_epoch",
        "parameters",
        "seconds_per_step",
    )
    values = {
        "task": options.get(task, {}).get("dataset") or task,
        **result.methods,
        **{key: result[key] for key in scores},
        "chance": result.get("chance"),
        **{
            f"{entry}.{name}": score
            for entry in ("metrics", *REFERENCES.values())
            for name, score in result.get(entry, {}).items()
        },
        **{key: result.energy[key] for key in ("nj_per_step", "nj_per_sample")},
        **config,
        **{f"{owner}.{key}": v for owner, own in options.items() for key, v in own.items()},
        "data_hash": result.data["hash"],
        "source": result.get("source"),
        "folder": str(result.folder),
    }
    # Tuples, unlike lists, can be grouped by.
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
