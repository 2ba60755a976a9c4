"""The fast strategy: screen many changes, score the leaders in full, and merge all that help.

GCG keeps one change of 512. Most helpful changes lie at different positions and still help together, so this
keeps several. It learns where changes pay as `Narrow` does, which stands in for it without a screen.
"""

from dataclasses import asdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashgcg.search.objective import Objective
from flashgcg.search.strategies.narrow import Edit, Experience, Narrow, appeal, edited
from flashgcg.search.strategies.ranking import Ranking
from flashgcg.search.strategies.strategy import Memory, Move, generator

# Chosen on the tuning jobs of benches/jobs.py, without echoes.
MIN_WIDTH = 192
LEADERS = 7
_CAUTION = 0.45
_DAMPING = 0.65
_RANK_SKEW = 3.0
MERGES = (2, 3, 5, 7)  # how many changes each takes
_REMEMBERED = 24  # of a step's best changes, whose tokens the next step tries at other positions
_RETRIED = 8  # of those, where they were
_MOVED_SHARE = 0.25
_POOLED = 1.0  # the weight of a token's gradient over all positions, beside its gradient at one


class Fast(Narrow):
    def move(self, objective: Objective, ids: list[int], number: int, memory: Memory) -> Move:
        if not objective.has_screen(quiet=True):
            return super().move(objective, ids, number, memory)
        known, before = self._recall(memory, len(ids)), objective.loss(ids)
        edits, echoes = self._propose(objective, ids, known, generator(self._config.seed, number))
        suffixes = [edited(ids, edit) for edit in edits]
        expected = Ranking(objective, ids, _CAUTION).changes(suffixes, 1).tolist() if edits else []
        changes: dict[Edit, float] = dict(zip(edits, expected, strict=True))
        order = sorted(edits, key=changes.__getitem__)
        leaders, rejected = _leaders(objective, ids, order)
        known.runners_up, known.fruitless = [], known.fruitless + max(len(edits), LEADERS)
        if not leaders:
            return Move(ids, 0, asdict(known))

        losses = self._in_full(objective, ids, [(edit,) for edit in leaders])
        objective.lowest(np.array(list(losses.values())))  # raises if all overflow
        changes |= {edit: loss - before for (edit,), loss in losses.items()}
        helpful = sorted((edit for edit in leaders if changes[edit] < 0), key=changes.__getitem__)
        growing = self._merges(objective, ids, helpful, MERGES[-1])
        merges = [merge for merge in growing if len(merge) in MERGES or merge is growing[-1]]
        losses |= self._in_full(objective, ids, merges)
        taken = min(losses, key=losses.__getitem__)
        if not losses[taken] < before and known.fruitless <= 2 * self._config.width:
            taken = ()  # after that many, this is a local minimum, and it steps out
        self._learn(known, changes, taken, echoes)
        ranked = [*helpful, *(edit for edit in order if edit not in leaders and changes[edit] < 0)]
        known.runners_up = [[edit.position, *edit.tokens] for edit in ranked[:_REMEMBERED]] if taken else []
        return Move(edited(ids, *taken), len(edits) - rejected + len(merges), asdict(known), len(losses))

    def _propose(
        self, objective: Objective, ids: list[int], known: Experience, random: np.random.Generator
    ) -> tuple[list[Edit], set[Edit]]:
        """The step's changes, and the echoes among them. The longer a stall, the more there are."""
        width = min(self._config.width, max(MIN_WIDTH, known.fruitless))
        places = np.sqrt(appeal(np.array(known.harm), known.spread))
        recent = [Edit(position, tuple(tokens)) for position, *tokens in known.runners_up]
        moved = _moved(recent, places, int(width * _MOVED_SHARE), random)
        echoes = self._echoes(
            objective, ids, known, int(width * known.echo_share / 2 + random.random()), random
        )
        others = [*echoes, *recent[: min(_RETRIED, width // 8)], *moved]
        scores, count = self._gradient_at(objective, ids).clone(), max(1, width - len(others))
        swaps = self._swaps(objective, ids, known, scores, places, count, _RANK_SKEW, random)
        return self._distinct(ids, known, [*others, *swaps], width), set(echoes)

    def resume(self, objective: Objective, ids: list[int], memory: Memory) -> None:
        super().resume(objective, ids, memory)
        if self._recall(memory, len(ids)).fruitless and objective.has_screen(quiet=True):
            objective.gradient(ids, len(self._banned))  # the stalled step had the screen's own gradient too

    def _token_scores(self, objective: Objective, ids: list[int]) -> Tensor:
        if not objective.has_screen(quiet=True):
            return super()._token_scores(objective, ids)
        return _pooled(objective.gradient(ids, len(self._banned), _DAMPING))

    @staticmethod
    def _in_full(
        objective: Objective, ids: list[int], merges: list[tuple[Edit, ...]]
    ) -> dict[tuple[Edit, ...], float]:
        if not merges:
            return {}
        losses = objective.losses(ids, [edited(ids, *merge) for merge in merges])
        return dict(zip(merges, losses.nan_to_num(np.inf, np.inf, np.inf).tolist(), strict=True))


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


def _leaders(objective: Objective, ids: list[int], order: list[Edit]) -> tuple[list[Edit], int]:
    """The best that pass the filters, spread over positions to merge well; and how many did not pass."""
    firsts = {edit.position: edit for edit in reversed(order)}
    order = sorted(order, key=lambda edit: edit != firsts[edit.position])
    places, taken = objective.first_survivors([edited(ids, edit) for edit in order], LEADERS)
    return [order[place] for place in places], taken - len(places)
