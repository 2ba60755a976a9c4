"""GCG's step on a tenth of its work: its own draws, a cascade of screens, and the leaders scored in full."""

import numpy as np
from numpy.typing import NDArray

from flashgcg.search.objective import Objective, Suffixes
from flashgcg.search.strategies.exact import Exact
from flashgcg.search.strategies.ranking import Ranking
from flashgcg.search.strategies.strategy import Memory, Move

# Chosen on the tuning jobs of benches/jobs.py.
CASCADE = ((1, 1.0), (3, 0.2))  # each screen's window in rows, and the share of the candidates that it runs
LEADERS = 16  # scored in full at first
_CAUTION = 0.2


class Screened(Exact):
    def move(self, objective: Objective, ids: list[int], number: int, memory: Memory) -> Move:
        if not objective.has_screen:
            for member in objective.active:
                member.job.warn_if_screenless()
            return super().move(objective, ids, number, memory)
        candidates = self.candidates(objective, ids, number)
        order = rank(objective, ids, candidates)
        scored: list[int] = []
        losses, taken = np.zeros(0), 0  # `taken` of the ranking: scored, or turned down by a filter
        while taken < len(order) and _is_in_doubt(losses, len(order)):
            waiting = [candidates[index] for index in order[taken:]]
            places, count = objective.first_survivors(waiting, max(LEADERS, len(scored)))
            leaders = order[taken:][places].tolist()
            taken += count
            if leaders:
                scored += leaders
                losses = np.append(losses, objective.losses(ids, [candidates[i] for i in leaders]).numpy())
        if not scored:
            return Move(ids, 0, memory, 0)
        as_drawn = np.argsort(scored)  # a tie goes to the first drawn, as in the exact step
        winner = scored[as_drawn[objective.lowest(losses[as_drawn])]]
        return Move(candidates[winner], len(order) - taken + len(scored), memory, len(scored))


def rank(objective: Objective, ids: list[int], candidates: Suffixes) -> NDArray[np.intp]:
    """The candidates from the most promising on."""
    order, ranking = np.arange(len(candidates)), Ranking(objective, ids, _CAUTION)
    for window, share in CASCADE if len(candidates) > LEADERS else ():
        running = order[: max(2 * LEADERS, round(share * len(order)))]
        changes = ranking.changes([candidates[index] for index in running], window)
        running[:] = running[np.argsort(changes, kind="stable")]
    return order


def _is_in_doubt(losses: NDArray[np.float64], candidates: int) -> bool:
    """Whether to double the leaders, from their losses in the order of the ranking.

    A good ranking has the best in their first quarter, which a useless one does by chance in one step of
    four. Once a quarter of all candidates are scored, doubling is dear, and their first half will do.
    """
    finite = np.isfinite(losses)
    trusted = len(losses) / (2 if len(losses) >= max(candidates / 4, 4 * LEADERS) else 4)
    return not finite.any() or bool(np.where(finite, losses, np.inf).argmin() >= trusted)
