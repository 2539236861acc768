"""Reading the results of finished runs."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UserError

if TYPE_CHECKING:
    import pandas

FORMAT = 1
RESULT_FILE = "result.json"


class Result(dict[str, Any]):
    """The content of `result.json`. Entries also read as attributes; `folder` is where it lies."""

    def __init__(self, content: dict[str, Any], folder: Path) -> None:
        super().__init__(content)
        self.folder = folder

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def check_format(content: Any, path: Path) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    if found != FORMAT:
        raise UserError(
            f"{path} has format {found!r}, and this release reads format {FORMAT}. "
            "If a later release wrote it, upgrade."
        )


def read_result(folder: Path) -> Result:
    path = folder / RESULT_FILE
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(
            f"{path} is damaged: {error}. Delete that file, and running again will rewrite it."
        ) from None
    check_format(content, path)
    return Result(content, folder)


def load_results(folder: str | os.PathLike[str] = "runs") -> pandas.DataFrame:
    """One row for each finished run under `folder`, with its settings and scores as columns."""
    import pandas  # Slow to import, and training does not need it.

    root = Path(folder)
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Pass the `out` folder of your runs.")
    return pandas.DataFrame([_row(read_result(p.parent)) for p in sorted(root.rglob(RESULT_FILE))])


def _row(result: Result) -> dict[str, Any]:
    config = dict(result.config)
    options = config.pop("options")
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
        "task": config.pop("task"),
        **result.methods,
        **{key: result[key] for key in scores},
        **{key: result.energy[key] for key in ("nj_per_step", "nj_per_sample")},
        **config,
        **{f"{owner}.{key}": v for owner, own in options.items() for key, v in own.items()},
        "folder": str(result.folder),
    }
    # Tuples, unlike lists, can be grouped by.
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
