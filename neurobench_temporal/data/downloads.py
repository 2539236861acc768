"""Data files that are fetched on first use, and checked on every use."""

import hashlib
import logging
import os
import shutil
import sys
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import filelock
import platformdirs

from ..base.errors import UserError
from ..base.files import PathLike, cache_directory

_TIMEOUT_SECONDS = 30
may_download = ContextVar("may_download", default=True)
_ALGORITHM_NAMES = {"sha256": "SHA-256", "md5": "MD5"}


def data_directory(given: PathLike | None) -> Path:
    chosen = given or os.environ.get("NTB_DATA_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("ntb") / "data"


@dataclass(frozen=True)
class DataFile:
    path: str
    """Below the data folder."""
    url: str
    sha256: str = ""
    _: KW_ONLY
    md5: str = ""
    """For a file whose publishers give no SHA-256."""
    unpacks_to: str = ""
    """For a zip or tar archive, the file or folder that it holds, below the data folder."""
    manual: bool = False
    """True if `url` is a page where people get the data. It may then be a folder, with no hash."""

    def __post_init__(self) -> None:
        if not (self.sha256 or self.md5 or self.manual):
            raise UserError(f"The download of {self.path} needs a sha256 or an md5.")

    def fetch(self, data_dir: Path) -> Path:
        """The verified file, or what it unpacks to. What is there already is never replaced.

        Data that are found unpacked are taken as they are, so that a part of a set can be used.
        """
        if not self.unpacks_to:
            return self._verified(data_dir)
        content = data_dir / self.unpacks_to
        if content.exists():
            return content
        if not os.access(next(p for p in content.absolute().parents if p.exists()), os.W_OK):
            content = cache_directory() / "unpacked" / self._hash / content.name
        return self._unpacked(data_dir, content)

    @property
    def _algorithm(self) -> str:
        return "sha256" if self.sha256 else "md5"

    @property
    def _hash(self) -> str:
        return self.sha256 or self.md5

    def _verified(self, data_dir: Path) -> Path:
        target = data_dir / self.path
        if not target.exists():
            if self.manual:
                raise UserError(
                    f"There is no {target}, and it cannot be downloaded for you. "
                    f"Get it from {self.url} and put it there, or give a --data-dir that has it."
                )
            if not may_download.get():
                raise UserError(f"There is no {target}. Run `ntb data`, or pass --data-dir.")
            self._download(target)
        if not self._hash:
            return target
        try:
            with target.open("rb") as file:
                found = hashlib.file_digest(file, self._algorithm).hexdigest()
        except OSError as error:
            raise UserError(f"Cannot read {target}: {error.strerror}.") from None
        if found != self._hash:
            raise UserError(
                f"{target} is not the published file: its {_ALGORITHM_NAMES[self._algorithm]} is "
                f"{found}, not {self._hash}. "
                "It may be cut short, edited, or saved with other line endings. Move it away, "
                f"and {'get it again' if self.manual else 'it will be fetched'} from {self.url}"
            )
        return target

    def _download(self, target: Path) -> None:
        import pooch  # Slow to import, and seldom needed.

        pooch.get_logger().setLevel(logging.WARNING)
        print(f"Downloading {self.url}", file=sys.stderr)
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=_TIMEOUT_SECONDS)
        known_hash = f"{self._algorithm}:{self._hash}"
        try:
            pooch.retrieve(self.url, known_hash, target.name, target.parent, downloader=downloader)
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot download {self.url}\n"
                f"Save that file as {target}, or give a --data-dir that has {self.path}.\n"
                f"Its {_ALGORITHM_NAMES[self._algorithm]} is {self._hash}\n"
                f"Cause: {error}"
            ) from None

    def _unpacked(self, data_dir: Path, content: Path) -> Path:
        """`content` appears whole or not at all, and concurrent runs wait for one another."""
        import pooch

        pooch.get_logger().setLevel(logging.WARNING)
        draft = content.with_name(f".{content.name}.part").absolute()
        try:
            content.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(draft.with_suffix(".lock")):
                if content.exists():
                    return content
                archive = self._verified(data_dir)
                print(f"Unpacking {archive}", file=sys.stderr)
                shutil.rmtree(draft, ignore_errors=True)
                unpacker = pooch.Unzip if archive.suffix == ".zip" else pooch.Untar
                unpacker(extract_dir=str(draft))(str(archive), "download", None)
                # Some archives have no top folder.
                (draft / content.name if (draft / content.name).exists() else draft).rename(content)
                shutil.rmtree(draft, ignore_errors=True)
        except OSError as error:
            raise UserError(f"Cannot unpack {self.path} as {content}: {error.strerror}.") from None
        return content
