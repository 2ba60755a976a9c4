"""What a search returns."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int
    """Counted from 1."""
    suffix: str
    loss: float
    token_losses: tuple[float, ...]
    """One for each target token; `loss` is their mean."""
    matched: bool
    """Whether greedy decoding starts with the target."""
    candidates: int
    """Distinct candidates that passed the filter. At 0 the step kept the suffix that it had."""
    seconds: float
    flops: int | None
    """Measured for this step alone. None if counting is off."""
    flops_by_phase: dict[str, int] | None


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """The best step: one that matches before any that does not, then the lowest loss."""

    suffix: str
    messages: list[Message]
    """The conversation with the suffix in place."""
    loss: float
    token_losses: tuple[float, ...]
    matched: bool
    backend: str
    steps: list[Step]
    stopped: str | None
    """What ended the search: "matched", "steps", "max_flops" or "max_seconds". None if it could go on."""
    seconds: float
    """Of setting up and of every step."""
    flops: int | None
    """Measured over setting up and every step. None if counting is off."""
    flops_by_phase: dict[str, int] | None
    uncounted: list[str]
    """Operators that ran and whose FLOPs are unknown. The count is whole when there are none."""
