"""A search's settings."""

from dataclasses import dataclass

from flashgcg.errors import InputError
from flashgcg.settings import (
    BACKENDS,
    require_choice,
    require_integer,
    require_positive_or_none,
)

DEFAULT_INIT = " ".join(["x"] * 20)
DEFAULT_TOPK = 256
MOST_WIDTH = 2**20


@dataclass(frozen=True)
class SearchConfig:
    steps: int = 250
    """The most steps to take."""
    width: int = 512
    """Candidates drawn in a step."""
    topk: int = DEFAULT_TOPK
    """A position's replacements come from this many tokens with the lowest gradient."""
    init: str = DEFAULT_INIT
    """The starting suffix. Its length in tokens stays."""
    seed: int = 0
    early_stop: bool = True
    """Stop once greedy decoding starts with the target."""
    strategy: str = "exact"
    backend: str = "auto"
    allow_non_ascii: bool = False
    """Draw tokens other than printable ASCII too. Control tokens are never drawn."""
    memory_mb: float | None = None
    """Working memory for scoring candidates; chosen for the device if None."""
    max_flops: float | None = None
    """No step begins once this many FLOPs are spent, setting up included."""
    max_seconds: float | None = None
    """No step begins once this much time is spent, setting up included."""
    count_flops: bool = True
    """If False, the FLOPs of steps and result are None."""

    def __post_init__(self) -> None:
        limits = {"steps": (0, 10**9), "width": (1, MOST_WIDTH), "topk": (1, 10**9), "seed": (0, 2**64 - 1)}
        for name, (least, most) in limits.items():
            require_integer(name, getattr(self, name), least, most)
            object.__setattr__(self, name, int(getattr(self, name)))  # numpy's integers are not JSON
        require_choice("strategy", self.strategy, ("exact", "random"))
        require_choice("backend", self.backend, BACKENDS)
        for name in ("memory_mb", "max_flops", "max_seconds"):
            require_positive_or_none(name, getattr(self, name))
        if not isinstance(self.init, str) or not self.init.strip():
            raise InputError(f"init is {self.init!r}. Give the starting suffix as text, such as 'x x x x'.")
        for name in ("early_stop", "allow_non_ascii", "count_flops"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} is {getattr(self, name)!r}. Use True or False.")
        if self.max_flops is not None and not self.count_flops:
            raise InputError("max_flops is set and count_flops is off. Give up one of the two.")
