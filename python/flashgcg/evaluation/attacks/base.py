"""What the config of every attack shares."""

from pathlib import Path
from typing import Any, ClassVar

from flashgcg.evaluation.core.config import NonEmptyStr, PartConfig

SUFFIX = "suffix"


class AttackConfig(PartConfig):
    """The keys that every [[attacks]] table has."""

    family: ClassVar[str | None] = None
    """The mechanism that a suite can hold out. Its kind by default."""

    name: NonEmptyStr | None = None
    """Its kind by default."""
    adaptive: bool = False

    def stated_texts(self, folder: Path) -> list[str]:
        """The user's texts around the behaviour, where its description has them only once it is built."""
        return []

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"name": self.name or self.kind}
