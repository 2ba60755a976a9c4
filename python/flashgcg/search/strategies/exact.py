"""Greedy Coordinate Gradient's step (Zou et al., 2023), and the same step without the gradient."""

import torch
from torch import Tensor

from flashgcg.search.config import SearchConfig
from flashgcg.search.objective import Objective
from flashgcg.search.strategies.probe import ProbeSampler
from flashgcg.search.strategies.strategy import Memory, Move, generator


class Exact:
    def __init__(self, config: SearchConfig, banned: Tensor, probe: ProbeSampler | None) -> None:
        self._config, self._banned, self._probe = config, banned, probe
        self._topk = min(config.topk, int((~banned).sum()))

    def move(self, objective: Objective, ids: list[int], number: int, memory: Memory) -> Move:
        distinct = self.candidates(objective, ids, number)
        candidates = [distinct[index] for index in objective.survivors(distinct)]
        if not candidates:
            return Move(ids, 0, memory)
        if self._probe:
            random = generator(self._config.seed, number, 1)
            index, scored = self._probe.best(objective, ids, candidates, random)
            return Move(candidates[index], len(candidates), memory, scored)
        return Move(candidates[objective.best(ids, candidates)], len(candidates), memory)

    def candidates(self, objective: Objective, ids: list[int], number: int) -> list[list[int]]:
        """The step's distinct draws, before any filter."""
        drawn = self._draw(objective, ids, number)
        return list(drawn[objective.first.job.distinct(drawn)[0]].tolist())

    def resume(self, objective: Objective, ids: list[int], memory: Memory) -> None:
        """Nothing carries over from step to step."""

    def _draw(self, objective: Objective, ids: list[int], number: int) -> Tensor:
        config, ops, base = self._config, objective.first.job.ops, objective.first.tensor(ids)
        if config.strategy == "random":
            top = (~self._banned).nonzero().T.repeat(len(ids), 1)
        else:
            top = objective.top_tokens(ids, self._banned, self._topk)
        if config.n_replace == 1:
            return ops.draw_candidates(base, top, config.width, config.seed, number)
        random = generator(config.seed, number)
        positions = random.random((config.width, len(ids))).argsort(1)[:, : config.n_replace]
        ranks = (random.random(positions.shape) * top.shape[1]).astype("int64")
        places, choices = (torch.from_numpy(each).to(base.device) for each in (positions, ranks))
        return base.repeat(config.width, 1).scatter_(1, places, top[places, choices])
