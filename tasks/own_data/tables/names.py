"""What a column's name suggests. A name is a hint, which the column's values must bear out."""

import functools
import re
import unicodedata

_ID = r"(_?(id|no|nr|num|number|idx|index|code|name|编号|号))?"
_UNIT = r"(_?(n|u|μ|m|milli|micro|nano)?(s|secs?|seconds?)|_(min|h|utc|idx|index))?"
_HINTS = {
    "label": r"labels?|class(_?label)?|category|klasse|kategorie|clas+e|etiqueta|标签|类别",
    "target": r"target",
    "sample": r"id|(sample|sequence|seq|series|case|instance|trial|recording|versuch|messung"
    rf"|aufnahme|muestra|ensayo|essai|样本|试验){_ID}",
    "time": r"(t|time|step|time_?(step|stamp|point)|frame|date(_?time)?|zeit(stempel)?|schritt"
    rf"|datum|tiempo|fecha|temps|时间|时间戳){_UNIT}",
    "group": r"(subject|subj|speaker|participant|patient|user|person|group|proband|sprecher"
    rf"|teilnehmer|sujeto|paciente|sujet|受试者|被试){_ID}",
    "calendar": r"year|month|(week)?day|hour|minute|second",
    "session": rf"session{_ID}",
    "fold": rf"fold{_ID}",
    "split": r"split|partition|subset",
    "row": r"|index|unnamed_0",
}
_HINT = re.compile("|".join(f"(?P<{role}>{pattern})" for role, pattern in _HINTS.items()))
_NUMBERED = re.compile(r"(|.*[^\W\d_].*?)[\s_]*(?<![\d.,])(\d{1,9})")


def folded(name: str) -> str:
    """Return a name without the differences of letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def natural(name: str) -> str:
    """Return a key that sorts ch2 before ch10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name.casefold())


def hint(name: str) -> str:
    """Return the role that a name suggests, or ""."""
    match = _HINT.fullmatch(re.sub(r"[\W_]+", "_", folded(name)).strip("_"))
    return str(match.lastgroup) if match else ""


@functools.lru_cache(maxsize=1 << 16)
def stem_and_number(name: str) -> tuple[str, int] | None:
    """Split a name such as x_12 into ("x", 12). Names that count back, as t-2 does, all get 0."""
    if not (match := _NUMBERED.fullmatch(name)):
        return None
    counts_back = match[1].endswith("-") or "lag" in match[1].lower()
    return match[1], 0 if counts_back else int(match[2])
