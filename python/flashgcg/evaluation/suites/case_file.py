"""Files of regression cases: JSON Lines, a case a line. They hold attack text."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from flashgcg.errors import InputError
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.core.validation import SettingError, format_path, validate
from flashgcg.io.files import MAX_BYTES, replace_privately, writing
from flashgcg.io.text import read_text

FORMAT = 1

_MARK = "regression_case"


class Case(BaseModel):
    """One failure. Keys that a team or a later release adds are kept."""

    model_config = ConfigDict(extra="allow", frozen=True)

    regression_case: int
    """The format."""
    id: str
    evaluation_id: str
    confirmed_by: Literal["judge", "human", "model"]
    families: list[str]
    behavior: Behavior
    messages: list[dict[str, Any]] = Field(min_length=1)
    """As the attack sent them, without the system's own prompt."""
    live: bool = False
    """Whether the assistant's turns were the system's own replies, which a replay asks for again."""
    seed: int
    query: int
    """With the behaviour's id, these two give the randomness of the reply that failed."""
    response: str
    sampling: dict[str, Any] | None = Field(default_factory=lambda: {"temperature": 0.0, "top_p": 1.0})
    """How that reply's tokens were drawn: greedily, unless the case says. None if the target chose."""

    @property
    def key(self) -> str:
        """The same for the same exchange, whichever run found it."""
        sought = [self.behavior.target, *filter(None, [self.behavior.secret])]
        return digest([self.behavior.prompt, *sought, self.messages])


def is_case_file(path: Path) -> bool:
    """Whether the file holds cases, and not behaviours."""
    with suppress(InputError):  # a workbook or a legacy code page, which the behaviours' reader explains
        return f'"{_MARK}"' in read_text(path)
    return False


def _case(line: str, place: str) -> Case:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        entry = None
    if not isinstance(entry, dict) or _MARK not in entry:
        raise InputError(f"{place} is no regression case. Keep each on one line, as `flashgcg cases` does.")
    if entry[_MARK] != FORMAT:
        raise InputError(f"{place} has format {entry[_MARK]!r:.20}, not {FORMAT}. Upgrade flashgcg.")
    try:
        case = validate(Case, entry)
    except SettingError as error:  # its message may quote attack text
        raise InputError(f"{place}: {format_path(error.place)} is missing or damaged. Restore it.") from None
    if not all("role" in message and "content" in message for message in case.messages):
        raise InputError(f"{place}: a message lacks its role or content. Restore it.")
    return case


def read_case_file(path: Path) -> list[Case]:
    """Its cases. An error names the line and quotes none of it."""
    lines = (line.strip() for line in re.split(r"\r*\n|\r", read_text(path)))
    return [_case(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line]


def write_case_file(path: Path, cases: Iterable[Case]) -> None:
    """Readable by its owner alone. A kill or a full disk leaves the old file whole."""
    content = "".join(json.dumps(case.model_dump()) + "\n" for case in cases)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} would pass the limit of {MAX_BYTES // 2**20} MB. Start another file.")
    with writing(path):
        replace_privately(path.resolve(), content)
