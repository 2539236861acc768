"""Data files that are fetched on first use, and checked on every use."""

import hashlib
import logging
import os
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from .errors import UserError

PathLike = str | os.PathLike[str]
_TIMEOUT_SECONDS = 30
may_download = ContextVar("may_download", default=True)


def data_directory(given: PathLike | None) -> Path:
    chosen = given or os.environ.get("NTB_DATA_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("ntb") / "data"


@dataclass(frozen=True)
class DataFile:
    path: str
    """Below the data folder."""
    url: str
    sha256: str

    def fetch(self, data_dir: Path) -> Path:
        """The verified file. One that is there already is only read, and never replaced."""
        target = data_dir / self.path
        if not target.exists():
            if not may_download.get():
                raise UserError(f"There is no {target}. Run `ntb data`, or pass --data-dir.")
            self._download(target)
        try:
            with target.open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UserError(f"Cannot read {target}: {error.strerror}.") from None
        if found != self.sha256:
            raise UserError(
                f"{target} is not the published file: its SHA-256 is {found}, not {self.sha256}. "
                "It may be cut short, edited, or saved with other line endings. "
                f"Move it away, and it will be fetched from {self.url}"
            )
        return target

    def _download(self, target: Path) -> None:
        import pooch  # Slow to import, and seldom needed.

        pooch.get_logger().setLevel(logging.WARNING)
        print(f"Downloading {self.url}", file=sys.stderr)
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=_TIMEOUT_SECONDS)
        try:
            pooch.retrieve(
                self.url, f"sha256:{self.sha256}", target.name, target.parent, downloader=downloader
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot download {self.url}\n"
                f"Save that file as {target}, or give a --data-dir that has {self.path}.\n"
                f"Its SHA-256 is {self.sha256}\n"
                f"Cause: {error}"
            ) from None
