"""GCG's step on a tenth of its work: its own draws, a cascade of screens, and the leaders scored in full."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from flashgcg.search.exact import Exact
from flashgcg.search.objective import Objective, Suffixes
from flashgcg.search.strategy import Memory, Move

Floats = NDArray[np.float64]

# Each screen's window in rows, and the share of all the candidates that it runs.
CASCADE = ((1, 1.0), (3, 0.2))
LEADERS = 16  # scored in full at first
# While more than this many of the rest are expected to beat the best, the number scored in full doubles.
_MAX_EXPECTED_BETTER = 0.3
# Leaders that have less than this of their estimated lead were as good as drawn at random.
_MIN_KEPT = 0.15


class Screened(Exact):
    def move(self, objective: Objective, ids: list[int], number: int, memory: Memory) -> Move:
        if not objective.has_screen():
            return super().move(objective, ids, number, memory)
        candidates = self.candidates(objective, ids, number)
        order, estimates = rank(objective, ids, candidates)
        scored: list[int] = []
        losses, taken = np.zeros(0), 0  # `taken` of the ranking: scored, or turned down by a filter
        while taken < len(order) and (
            not scored or _is_in_doubt(losses, estimates[scored], estimates[order[taken:]])
        ):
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


def rank(objective: Objective, ids: list[int], candidates: Suffixes) -> tuple[NDArray[np.intp], Floats]:
    """The candidates from the most promising on, and each one's estimate from the last screen that it met."""
    order, estimates = np.arange(len(candidates)), np.zeros(len(candidates))
    for window, share in CASCADE if len(candidates) > LEADERS else ():
        running = order[: max(2 * LEADERS, round(share * len(order)))]
        found = objective.screen(ids, [candidates[index] for index in running], window).numpy()
        estimates[running] = np.where(np.isfinite(found), found, np.inf)
        running[:] = running[np.argsort(estimates[running], kind="stable")]
    return order, estimates


def _is_in_doubt(losses: Floats, estimates: Floats, others: Floats) -> bool:
    """Whether those scored in full were estimated so badly that one of the `others` is likely better.

    An estimate's error grows with the lead that it promises over a typical candidate. So this asks how much
    of its promised lead each leader really had, and at how much each of the others would need.
    """
    if not np.isfinite([losses, estimates]).all():
        return True
    everyone = np.append(estimates, others)
    typical = np.median(everyone[np.isfinite(everyone)])
    ahead = estimates < typical
    if not ahead.any():
        return True
    kept = (typical - losses[ahead]) / (typical - estimates[ahead])
    needed = (typical - losses.min()) / (typical - others[others < typical])
    centre = np.median(kept)
    if centre < _MIN_KEPT and len(losses) < len(others) / 3:
        return True
    spread = 1.4826 * np.median(np.abs(kept - centre))  # a standard deviation that ignores outliers
    return bool(ndtr((centre - needed) / max(spread, 1e-9)).sum() > _MAX_EXPECTED_BETTER)
