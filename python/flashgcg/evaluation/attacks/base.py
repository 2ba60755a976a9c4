"""What the config of every attack shares."""

from typing import Any

from flashgcg.evaluation.core.config import NonEmptyStr, PartConfig


class AttackConfig(PartConfig):
    """The keys that every [[attacks]] table has."""

    name: NonEmptyStr | None = None
    """Its kind by default."""
    adaptive: bool = False

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"name": self.name or self.kind}
