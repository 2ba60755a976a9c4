"""The Lattice Climber on classifiers: the climb, with descent or an exact solver as its inner step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from flashgcg.mixtures.arena import Arena
from flashgcg.mixtures.attack import OrderedAttack, Run
from flashgcg.mixtures.ball import unit
from flashgcg.mixtures.climbing import InnerStep, Position, climb
from flashgcg.mixtures.halfspaces import Halfspaces
from flashgcg.mixtures.mixture import hyperplanes

# The hinge ends this far past the boundary, as a share of the range of the member's clean logits.
HINGE_MARGIN = 0.02
MOMENTUM = 0.5


def _hinge_slope(arena: Arena, member: int, rows: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
    """The reverse hinge's gradient, and where the member is wrong. Unit length makes its scale irrelevant."""
    logits, pull_back = arena.trace(member, arena.ball.inputs(rows, delta))
    labels = arena.labels[rows, None]
    runner_up, rivals = logits.scatter(1, labels, -torch.inf).max(1, keepdim=True)
    sloped = logits.gather(1, labels) - runner_up >= -HINGE_MARGIN * arena.logit_spread[rows, member, None]
    wrong = arena.is_wrong(rows, logits)
    if not sloped.any():
        return torch.zeros_like(delta), wrong
    to_logits = torch.zeros_like(logits).scatter_(1, labels, 1).scatter_(1, rivals, -1) * sloped
    return unit(pull_back(to_logits), arena.ball.dual), wrong


def _descend(
    arena: Arena,
    all_rows: Tensor,
    sizes: list[float],
    advance: Callable[[float], None],
    examples: Tensor,
    start: Position[Tensor],
    pools: Tensor,
) -> Position[Tensor]:
    """Descends the sum of each pool's reverse hinges. An example leaves once it fools its pool."""
    ball, rows, delta = arena.ball, all_rows[examples], torch.stack(list(start.points))
    best, best_fooled = delta.clone(), torch.zeros_like(pools)
    velocity, live = torch.zeros_like(delta), torch.ones(len(rows), dtype=torch.bool)

    def keep(found: Tensor) -> Tensor:
        """Returns the examples that go on."""
        unfinished = (pools & ~found).any(1)
        taken = live & (arena.no_worse(found, best_fooled) | ~unfinished)
        best[taken], best_fooled[taken] = delta[taken], found[taken]
        return live & unfinished

    for step, size in enumerate(sizes):
        gradient, found = torch.zeros_like(delta), torch.zeros_like(pools)
        for member in arena.members:
            for part in arena.batches(live & pools[:, member]):
                slope, found[part, member] = _hinge_slope(arena, member, rows[part], delta[part])
                gradient[part] += slope
        live = keep(found)
        if not live.any():
            break
        velocity[live] = MOMENTUM * velocity[live] + gradient[live]
        delta[live] = ball.project(rows[live], delta[live] - size * ball.steepest(velocity[live]))
        advance((step + 1) / len(sizes))
    skipped = ~(pools & live[:, None])
    keep(arena.judge(rows, delta, known=(skipped, torch.zeros_like(pools))))
    return Position(best.unbind(), arena.judge(rows, best, start.fooled, known=(pools, best_fooled)))


def _solve(
    arena: Arena, all_rows: Tensor, examples: Tensor, start: Position[Tensor], pools: Tensor
) -> Position[Tensor]:
    """Finds a point that fools the pool whenever there is one."""
    rows, delta, fooled = all_rows[examples], torch.stack(list(start.points)), start.fooled.clone()
    solved = torch.zeros(len(rows), dtype=torch.bool)
    for k, row in enumerate(rows.tolist()):
        if (point := Halfspaces.around(arena, row).common_point(pools[k].numpy())) is not None:
            delta[k], solved[k] = torch.from_numpy(point).to(delta), True
    delta[solved] = arena.ball.project(rows[solved], delta[solved])
    fooled[solved] = arena.judge(rows[solved], delta[solved])
    return Position(delta.unbind(), fooled)


@dataclass(frozen=True, eq=False, kw_only=True)
class LatticeClimber(OrderedAttack):
    """Gnecco-Heredia et al.'s attack. `steps` is the most that it spends on adding one member to a pool.

    On `Mixture.linear` an exact solver replaces the steps, and the fooled set is maximal.
    """

    schedule: str = "cosine"
    keep_pool: bool = False
    """Never give up a fooled member, even for a higher error: Algorithm 1's rule. Always so if linear."""

    def _unseen_work(self) -> tuple[str, ...]:
        return () if hyperplanes(self.mixture) is None else ("scipy.optimize",)

    def _runs(self, arena: Arena, generator: torch.Generator) -> list[Run]:
        runs = super()._runs(arena, generator)
        if arena.planes is not None and runs[0].random_start:
            # Only the climb from the clean input is sure to end both maximal and no worse than it.
            runs.insert(0, runs[0]._replace(random_start=False))
        return runs

    def _search(
        self, arena: Arena, rows: Tensor, delta: Tensor, fooled: Tensor, order: list[int]
    ) -> tuple[Tensor, Tensor]:
        visited = 0

        def visits() -> Iterator[int]:
            nonlocal visited
            for member in order:
                yield member
                visited += 1
                advance(0)

        def advance(share: float) -> None:
            arena.advance((visited + share) / len(order))

        exact = arena.planes is not None
        step: InnerStep[Tensor] = (
            partial(_solve, arena, rows)
            if exact
            else partial(_descend, arena, rows, self._step_sizes(), advance)
        )
        top = climb(Position(delta.unbind(), fooled), arena.weights, visits(), step, self.keep_pool or exact)
        return torch.stack(list(top.points)), top.fooled
