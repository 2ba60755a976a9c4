"""The Lattice Climber on language models: the climb, with the joint search as its inner step."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashgcg.mixtures.climbing import Position, by_weight, climb
from flashgcg.search.config import SearchConfig
from flashgcg.search.loop import Stepper
from flashgcg.search.objective import Objective
from flashgcg.search.options import Goal, Options
from flashgcg.search.strategies import named_strategy
from flashgcg.search.strategies.strategy import Memory, Move, Strategy, generator

Ids = list[int]
Members = list[int]  # numbered from 0

_ORDER_STREAM = 2  # the search itself draws from streams 0 and 1


@dataclass(frozen=True, kw_only=True)
class ClimbSettings:
    visit_steps: int
    order: str
    keep_pool: bool


@dataclass
class _Ascent:
    """The climb's memory. A visit is the attempt to add one member to those fooled."""

    top: Ids
    fooled: Members  # by `top`
    turns: int = 0  # members visited or passed over, in all rounds
    steps: int = 0  # of the visit in hand
    leads: dict[str, Ids] = field(default_factory=dict)  # by member, where a failed visit from `top` ended
    pool: Members = field(default_factory=list)  # of the latest step
    inner: Memory = field(default_factory=dict)  # what the inner strategy has learnt on that pool


@dataclass
class _Climbing:
    """A strategy whose move is one move of another, on the pool that the climb chooses."""

    weights: Tensor
    settings: ClimbSettings
    seed: int
    new_inner: Callable[[], Strategy]

    def __post_init__(self) -> None:
        self._inner = self.new_inner()

    def move(self, objective: Objective, ids: Ids, number: int, memory: Memory) -> Move:
        ascent = _Ascent(**copy.deepcopy(memory)) if memory else _Ascent(ids, objective.matched_goals(ids))
        if len(ascent.fooled) == len(self.weights):  # the judge is not content yet, so widen the margins
            move = self._move_on(objective, ascent, ascent.fooled, ids, number)
        else:
            move = self._move_up(objective, ascent, ids, number)
        return move._replace(memory=asdict(ascent), goals=ascent.pool)

    def resume(self, objective: Objective, ids: Ids, memory: Memory) -> None:
        if memory and (ascent := _Ascent(**memory)).inner:
            self._inner.resume(objective.over(ascent.pool), ids, ascent.inner)

    def _move_up(self, objective: Objective, ascent: _Ascent, ids: Ids, number: int) -> Move:
        while (member := self._member_in_turn(ascent.turns)) in ascent.fooled:
            ascent.turns += 1
        moves = []

        def inner_step(examples: Tensor, start: Position[Ids], pools: Tensor) -> Position[Ids]:
            # A visit goes on from its last suffix, which the climb has not taken.
            origin = ids if ascent.steps else ascent.leads.get(str(member), start.points[0])
            moves.append(self._move_on(objective, ascent, _numbers(pools[0]), origin, number))
            return self._position(moves[0].ids, objective.matched_goals(moves[0].ids))

        here = self._position(ascent.top, ascent.fooled)
        there = climb(here, self.weights, [member], inner_step, self.settings.keep_pool)
        if (fooled := _numbers(there.fooled[0])) != ascent.fooled:
            ascent.top, ascent.fooled, ascent.leads = there.points[0], fooled, {}
        ascent.steps += 1
        if member in fooled or ascent.steps >= self.settings.visit_steps:
            ascent.turns, ascent.steps = ascent.turns + 1, 0
            if member not in fooled:
                ascent.leads[str(member)] = moves[0].ids
        return moves[0]

    def _move_on(
        self, objective: Objective, ascent: _Ascent, pool: Members, origin: Ids, number: int
    ) -> Move:
        if pool != ascent.pool:
            self._inner, ascent.pool, ascent.inner = self.new_inner(), pool, {}
        move = self._inner.move(objective.over(pool), origin, number, ascent.inner)
        ascent.inner = move.memory
        return move

    def _member_in_turn(self, turns: int) -> int:
        rounds, place = divmod(turns, len(self.weights))
        if self.settings.order == "weight":
            return by_weight(self.weights)[place]
        return int(generator(self.seed, rounds, _ORDER_STREAM).permutation(len(self.weights))[place])

    def _position(self, ids: Ids, fooled: Members) -> Position[Ids]:
        return Position([ids], torch.tensor([[n in fooled for n in range(len(self.weights))]], device="cpu"))


def _numbers(chosen: Tensor) -> Members:
    return chosen.nonzero()[:, 0].tolist()


def climbing_search(
    goals: Sequence[Goal],
    config: SearchConfig,
    options: Options,
    state: Mapping[str, Any] | None = None,
    *,
    settings: ClimbSettings,
) -> Stepper:
    """Visits the members in rounds until its budget is spent. A step's loss is the plain mean over them all.

    The goals' weights order the visits and decide the trades. In a pool they count alike: all have to fall.
    """
    chances = torch.tensor([goal.weight for goal in goals], dtype=torch.float64, device="cpu")

    def climbing(config: SearchConfig, *others: Any) -> Strategy:
        return _Climbing(chances, settings, config.seed, partial(named_strategy, config, *others))

    return Stepper([replace(goal, weight=1.0) for goal in goals], config, options, state, climbing)
