"""The adversarial lattice of linear members at one example: the sets that one point can fool together."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flashgcg.errors import InputError
from flashgcg.mixtures.arena import Arena
from flashgcg.mixtures.ball import Ball
from flashgcg.mixtures.checks import Bounds, checked_labels, require_budget, require_within
from flashgcg.mixtures.climbing import TIE, by_weight
from flashgcg.mixtures.halfspaces import Halfspaces
from flashgcg.mixtures.mixture import Mixture, hyperplanes
from flashgcg.settings import require_integer

# Both searches are exponential in the number of members.
MAX_MEMBERS_TO_LIST = 16
MAX_MEMBERS_TO_OPTIMISE = 32

Members = frozenset[int]


@dataclass(frozen=True, kw_only=True)
class LatticeNode:
    """A set of members that one allowed input fools together."""

    members: tuple[int, ...]
    error: float
    """The sum of their weights."""
    maximal: bool


class AdversarialLattice:
    """The sets of linear members that can be fooled together at one example. All answers are exact.

    `x` is the example, without a batch dimension, and `y` its label.
    """

    def __init__(
        self, mixture: Mixture, x: Tensor, y: Any, eps: float, norm: str = "linf", bounds: Bounds = (0, 1)
    ) -> None:
        if not isinstance(mixture, Mixture) or hyperplanes(mixture) is None:
            raise InputError("The lattice is known only for linear members. Build them with Mixture.linear.")
        require_budget(eps, norm, bounds)
        batch = x[None] if isinstance(x, Tensor) else x
        labels = checked_labels(batch, y.reshape(-1) if isinstance(y, Tensor) else [y])
        require_within(batch, bounds)
        self._arena = Arena(mixture, Ball(batch, float(eps), norm, bounds), labels, batch_size=1)
        self._halfspaces = Halfspaces.around(self._arena, 0)
        self._weights: list[float] = mixture.weights.tolist()
        self._row = torch.tensor([0])

    def point(self, members: Iterable[int]) -> Tensor | None:
        """An allowed input that fools at least these members, or None if there is none."""
        found = self._witness(self._checked(members))
        return None if found is None else self._arena.ball.inputs(self._row, found[0])[0]

    def is_maximal(self, members: Iterable[int]) -> bool:
        """Whether these can be fooled together, and with no further member."""
        chosen = self._checked(members)
        larger = (chosen | {other} for other in self._arena.members if other not in chosen)
        return self._witness(chosen) is not None and not any(map(self._witness, larger))

    def nodes(self) -> list[LatticeNode]:
        """Every set that can be fooled together, smallest first. The empty set is one."""
        self._require_at_most(MAX_MEMBERS_TO_LIST, "list the lattice of")
        level: dict[Members, Members] = {frozenset(): frozenset()}  # a set, and all that its witness fools
        nodes = []
        while level:
            above = {}
            for chosen, fooled in level.items():
                for member in self._arena.members[max(chosen, default=-1) + 1 :]:
                    larger = chosen | {member}
                    if all(larger - {each} in level for each in chosen) and (
                        reached := self._extend(larger, fooled)
                    ):
                        above[larger] = reached
            covered = {larger - {each} for larger in above for each in larger}
            nodes += [self._node(chosen, maximal=chosen not in covered) for chosen in level]
            level = above
        return nodes

    def optimum(self) -> LatticeNode:
        """A maximal set with the highest error, by branch and bound."""
        self._require_at_most(MAX_MEMBERS_TO_OPTIMISE, "find the optimum of")
        best: Members | None = None

        def beats_best(members: Iterable[int]) -> bool:
            return best is None or self._error(members) > self._error(best) + TIE

        # The branch with a member comes before the one without, so the first of equal sets is maximal.
        def branch(chosen: Members, fooled: Members, candidates: list[int]) -> None:
            nonlocal best
            joining = {}
            for member in list(candidates):
                if reached := self._extend(chosen | {member}, fooled):
                    joining[member] = reached
                    continue
                candidates.remove(member)
                if not beats_best([*chosen, *candidates]):
                    return
            if not candidates and beats_best(chosen):
                best = chosen
            for k, member in enumerate(candidates):
                if beats_best([*chosen, *candidates[k:]]):
                    branch(chosen | {member}, joining[member], candidates[k + 1 :])

        branch(frozenset(), frozenset(), by_weight(self._arena.weights))
        return self._node(best or frozenset(), maximal=True)

    def _witness(self, members: Members) -> tuple[Tensor, Members] | None:
        """A perturbation that fools `members`, by their own predictions, and all that it fools."""
        point = self._halfspaces.common_point(np.isin(self._arena.members, list(members)))
        if point is None:
            return None
        ball = self._arena.ball
        delta = ball.project(self._row, torch.from_numpy(point).to(ball.centre)[None])
        fooled = frozenset(self._arena.judge(self._row, delta).nonzero()[:, 1].tolist())
        return (delta, fooled) if members <= fooled else None

    def _extend(self, members: Members, fooled: Members) -> Members | None:
        """What a witness for `members` fools. The one that fools `fooled` may serve again."""
        if members <= fooled:
            return fooled
        found = self._witness(members)
        return None if found is None else found[1]

    def _error(self, members: Iterable[int]) -> float:
        return math.fsum(self._weights[member] for member in members)  # the same in any order

    def _node(self, members: Members, maximal: bool) -> LatticeNode:
        return LatticeNode(
            members=tuple(sorted(members)), error=min(self._error(members), 1.0), maximal=maximal
        )

    def _checked(self, members: Iterable[int]) -> Members:
        numbers = list(members.tolist() if isinstance(members, Tensor | np.ndarray) else members)
        for number in numbers:
            require_integer("A member's number", number, 0, len(self._weights) - 1)
        return frozenset(numbers)

    def _require_at_most(self, most: int, task: str) -> None:
        if len(self._weights) > most:
            raise InputError(
                f"Cannot {task} {len(self._weights)} members: the limit is {most}. "
                "The Lattice Climber finds a maximal set for any number."
            )
