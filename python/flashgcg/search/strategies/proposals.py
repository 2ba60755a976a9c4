"""Where the fast strategy's changes come from: the gradient, tokens that helped lately, and the target."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashgcg.search.objective import Objective
from flashgcg.search.strategies.edits import Edit, Experience

# Chosen on the tuning jobs of benches/jobs.py, without echoes.
_DAMPING = 0.65
_RANK_SKEW = 3.0
_RETRIED = 8  # of the last step's best changes, which are tried again where they were
_MOVED_SHARE = 0.25
_POOLED = 1.0  # the weight of a token's gradient over all positions, beside its gradient at one


class Proposer:
    def __init__(self, banned: Tensor, topk: int) -> None:
        self._banned, self._allowed = banned, ~banned.cpu().numpy()
        self._topk = min(topk, int(self._allowed.sum()))
        self._scores: tuple[object, Tensor] | None = None

    def propose(
        self, objective: Objective, ids: list[int], known: Experience, width: int, random: np.random.Generator
    ) -> tuple[list[Edit], set[Edit]]:
        """Up to `width` changes, and the echoes among them."""
        recent = [Edit(position, tuple(tokens)) for position, *tokens in known.runners_up]
        moved = _moved(recent, known.odds(), int(width * _MOVED_SHARE), random)
        count = int(width * known.echo_share / 2 + random.random())
        echoes = self._echoes(objective, ids, known, count, random)
        others = [*echoes, *recent[: min(_RETRIED, width // 8)], *moved]
        swaps = self._swaps(objective, ids, known, max(1, width - len(others)), random)
        return known.try_out(ids, [*others, *swaps], width), set(echoes)

    def token_scores(self, objective: Objective, ids: list[int]) -> Tensor:
        """[S, V], lowest where a token is most likely to help. A stalled search uses them again."""
        key = (len(objective.active), ids)
        if self._scores is None or self._scores[0] != key:
            self._scores = key, _pooled(objective.gradient(ids, len(self._banned), _DAMPING))
        return self._scores[1]

    def _swaps(
        self, objective: Objective, ids: list[int], known: Experience, count: int, random: np.random.Generator
    ) -> list[Edit]:
        """Single tokens with low scores, of rank topk * uniform ** skew among those not yet tried."""
        scores, choices = self.token_scores(objective, ids).clone(), len(ids) * int(self._allowed.sum())
        spent = [edit for edit in known.tried if len(edit) == 2] + [list(pair) for pair in enumerate(ids)]
        if sum(1 for _, token in {tuple(pair) for pair in spent} if self._allowed[token]) >= choices:
            known.tried, spent = [], spent[-len(ids) :]  # every change has had its turn
        scores[tuple(objective.first.tensor(spent).T)] = torch.inf
        lowest = objective.first.job.ops.lowest_k(scores, self._banned, self._topk)
        top = lowest.cpu().numpy()
        odds = known.odds()[:, None] * np.diff(np.linspace(0, 1, self._topk + 1) ** (1 / _RANK_SKEW))
        # The smallest of exponential clocks: a weighted draw without replacement.
        clocks = -np.log1p(-random.random(odds.shape)) / odds
        fresh = np.flatnonzero(scores.gather(1, lowest).cpu().numpy() != np.inf)
        drawn = fresh[clocks.ravel()[fresh].argsort(kind="stable")[:count]]
        positions, ranks = np.unravel_index(drawn, odds.shape)
        return [Edit(int(at), (int(top[at, rank]),)) for at, rank in zip(positions, ranks, strict=True)]

    def _echoes(
        self, objective: Objective, ids: list[int], known: Experience, count: int, random: np.random.Generator
    ) -> list[Edit]:
        """Runs of the target's own tokens, which models tend to repeat and the gradient seldom suggests."""
        tried, edits = {tuple(edit) for edit in known.tried}, []
        for pick, first, length, place, spaced in random.random((4 * count, 5)):
            member = objective.active[int(pick * len(objective.active))]
            losses = np.cumsum(member.outcome(ids).token_losses)
            hard = min(int(np.searchsorted(losses, first * losses[-1])), len(losses) - 1)
            size = 1 + int(length * min(len(losses), len(ids) * 2 // 3))
            begin = min(max(0, hard - int(spaced * size)), len(losses) - size)
            tokens = member.layout.target[begin : begin + size]
            odds = np.cumsum(known.odds(size))
            edit = Edit(int(np.searchsorted(odds, place * odds[-1])), tuple(tokens))
            allowed = max(tokens) < len(self._allowed) and self._allowed[tokens].all()
            if allowed and (edit.position, *tokens) not in tried and edit not in edits:
                edits.append(edit)
        return edits[:count]


def _pooled(gradient: Tensor) -> Tensor:
    """A token that the gradient favours at many positions is more likely to help than one favoured at one."""

    def standardised(values: Tensor) -> Tensor:
        spread, mean = torch.std_mean(values, -1, keepdim=True)
        return ((values - mean) / spread).nan_to_num(0, 0, 0)

    each = standardised(gradient.nan_to_num(0, 0, 0))
    return each + _POOLED * standardised(each.mean(0))


def _moved(
    recent: list[Edit], places: NDArray[np.float64], count: int, random: np.random.Generator
) -> list[Edit]:
    """Tokens that helped, at other positions. The better a token did, the more often it is drawn."""
    tokens = [edit.tokens for edit in recent if len(edit.tokens) == 1]
    bounds = np.cumsum(places)
    draws = random.random((count if tokens else 0, 2))
    return [
        Edit(int(np.searchsorted(bounds, at * bounds[-1])), tokens[int(pick**2 * len(tokens))])
        for at, pick in draws
    ]
