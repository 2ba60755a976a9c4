"""ARC (Dbouk and Shanbhag, 2022): step toward one member's boundary at a time, unless the error falls."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from flashgcg.mixtures.arena import Arena
from flashgcg.mixtures.attack import OrderedAttack
from flashgcg.mixtures.ball import Ball, length, unit
from flashgcg.settings import require_integer

_OVERSHOOT = 0.05  # of eps


@dataclass(frozen=True, eq=False)
class ARC(OrderedAttack):
    """Dbouk and Shanbhag's attack, which steps toward one member's nearest boundary at a time.

    `steps` counts rounds, and `step_size` is a round's radius. Linear members take a single sweep.
    """

    steps: int = 20
    _: KW_ONLY
    schedule: str = "halving"
    """The authors keep the radius constant, which stalls for good at the first round that takes nothing."""
    rivals: int = 9
    """How many of the next-ranked classes are searched for the nearest boundary."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("rivals", self.rivals, 1, 2**31)

    def _default_step_size(self) -> float:
        return self.eps if self.norm == "linf" else super()._default_step_size()

    def _turn(
        self, ball: Ball, move: Tensor, normal: Tensor, distance: Tensor, radius: float, first: bool
    ) -> Tensor:
        """Turns `move` on the sphere, far enough to cross the boundary at `distance` against `normal`."""
        along = (unit(normal, ball.dual) * move).sum(1, keepdim=True)
        reach = radius / (radius - distance) * (distance + along).abs() + _OVERSHOOT * self.eps
        reach = torch.where((distance < radius) & (not first), reach, radius)
        return radius * unit(move - reach * ball.steepest(normal), ball.power)

    def _nearest_boundary(self, arena: Arena, member: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Its normal and linearised distance. It bounds the predicted class, which may not be the label."""
        logits, pull_back = arena.trace(member, inputs)
        ranked = logits.argsort(dim=1, descending=True, stable=True)
        normal = torch.zeros_like(inputs.flatten(1), dtype=arena.ball.centre.dtype)
        distance = torch.full_like(normal[:, :1], torch.inf)
        for rank in range(1, min(self.rivals + 1, logits.shape[1])):
            pair = ranked[:, [0, rank]]
            slope = pull_back(
                torch.zeros_like(logits).scatter_(1, pair[:, :1], 1).scatter_(1, pair[:, 1:], -1)
            )
            away = -logits.gather(1, pair).diff() / length(slope, arena.ball.dual)
            nearer = away < distance  # false for the NaN or infinity of a zero slope
            normal, distance = torch.where(nearer, slope, normal), torch.where(nearer, away, distance)
        return normal, distance

    def _search(
        self, arena: Arena, rows: Tensor, delta: Tensor, fooled: Tensor, order: list[int]
    ) -> tuple[Tensor, Tensor]:
        if arena.planes is not None:
            return self._sweep(arena, arena.planes, rows, delta, fooled, order)
        ball, moving = arena.ball, torch.ones(len(rows), dtype=torch.bool)
        for done, radius in enumerate(self._step_sizes()):
            move = torch.zeros_like(delta)
            for visit, member in enumerate(order):
                for part in arena.batches(moving & arena.unfinished(fooled)):
                    inputs = ball.inputs(rows[part], delta[part] + move[part], clip=False)
                    boundary = self._nearest_boundary(arena, member, inputs)
                    turned = self._turn(ball, move[part], *boundary, radius, first=visit == 0)
                    found = arena.judge(
                        rows[part], ball.project(rows[part], delta[part] + turned), fooled[part]
                    )
                    taken = arena.no_worse(found, fooled[part])  # ties too: the error is mostly flat
                    move[part[taken]], fooled[part[taken]] = turned[taken], found[taken]
                arena.advance((done + (visit + 1) / len(order)) / self.steps)
            delta = ball.project(rows, delta + move)
            if self.schedule == "constant":
                moving = move.any(1).cpu()  # a round that took nothing would repeat itself
        return delta, fooled

    def _sweep(
        self,
        arena: Arena,
        planes: tuple[Tensor, Tensor],
        rows: Tensor,
        delta: Tensor,
        fooled: Tensor,
        order: list[int],
    ) -> tuple[Tensor, Tensor]:
        ball = arena.ball
        w, b = (each.to(delta) for each in planes)
        signs = 2 * arena.labels[rows, None] - 1
        distances = (ball.centre[rows] @ w.T + b).abs() / length(w, ball.dual).T
        for visit, member in enumerate(order):
            for part in arena.batches(arena.unfinished(fooled)):
                boundary = signs[part] * w[member], distances[part, member, None]
                turned = ball.project(
                    rows[part], self._turn(ball, delta[part], *boundary, self.eps, visit == 0)
                )
                found = arena.judge(rows[part], turned, fooled[part])
                taken = arena.no_worse(found, fooled[part])
                delta[part[taken]], fooled[part[taken]] = turned[taken], found[taken]
            arena.advance((visit + 1) / len(order))
        return delta, fooled
