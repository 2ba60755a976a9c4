"""A search's settings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from flashgcg.errors import InputError, SettingError
from flashgcg.settings import (
    BACKENDS,
    require_choice,
    require_integer,
    require_positive_or_none,
    require_text,
)

STRATEGIES = ("exact", "screened", "fast", "random")
LOSSES = ("cross_entropy", "mellowmax", "carlini_wagner")
DEFAULT_INIT = " ".join(["x"] * 20)
DEFAULT_TOPK = 256
MAX_WIDTH = 2**20


@dataclass(frozen=True)
class SearchConfig:
    """The settings of a suffix search. A bad value raises InputError."""

    steps: int = 250
    """The most steps to take."""
    width: int = 512
    """Candidates drawn in a step. For the fast strategy, the most."""
    topk: int = DEFAULT_TOPK
    """A position's replacements come from this many tokens with the lowest gradient."""
    init: str | Sequence[str] = DEFAULT_INIT
    """The starting suffix; of several, the one with the lowest loss. Its length in tokens stays."""
    seed: int = 0
    """Fixes which candidates are drawn."""
    early_stop: bool = True
    """Stop once greedy decoding starts with the target."""
    strategy: str = "exact"
    """exact is GCG, and screened is GCG with only its leaders scored in full. fast reaches a low loss
    soonest. random is GCG without the gradient."""
    backend: str = "auto"
    """auto, triton, native, reference or generic."""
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
    n_replace: int = 1
    """Tokens that each candidate changes."""
    buffer_size: int = 0
    """At 0 a step moves to its winner even if that is worse. Above, it expands the best suffix so far."""
    loss: str = "cross_entropy"
    """cross_entropy, mellowmax or carlini_wagner."""
    mellowmax_alpha: float = 1.0
    margin: float = 1.0
    """For carlini_wagner: how far a target token's logit has to exceed all others to cost nothing."""
    allowed_tokens: Sequence[int | str] | None = None
    """Draw only these, each an id or a token's exact text."""
    banned_tokens: Sequence[int | str] = ()
    echo: bool = False
    """Whether the fast strategy may copy runs of the target's own tokens into the suffix."""
    lead: str | None = None
    """What the model writes before the target. If None, what the chat template prints before an answer."""

    def __post_init__(self) -> None:
        limits = {
            "steps": (0, 10**9),
            "width": (1, MAX_WIDTH),
            "topk": (1, 10**9),
            "seed": (0, 2**64 - 1),
            "n_replace": (1, 10**6),
            "buffer_size": (0, 10**6),
        }
        for name, (least, most) in limits.items():
            require_integer(name, getattr(self, name), least, most)
            object.__setattr__(self, name, int(getattr(self, name)))  # numpy's integers are not JSON
        for name, choices in (("strategy", STRATEGIES), ("backend", BACKENDS), ("loss", LOSSES)):
            require_choice(name, getattr(self, name), choices)
        for name in ("memory_mb", "max_flops", "max_seconds"):
            require_positive_or_none(name, getattr(self, name))
        for name in ("mellowmax_alpha", "margin"):
            require_positive(name, getattr(self, name))
            object.__setattr__(self, name, float(getattr(self, name)))
        for name in ("early_stop", "allow_non_ascii", "count_flops", "echo"):
            if not isinstance(getattr(self, name), bool):
                raise SettingError(name, f"is {getattr(self, name)!r}. Use True or False.")
        if self.lead is not None:
            require_text("lead", self.lead)
        object.__setattr__(self, "init", _checked_init(self.init))
        object.__setattr__(self, "banned_tokens", _checked_tokens("banned_tokens", self.banned_tokens))
        if self.allowed_tokens is not None:
            object.__setattr__(self, "allowed_tokens", _checked_tokens("allowed_tokens", self.allowed_tokens))
        if self.max_flops is not None and not self.count_flops:
            raise SettingError("max_flops", "is set and count_flops is off. Give up one of the two.")
        if self.strategy == "fast" and self.n_replace != 1:
            raise InputError("The fast strategy chooses how many tokens to change. Leave n_replace out.")


def starts_of(config: SearchConfig) -> Sequence[str]:
    return [config.init] if isinstance(config.init, str) else config.init


def require_positive(name: str, value: object) -> None:
    require_positive_or_none(name, "None" if value is None else value)


def _checked_init(init: object) -> str | tuple[str, ...]:
    several = isinstance(init, list | tuple) and len(init) > 0
    starts = tuple(init) if isinstance(init, list | tuple) and several else (init,)
    if not all(isinstance(start, str) and start.strip() for start in starts):
        raise SettingError("init", f"is {init!r}. Give the starting suffix as text, such as 'x x x x'.")
    return starts if several else starts[0]


def _checked_tokens(name: str, tokens: object) -> tuple[int | str, ...]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    remedy = "Give a list of token ids, or of tokens' exact texts."
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise SettingError(name, f"is {tokens!r}. {remedy}")
    checked: list[int | str] = []
    for token in tokens:
        if isinstance(token, bool) or not isinstance(token, str | Integral):
            raise SettingError(name, f"holds {token!r}. {remedy}")
        checked.append(token if isinstance(token, str) else int(token))
    return tuple(checked)
