"""The number of the run format, and reading a run's checkpoint."""

import io
import zipfile
from pathlib import Path
from typing import Any

from .errors import RunError, UserError

FORMAT = 1
CHECKPOINT_FILE = "checkpoint.pt"


def check_format(content: Any, path: Path | str) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    if found != FORMAT:
        raise UserError(
            f"{path} has format {found!r}, and this release reads format {FORMAT}. "
            "If a later release wrote it, upgrade."
        )


class DamagedCheckpoint(RunError):
    """A checkpoint cannot be loaded, or fails its checksums."""


def parse_checkpoint(stored: bytes, path: Path) -> dict[str, Any]:
    import torch  # Reports check formats without it.

    try:
        # PyTorch writes checksums, but loads a tensor without looking at them.
        if entry := zipfile.ZipFile(io.BytesIO(stored)).testzip():
            raise zipfile.BadZipFile(entry)
        content = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    except Exception as error:
        raise DamagedCheckpoint(f"{path} is damaged.") from error
    check_format(content, path)
    return content


def load_checkpoint(folder: Path) -> dict[str, Any]:
    """Load the checkpoint of a folder that the user named."""
    path = folder / CHECKPOINT_FILE
    if not path.is_file():
        inside = min(folder.glob(f"*/{CHECKPOINT_FILE}"), default=None)
        example = f", such as {inside.parent}" if inside else ""
        raise UserError(f"There is no {path}. Pass the folder of one run{example}.")
    try:
        return parse_checkpoint(path.read_bytes(), path)
    except (DamagedCheckpoint, OSError) as error:
        raise UserError(f"{path} is damaged, or is no checkpoint of a run.") from error
