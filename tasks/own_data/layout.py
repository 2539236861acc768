"""Finds the files that are a data set's training, validation and test parts."""

import re
from collections import defaultdict
from pathlib import Path

import neurobench_temporal as ntb

SPIKE_SUFFIXES = (".h5", ".hdf5")
TABLE_SUFFIXES = (".tsv", ".csv", ".txt")
SOUND_SUFFIX = ".wav"
SUFFIXES = (".ts", *TABLE_SUFFIXES, ".npz", *SPIKE_SUFFIXES, SOUND_SUFFIX)
"""If a data set is present in several formats, the first of these is read."""
TRAIN, VALID, TEST = PARTS = ("train", "valid", "test")

_WORD_START, _WORD_END = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))", r"(?![a-z])(?!(?<=[A-Z])[A-Z])"
_VARIANT = re.compile(r"(_eq|_nmv|_disc|_?dimension\d+)+$")
_PART = re.compile(
    rf"{_WORD_START}(?i:(?P<train>train(?:ing)?)|(?P<valid>val|valid|validation|dev)"
    rf"|(?P<test>test(?:ing)?))(?i:set|data)?{_WORD_END}"
)


def split_name(name: str) -> tuple[str, str | None]:
    """Split a name such as "GunPoint_TRAIN" into ("GunPoint", "train"). The part may be None."""
    matches = list(_PART.finditer(name))
    if not matches:
        return name, None
    last = matches[-1]
    sides = name[: last.start()], name[last.end() :]
    return "_".join(filter(None, (side.strip("_-. ") for side in sides))), last.lastgroup


def holds_data(folder: Path) -> bool:
    return bool(data_files(folder)) or _holds_sounds(folder)


def _holds_sounds(folder: Path) -> bool:
    return any(next(folder.glob("*/" * depth + "*.[wW][aA][vV]"), None) for depth in range(4))


def data_files(folder: Path) -> list[Path]:
    """Return the files in a folder that could each be a data set, or a part of one."""
    try:
        files = sorted(folder.iterdir())
    except OSError as error:
        raise ntb.UserError(f"Cannot list {folder}: {error.strerror}.") from None
    return [
        file
        for file in files
        if file.suffix.lower() in SUFFIXES[:-1] and not file.name.startswith((".", "~$"))
        if file.is_file() and (file.suffix.lower() != ".txt" or split_name(file.stem)[1])
    ]


def find_parts(path: Path) -> dict[str, Path]:
    """Return the data set's files by part. A single file or a folder of sounds is `TRAIN`."""
    if not path.is_dir():
        base, part = split_name(path.stem)
        files = _sets(data_files(path.parent))[base.casefold(), path.suffix.lower()] if part else []
        parts = _by_part([file for file in files if split_name(file.stem)[1]])
        return parts if TRAIN in parts else {TRAIN: path}
    sets = _sets(data_files(path))
    if not sets and _holds_sounds(path):
        return {TRAIN: path}
    with_train = {k: v for k, v in sets.items() if any(split_name(f.stem)[1] == TRAIN for f in v)}
    candidates = with_train or sets
    # The archives put variants, such as the equally long Name_eq_TRAIN.ts, beside Name_TRAIN.ts.
    bases = {base for base, _ in candidates}
    candidates = {k: v for k, v in candidates.items() if _original(k[0], bases) == k[0]}
    if len({base for base, _ in candidates}) != 1:
        names = ", ".join(files[0].name for files in list(candidates.values())[:6])
        raise ntb.UserError(
            f"Expected one data set in {path}, found {names or 'none'}. Name its file."
        )
    best = min(candidates, key=lambda key: (-len(candidates[key]), SUFFIXES.index(key[1])))
    return find_parts(min(candidates[best], key=lambda f: split_name(f.stem)[1] != TRAIN))


def _original(base: str, bases: set[str]) -> str:
    plain = _VARIANT.sub("", base)
    return plain if plain in bases else base


def _sets(files: list[Path]) -> dict[tuple[str, str], list[Path]]:
    sets = defaultdict(list)
    for file in files:
        sets[split_name(file.stem)[0].casefold(), file.suffix.lower()].append(file)
    return sets


def _by_part(files: list[Path]) -> dict[str, Path]:
    parts: dict[str, Path] = {}
    for file in files:
        part = str(split_name(file.stem)[1])
        if parts.setdefault(part, file) != file:
            raise ntb.UserError(
                f"{parts[part]} and {file.name} are both the {part} part. Move one."
            )
    return {part: parts[part] for part in PARTS if part in parts}
