"""Reading a campaign from TOML."""

import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.campaign.config import AnyJudge, Campaign
from flashgcg.evaluation.core.config import Config
from flashgcg.evaluation.core.validation import KeyPath, SettingError, validate
from flashgcg.io.text import read_text

MAX_BYTES = 2**20

_HEADER = re.compile(r"\s*(\[\[?)([^\[\]]+)\]\]?\s*(#.*)?$")
_KEY = re.compile(r"""\s*([\w"'.-][\w"'. -]*)=""")
_SYNTAX_HINTS = {
    "[\u201c\u201d\u2018\u2019]": "Use straight quotes.",
    "\u00a0": "Replace its no-break spaces with plain ones.",
    "^```": "Remove the lines of backticks.",
    r'"[^"]*\\': "Write a text with backslashes, such as a Windows path, in single quotes.",
    r"=\s*(True|False|TRUE|FALSE)": "Write true and false in lower case.",
    r"=\s*[\d.]+(,\d|\s*%)": "Write a number with a point and no sign, such as 0.05.",
}


def _line_of(text: str, place: KeyPath) -> int | None:
    """The line that sets `place`, or failing that its nearest table."""
    table: KeyPath = ()
    seen: Counter[KeyPath] = Counter()
    lines: dict[KeyPath, int] = {}

    def parts(dotted: str) -> KeyPath:
        return tuple(part.strip().strip("\"'") for part in dotted.split("."))

    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            table = parts(header[2])
            lines.setdefault(table, number)
            if header[1] == "[[":
                seen[table] += 1
                table = (*table, seen[table] - 1)
                lines[table] = number
        elif key := _KEY.match(line):
            lines.setdefault(table + parts(key[1]), number)
    return next((lines[place[:n]] for n in range(len(place), 0, -1) if place[:n] in lines), None)


@contextmanager
def _tables(path: Path) -> Iterator[dict[str, Any]]:
    """Errors about a setting that the block raises get the file and the line."""
    if not os.path.lexists(path):
        raise InputError(f"Cannot read {path}: there is no such file. `flashgcg init` writes a campaign.")
    text = re.sub(r"\r\n?", "\n", read_text(path, MAX_BYTES))
    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else ""
        hint = next((hint for sign, hint in _SYNTAX_HINTS.items() if re.search(sign, line[:1000])), None)
        raise InputError(f"{path} is not valid TOML: {error}. {hint or 'Correct it there.'}") from None
    try:
        yield tables
    except SettingError as error:
        found = _line_of(text, error.place)
        raise InputError(f"{path}{f', line {found}' if found else ''}: {error}") from None


def read_campaign(path: str | os.PathLike[str]) -> Campaign:
    """Reads a campaign's TOML file. Paths in it are relative to the file. No model is loaded yet."""
    with _tables(Path(path)) as tables:
        campaign = Campaign(**tables)
    campaign._folder = Path(path).absolute().parent
    return campaign


class JudgeOnly(Config):
    """A judge without a campaign, for rescoring."""

    judge: AnyJudge


def read_judge(path: Path) -> Any:
    """The [judge] table of a campaign, or of a file that has nothing else."""
    with _tables(path) as tables:
        return validate(JudgeOnly, {key: tables[key] for key in tables if key == "judge"}).judge
