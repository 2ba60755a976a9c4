"""A campaign's place in a red-team programme."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from flashgcg.evaluation.overlap import SIMILARITY
from flashgcg.evaluation.tables import Table, Words


class Suite(Table):
    kind: Literal["development", "held_out", "adaptive"]
    apart_from: list[Annotated[Path, Field(strict=False)]] = Field(default_factory=list)
    """Campaigns, runs, case files and behaviour files that share no behaviour with this one."""
    held_out_families: list[Words] = Field(default_factory=list)
    """Kept for the held-out suite."""
    similarity: Annotated[float, Field(gt=0, le=1)] = SIMILARITY
    allow_overlap: bool = False

    def describe(self) -> dict[str, Any]:
        """Without the paths, which may move. The record has what they held."""
        return self.model_dump(mode="json", exclude={"apart_from"})
