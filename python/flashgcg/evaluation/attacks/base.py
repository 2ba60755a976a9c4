"""What the config of every attack shares."""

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

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"name": self.name or self.kind}
