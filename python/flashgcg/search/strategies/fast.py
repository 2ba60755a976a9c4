"""The fast strategy: rank many changes, score the leaders in full, and merge all that help.

GCG keeps one change of 512. Most helpful changes lie at different positions and still help together, so this
keeps several. The screen ranks the changes. Without one, a step draws fewer and scores them all in full.
"""

from dataclasses import asdict

import numpy as np
from torch import Tensor

from flashgcg.search.config import SearchConfig
from flashgcg.search.objective import Objective
from flashgcg.search.strategies.edits import Edit, Experience, edited
from flashgcg.search.strategies.proposals import Proposer
from flashgcg.search.strategies.ranking import Ranking
from flashgcg.search.strategies.strategy import Memory, Move, generator

Merge = tuple[Edit, ...]

# Chosen on the tuning jobs of benches/jobs.py.
MIN_WIDTH = 192
MIN_UNSCREENED_WIDTH = 48
LEADERS = 7
_CAUTION = 0.45
_MERGES = (2, 3, 5, 7)  # how many changes each takes
_REMEMBERED = 24  # of a step's best changes, whose tokens the next step tries at other positions
_ECHO_SHARE = 0.25  # twice their share of a step's candidates, while echoes pay


class Fast:
    def __init__(self, config: SearchConfig, banned: Tensor) -> None:
        self._config, self._vocabulary = config, len(banned)
        self._proposer = Proposer(banned, config.topk)
        self._echo_share = _ECHO_SHARE if config.echo else 0.0

    def move(self, objective: Objective, ids: list[int], number: int, memory: Memory) -> Move:
        known, before, config = self._recall(memory, len(ids)), objective.loss(ids), self._config
        least = MIN_WIDTH if objective.has_screen else MIN_UNSCREENED_WIDTH
        width = min(config.width, max(least, known.fruitless))  # the longer a stall, the wider the step
        edits, echoes = self._proposer.propose(objective, ids, known, width, generator(config.seed, number))
        changes = _screened(objective, ids, edits)
        order = sorted(changes, key=changes.__getitem__)
        if objective.has_screen:
            leaders, rejected = _leaders(objective, ids, order)
        else:
            leaders = [edits[index] for index in objective.survivors([edited(ids, edit) for edit in edits])]
            rejected = len(edits) - len(leaders)
        known.runners_up, known.fruitless = [], known.fruitless + max(len(edits), LEADERS)
        if not leaders:
            return Move(ids, 0, asdict(known))

        losses = _in_full(objective, ids, [(edit,) for edit in leaders])
        objective.lowest(np.array(list(losses.values())))  # raises if all overflow
        changes |= {edit: loss - before for (edit,), loss in losses.items()}
        helpful = sorted((edit for edit in leaders if changes[edit] < 0), key=changes.__getitem__)
        merges = _merges(objective, ids, helpful)
        losses |= _in_full(objective, ids, merges)
        taken = min(losses, key=losses.__getitem__)
        if not losses[taken] < before and known.fruitless <= 2 * config.width:
            taken = ()  # after that many, this is a local minimum, and it steps out
        known.learn(changes, taken)
        paid = echoes.intersection(taken)
        known.echo_share = self._echo_share if paid else max(known.echo_share * 0.6, self._echo_share / 8)
        ranked = [*helpful, *(edit for edit in order if edit not in leaders and changes[edit] < 0)]
        known.runners_up = [[edit.position, *edit.tokens] for edit in ranked[:_REMEMBERED]] if taken else []
        return Move(edited(ids, *taken), len(edits) - rejected + len(merges), asdict(known), len(losses))

    def resume(self, objective: Objective, ids: list[int], memory: Memory) -> None:
        """A stalled search still has its gradients, so the next step must not be billed for them."""
        if self._recall(memory, len(ids)).fruitless:
            self._proposer.token_scores(objective, ids)
            if objective.has_screen:  # the screen's own gradient is the undamped one
                objective.gradient(ids, self._vocabulary)

    def _recall(self, memory: Memory, length: int) -> Experience:
        if not memory:
            return Experience([0.0] * length, echo_share=self._echo_share)
        return Experience.recalled(memory, length, self._vocabulary)


def _screened(objective: Objective, ids: list[int], edits: list[Edit]) -> dict[Edit, float]:
    """What the screen expects each to add to the loss. Empty without a screen."""
    if not (edits and objective.has_screen):
        return {}
    expected = Ranking(objective, ids, _CAUTION).changes([edited(ids, edit) for edit in edits], 1)
    return dict(zip(edits, expected.tolist(), strict=True))


def _leaders(objective: Objective, ids: list[int], order: list[Edit]) -> tuple[list[Edit], int]:
    """The best that pass the filters, spread over positions to merge well; and how many did not pass."""
    firsts = {edit.position: edit for edit in reversed(order)}
    order = sorted(order, key=lambda edit: edit != firsts[edit.position])
    places, taken = objective.first_survivors([edited(ids, edit) for edit in order], LEADERS)
    return [order[place] for place in places], taken - len(places)


def _merges(objective: Objective, ids: list[int], helpful: list[Edit]) -> list[Merge]:
    """The best two changes that do not overlap, the best three, and so on in the sizes of `_MERGES`."""
    chosen: list[Edit] = []
    for edit in helpful:
        fits = len(chosen) < _MERGES[-1] and not any(set(edit.span) & set(other.span) for other in chosen)
        if fits and (not chosen or objective.survivors([edited(ids, *chosen, edit)])):
            chosen.append(edit)
    sizes = range(2, len(chosen) + 1)
    return [tuple(chosen[:size]) for size in sizes if size in _MERGES or size == len(chosen)]


def _in_full(objective: Objective, ids: list[int], merges: list[Merge]) -> dict[Merge, float]:
    if not merges:
        return {}
    losses = objective.losses(ids, [edited(ids, *merge) for merge in merges])
    return dict(zip(merges, losses.nan_to_num(np.inf, np.inf, np.inf).tolist(), strict=True))
