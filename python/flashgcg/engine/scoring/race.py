"""The lowest of many candidates' losses, without computing them all."""

import math

import numpy as np
import torch
from torch import Tensor

from flashgcg.engine.indices import Floats, Ints, batches
from flashgcg.engine.scoring.runner import Candidates, PackedRunner
from flashgcg.engine.scoring.stages import Pool, choose_stages
from flashgcg.engine.tokens import lowest

# For each token: a bound and the loss sum the same terms in another order.
_ROUNDING = 2e-5


def likely_tokens(runner: PackedRunner, logits: Tensor) -> Tensor:
    """[T, count]: at each of the target's positions its own token, then those with the highest logits."""
    ranking = (-logits).nan_to_num().scatter_(1, runner.layout.target[:, None], -torch.inf)
    return runner.decoder.ops.lowest_k(ranking, None, min(runner.tuning.head_tokens, ranking.shape[1]))


class Race:
    """One call of `best`. A candidate drops out once a lower bound on its loss passes the leader's loss.

    Two facts give the bound: a log-sum-exp over part of the vocabulary is no more than over all of it,
    and the tokens not yet scored cost no less than zero.
    """

    def __init__(self, runner: PackedRunner, candidates: Candidates, base_logits: Tensor) -> None:
        self._runner, self._candidates = runner, candidates
        self._length = len(runner.layout.target)
        self._leader = (math.inf, 0)  # mean loss, then index: ties go to the lowest
        self._likely = likely_tokens(runner, base_logits)

    def run(self) -> tuple[int, float]:
        tuning = self._runner.tuning
        rows = self._candidates.rows
        pays = rows.sum() >= tuning.min_pilot_rows
        pilot, rest = np.split(np.arange(len(rows)), [tuning.pilot if pays else len(rows)])
        pilot_bounds = self._run_whole(pilot)
        if len(rest):
            pool = self._pool_for(rest, pilot_bounds)
            if pool:
                self._run_staged(pool)
            else:
                self._run_whole(rest)
        loss, index = self._leader
        return index, loss

    @property
    def _limit(self) -> float:
        """The sum of token losses above which a candidate cannot win."""
        return (self._leader[0] + _ROUNDING) * self._length

    def _run_whole(self, members: Ints) -> Floats:
        runner, candidates, bounds = self._runner, self._candidates, []
        for batch in batches(candidates.rows[members], runner.pass_rows(candidates.rows)):
            states = runner.run_whole(candidates, members[batch])
            bounds.append(self._bounds(states, range(self._length)).cpu().numpy())
            self._settle(members[batch], states, bounds[-1].sum(1))
        return np.concatenate(bounds)

    def _pool_for(self, members: Ints, pilot_bounds: Floats) -> Pool | None:
        """None where stages would not pay: few would drop out, or memory would keep the passes small."""
        runner, candidates, tuning = self._runner, self._candidates, self._runner.tuning
        ends = choose_stages(pilot_bounds, self._limit, tuning.pass_cost_rows / len(members))
        if not tuning.bound_target or len(ends) == 1:
            return None
        blocks = runner.pool_blocks(candidates)
        if blocks < len(members) and blocks // 2 * candidates.rows.mean() < 8 * tuning.pass_cost_rows:
            return None
        typical = np.median(np.nan_to_num(pilot_bounds), 0)
        return Pool(members, candidates.rows, ends, typical, blocks, runner.pass_rows(candidates.rows))

    def _run_staged(self, pool: Pool) -> None:
        runner, candidates, model = self._runner, self._candidates, self._runner.decoder.architecture
        length = candidates.bodies.shape[1]
        own = runner.pool(pool.blocks * length)
        kept = torch.empty((pool.blocks, self._length, model.width), dtype=model.dtype, device=model.device)
        while cohorts := pool.next_pass(self._limit):
            members = np.concatenate([cohort.members for cohort in cohorts])
            states = runner.run_pass(candidates, cohorts, pool.block[members] * length, own)
            bounds = []
            for (cohort, stage), new in zip(cohorts, states, strict=True):
                kept[runner.on_device(pool.block[cohort]), stage.start : stage.stop] = new
                bounds.append(self._bounds(new, stage).sum(1))
            totals = torch.cat(bounds).cpu().numpy()  # one wait a pass
            cuts = np.cumsum([len(cohort.members) for cohort in cohorts[:-1]], dtype=np.int64)
            for (cohort, stage), part in zip(cohorts, np.split(totals, cuts), strict=True):
                pool.record(cohort, stage, part)
            finished = members[pool.scored[members] == self._length]
            self._settle(finished, kept[runner.on_device(pool.block[finished])], pool.totals[finished])

    def _bounds(self, states: Tensor, stage: range) -> Tensor:
        return self._runner.decoder.bounds(states, self._likely[stage.start : stage.stop])

    def _settle(self, members: Ints, states: Tensor, totals: Floats) -> None:
        """Gives the full head to those still in the race, the most promising first."""
        runner = self._runner
        waiting, count = np.argsort(totals, kind="stable"), runner.tuning.first_finalists
        while len(waiting := waiting[totals[waiting] <= self._limit]):
            finalists, waiting = waiting[:count], waiting[count:]
            finalists = finalists[np.argsort(members[finalists])]
            chosen = states.index_select(0, runner.on_device(finalists))
            place, loss = lowest(runner.decoder.losses(chosen, runner.layout.target).mean(1))
            self._leader = min(self._leader, (loss, int(members[finalists[place]])))
            count *= 4
