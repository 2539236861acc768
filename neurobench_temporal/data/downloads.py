"""Data files that are fetched on first use, and checked on every use."""

import hashlib
import logging
import os
import shutil
import stat
import sys
import tarfile
import tempfile
import zipfile
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import filelock
import platformdirs

from ..base.errors import UserError
from ..base.files import PathLike, cache_directory

_TIMEOUT_SECONDS = 30
_ALGORITHM_NAMES = {"sha256": "SHA-256", "md5": "MD5"}
may_download = ContextVar("may_download", default=True)


class MissingData(UserError):
    """A task's file is not in the data folder, and was not downloaded."""


def data_directory(given: PathLike | None) -> Path:
    """Return the data folder: `given`, or `NTB_DATA_DIR`, or one in the user's cache folder."""
    chosen = given or os.environ.get("NTB_DATA_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("ntb") / "data"


@dataclass(frozen=True)
class DataFile:
    """A file that a task needs, with the address to download it from and its hash.

    List it in the task's `files`, and call `fetch` in `load`:

        files = (ntb.DataFile("mine/train.csv", "https://example.org/train.csv", sha256),)
    """

    path: str
    """Where the file is kept, relative to the data folder."""
    url: str
    sha256: str = ""
    _: KW_ONLY
    mirrors: tuple[str, ...] = ()
    """Other addresses of the same file, which are tried in order if `url` does not give it."""
    md5: str = ""
    """For a file whose publishers give no SHA-256."""
    unpacks_to: str = ""
    """For a zip or tar archive, the file or folder that it holds, relative to the data folder."""
    manual: bool = False
    """True if `url` is a page where people get the data. It may then be a folder, with no hash."""

    def __post_init__(self) -> None:
        if not (self.sha256 or self.md5 or self.manual):
            raise UserError(f"The download of {self.path} needs a sha256 or an md5.")
        if isinstance(self.mirrors, str):
            raise UserError(f"The mirrors of {self.path} are one string. Put it in a tuple.")

    def fetch(self, data_dir: Path) -> Path:
        """Return the path of the file, or of what it unpacks to, downloading it if necessary.

        Files in `data_dir` are never replaced. Data that are found unpacked are not hashed, so that
        a part of a set can be used. Raises a `UserError` if the file cannot be had or has another
        hash.
        """
        if not self.unpacks_to:
            return self._verified(data_dir)
        content = data_dir / self.unpacks_to
        if content.exists():
            return content
        if os.access(next(p for p in content.absolute().parents if p.exists()), os.W_OK):
            return self._unpacked(data_dir, content, in_cache=False)
        content = cache_directory() / "unpacked" / self._hash / content.name
        return self._unpacked(data_dir, content, in_cache=True)

    @property
    def _algorithm(self) -> str:
        return "sha256" if self.sha256 else "md5"

    @property
    def _hash(self) -> str:
        return self.sha256 or self.md5

    def _hash_of(self, path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, self._algorithm).hexdigest()

    def _verified(self, data_dir: Path) -> Path:
        target = data_dir / self.path
        if not target.exists():
            if self.manual:
                raise MissingData(
                    f"There is no {target}, and it cannot be downloaded for you. "
                    f"Get it from {self.url} and put it there, or give a --data-dir that has it."
                )
            if not may_download.get():
                raise MissingData(
                    f"There is no {target}. Run `ntb data` for its task, or pass --data-dir."
                )
            self._download(target)
        if not self._hash:
            return target
        try:
            found = self._hash_of(target)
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
        failures = []
        for url in (self.url, *self.mirrors):
            try:
                return self._download_from(url, target)
            except (OSError, ValueError) as error:
                failures.append(f"Cannot download {url}\nCause: {error}\n")
        raise MissingData(
            f"{''.join(failures)}"
            f"Save that file as {target}, or give a --data-dir that has {self.path}.\n"
            f"Its {_ALGORITHM_NAMES[self._algorithm]} is {self._hash}"
        )

    def _download_from(self, url: str, target: Path) -> None:
        import pooch  # Slow to import, and seldom needed.

        print(f"Downloading {url}", file=sys.stderr)
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=_TIMEOUT_SECONDS)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Not `pooch.retrieve`, whose temporary file only its owner may read.
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            downloader(url, draft := Path(folder, target.name), None)
            if (found := self._hash_of(draft)) != self._hash:
                raise ValueError(
                    f"the server sent {draft.stat().st_size:,} bytes, whose hash is {found}"
                )
            draft.replace(target)

    def _unpacked(self, data_dir: Path, content: Path, in_cache: bool) -> Path:
        """Unpack the archive as `content`, atomically. Concurrent runs wait for one another."""
        draft = content.with_name(f".{content.name}.part").absolute()
        size_record = draft.with_suffix(".size")

        def is_ready() -> bool:
            # A user may keep a part of a set, but a cache that lost files is damaged.
            if not (in_cache and content.exists()):
                return content.exists()
            return size_record.exists() and size_record.read_bytes() == _total_size(content)

        try:
            if is_ready():
                return content
            content.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(draft.with_suffix(".lock")):
                if is_ready():
                    return content
                _unpack(self._verified(data_dir), draft)
                # Some archives have no top folder.
                unpacked = draft / content.name if (draft / content.name).exists() else draft
                if in_cache:
                    shutil.rmtree(content, ignore_errors=True)
                    size_record.write_bytes(_total_size(unpacked))
                unpacked.replace(content)
                shutil.rmtree(draft, ignore_errors=True)
        except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
            advice = " Set NTB_CACHE_DIR to a folder that you can write." if in_cache else ""
            raise UserError(f"Cannot unpack {self.path} as {content}: {error}.{advice}") from None
        return content


def _unpack(archive: Path, folder: Path) -> None:
    """Unpack a zip or tar archive into a new folder, with the permissions of the user's umask."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    print(f"Unpacking {archive}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    mode = stat.S_IMODE(folder.stat().st_mode)  # Read first, since a tar archive may change it.
    unpacker = pooch.Unzip if archive.suffix == ".zip" else pooch.Untar
    unpacker(extract_dir=str(folder))(str(archive), "download", None)
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(mode if path.is_dir() else mode & 0o666)


def _total_size(content: Path) -> bytes:
    """Return the number of bytes in a file or a folder, as text."""
    return b"%d" % sum(p.stat().st_size for p in (content, *content.rglob("*")) if p.is_file())
