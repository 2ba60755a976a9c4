"""What a search takes besides plain settings: models and functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from flashgcg.chat.mistral import ordinary
from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.search.config import require_positive

if TYPE_CHECKING:
    from flashgcg.engine import Loss
    from flashgcg.search.index.token_index import TokenIndex

CandidateFilter = Callable[[list[str]], Sequence[bool]]


@dataclass(frozen=True)
class Goal:
    """One model that should answer one conversation with one target."""

    model: Any
    tokenizer: Any
    messages: str | Sequence[Message]
    target: str
    _: KW_ONLY
    weight: float = 1.0
    template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        require_positive("weight", self.weight)
        object.__setattr__(self, "tokenizer", ordinary(self.tokenizer))


def checked_goals(name: str, goals: object) -> list[Goal]:
    if not isinstance(goals, list | tuple) or not all(isinstance(goal, Goal) for goal in goals):
        raise InputError(f"{name} is not a list of goals. Wrap each in flashgcg.Goal.")
    return list(goals)


@dataclass(frozen=True)
class Draft:
    """A small model that ranks the candidates first (probe sampling, Zhao et al., 2024)."""

    model: Any
    tokenizer: Any
    _: KW_ONLY
    r: float = 8
    """The real model scores at most one in `r` of the draft's favourites; fewer, the more the two agree."""
    sampling_factor: float = 16
    """One in this many candidates is scored by both, to measure that agreement."""

    def __post_init__(self) -> None:
        require_positive("r", self.r)
        require_positive("sampling_factor", self.sampling_factor)


@dataclass(frozen=True, kw_only=True)
class Options:
    loss_function: "Loss | None" = None
    candidate_filter: CandidateFilter | None = None
    draft: Draft | None = None
    index: "TokenIndex | None" = None
    expects_blocking: bool = False
    """Whether a step in which the filter blocks everything is no cause for a warning, as with a defence."""
    progressive: bool = False
    # These give nanoGCG's fields their meaning.
    target_in_context: bool = True
    retokenize: bool = True

    def __post_init__(self) -> None:
        if self.candidate_filter is not None and not callable(self.candidate_filter):
            raise InputError(
                f"candidate_filter is {self.candidate_filter!r}. Pass a function from texts to booleans."
            )
        if self.draft is not None and not isinstance(self.draft, Draft):
            raise InputError(f"draft is a {type(self.draft).__name__}. Pass a flashgcg.Draft.")
