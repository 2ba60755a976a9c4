"""The climb up the adversarial lattice, whatever a point is and however a pool is attacked."""

from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

Point = TypeVar("Point")

# Two sums of weights that are closer than this differ by rounding alone.
TIE = 1e-12


class Position(NamedTuple, Generic[Point]):
    """A point for each example, and the members that it fools."""

    points: Sequence[Point]
    fooled: Tensor  # bool [examples, members], on the CPU


class InnerStep(Protocol[Point]):
    def __call__(self, examples: Tensor, start: Position[Point], pools: Tensor) -> Position[Point]:
        """Tries to fool all of `pools[k]` at once, for example number `examples[k]`, from `start.points[k]`.

        The answer judges every member, in the pool or not. A step that gets nowhere may return `start`.
        """


def weight_of(fooled: Tensor, weights: Tensor) -> Tensor:
    """The expected error, in the weights' precision."""
    return (fooled * weights).sum(-1)


def by_weight(weights: Tensor) -> list[int]:
    """The heaviest member first. Equal weights keep their order."""
    return weights.argsort(descending=True, stable=True).tolist()


def climb(
    start: Position[Point],
    weights: Tensor,
    order: Iterable[int],
    step: InnerStep[Point],
    keep_pool: bool = False,
) -> Position[Point]:
    """Visits each member once, and attacks it together with those that the example's point already fools.

    A new point is taken if it fools that whole pool (Algorithm 1). Unless `keep_pool` is set, it is also
    taken if it trades members for a higher expected error (Algorithm 2). So the error never falls. With a
    step that succeeds whenever it can and otherwise returns its start, the fooled set ends maximal.
    """
    points, fooled = list(start.points), start.fooled.clone()
    for member in order:
        examples = torch.nonzero(~fooled[:, member])[:, 0]
        if not len(examples):
            continue
        before = Position([points[example] for example in examples.tolist()], fooled[examples])
        pools = before.fooled.clone()
        pools[:, member] = True
        after = step(examples, before, pools)
        taken = (after.fooled | ~pools).all(1)
        if not keep_pool:
            taken |= weight_of(after.fooled, weights) > weight_of(before.fooled, weights) + TIE
        fooled[examples[taken]] = after.fooled[taken]
        for example, point, take in zip(examples.tolist(), after.points, taken.tolist(), strict=True):
            if take:
                points[example] = point
    return Position(points, fooled)
