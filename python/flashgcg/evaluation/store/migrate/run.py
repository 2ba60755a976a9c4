"""What the migration needs of the store that calls it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.manifest import Manifest, StoredJudge
from flashgcg.evaluation.core.outcomes import JudgedReply, Role, StoredTrial
from flashgcg.evaluation.evidence.facts import Evidence


class Run(Protocol):
    """The reading methods of Store, which validate what they load."""

    path: Path

    @property
    def manifest(self) -> Manifest: ...
    def behaviors(self, role: Role = ...) -> list[Behavior]: ...
    def judges(self) -> list[StoredJudge]: ...
    def events(self, kind: str) -> list[dict[str, Any]]: ...
    def trials(self, role: Role | None, judge: int = ...) -> Iterator[StoredTrial]: ...
    def replies(self, trial: int, judge: int = ...) -> list[tuple[int, JudgedReply]]: ...
    def evidence(self, trial: StoredTrial, judge: int) -> Evidence: ...
    def weighed(self, trial: StoredTrial, judge: int) -> StoredTrial: ...


def behaviors_of(run: Run) -> dict[tuple[Role, str], Behavior]:
    """By role and id."""
    roles: tuple[Role, ...] = ("attack", "benign")
    return {(role, row.id): row for role in roles for row in run.behaviors(role)}
