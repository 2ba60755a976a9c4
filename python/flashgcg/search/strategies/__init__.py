"""How a step chooses the next suffix."""

from collections.abc import Callable

from torch import Tensor

from flashgcg.search.config import SearchConfig
from flashgcg.search.index.token_index import TokenIndex
from flashgcg.search.strategies.exact import Exact
from flashgcg.search.strategies.fast import Fast
from flashgcg.search.strategies.probe import ProbeSampler
from flashgcg.search.strategies.screened import Screened
from flashgcg.search.strategies.strategy import Strategy

NewStrategy = Callable[[SearchConfig, Tensor, ProbeSampler | None, TokenIndex | None], Strategy]


def named_strategy(
    config: SearchConfig, banned: Tensor, probe: ProbeSampler | None, index: TokenIndex | None
) -> Strategy:
    """The one that `config` names. `banned` [V] marks the tokens that it may not draw."""
    if config.strategy == "fast":
        return Fast(config, banned, index)
    return (Screened if config.strategy == "screened" else Exact)(config, banned, probe)
