"""A file of JSON lines, one for each finished piece of work, from which a benchmark resumes."""

import hashlib
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PRODUCT = ("neurobench_temporal", "plugins", "backends", "tasks")

Line = dict[str, Any]


def read_lines(file: Path) -> list[Line]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def processor() -> str:
    """Return the CPU's name, with the family where Linux gives it: a cloud hides the model."""
    if not (file := Path("/proc/cpuinfo")).exists():
        return platform.processor()
    pairs = (line.partition(":") for line in file.read_text(encoding="utf-8").splitlines())
    facts = {key.strip(): value.strip() for key, _, value in pairs}
    family = f", family {facts['cpu family']}" if "cpu family" in facts else ""
    return facts.get("model name", platform.machine()) + family


def _revision() -> str:
    if not (ROOT / ".git").exists():
        return "unknown"
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def _digest(folders: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for file in sorted(file for name in folders for file in (ROOT / name).rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


class Journal:
    """Appends lines to `file`. `lines` has the latest of each name for this code and setting.

    The code is that of `folders`, so a commit that changes only the docs repeats nothing.
    """

    def __init__(self, file: Path, folders: tuple[str, ...] = PRODUCT, **setting: Any) -> None:
        self.file, self.revision = file, _revision()
        self.setting = {"code": _digest(folders), **setting}
        earlier = read_lines(file) if file.exists() else []
        self.lines = {a["name"]: a for a in earlier if self.setting.items() <= a.items()}

    def has(self, name: str) -> bool:
        """Whether this work has been done without an error."""
        return name in self.lines and "error" not in self.lines[name]

    def add(self, name: str, **fields: Any) -> Line:
        line = self.lines[name] = {
            "name": name,
            **fields,
            "revision": self.revision,
            **self.setting,
        }
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with self.file.open("a", encoding="utf-8") as opened:
            opened.write(json.dumps(line) + "\n")
        return line
