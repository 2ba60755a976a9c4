"""What all attacks share: their settings, restarts, and the judging and billing of the result."""

import itertools
import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashgcg.errors import InputError, SearchWarning
from flashgcg.flops.counting import metered
from flashgcg.mixtures.arena import Arena
from flashgcg.mixtures.ball import Ball
from flashgcg.mixtures.checks import Bounds, checked_labels, require_budget, require_within
from flashgcg.mixtures.climbing import by_weight
from flashgcg.mixtures.mixture import BATCH_SIZE, Mixture, expected_error, in_mode
from flashgcg.settings import require_choice, require_integer, require_positive_or_none

# The share of the first step's size, by the share of the steps that are over.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda over: 1,
    "halving": lambda over: 0.5 ** ((over >= 0.5) + (over >= 0.75)),
    "cosine": lambda over: (1 + math.cos(math.pi * over)) / 2,
    "geometric": lambda over: 1000**-over,
}
ORDERS = ("weight", "random", "all")
MAX_MEMBERS_IN_ALL_ORDERS = 7  # 5,040 runs
# An attack holds about ten float64 copies of the examples in hand: 0.7 GB for so many input values.
MAX_VALUES_IN_HAND = 2**23


@dataclass(frozen=True, kw_only=True, eq=False)
class AttackResult:
    """The adversarial inputs that an attack found, whom they fool, and what they cost."""

    adversarial: Tensor
    fooled: Tensor
    """[examples, members], judged on `adversarial`."""
    error: Tensor
    """[examples], the expected 0-1 loss on `adversarial`."""
    seconds: float
    flops: int
    uncounted: tuple[str, ...]
    """What ran and is missing from `flops`."""


def worst_case(results: Iterable[AttackResult]) -> AttackResult:
    """For each example, the point with the highest error; the first among equals. The costs add up."""
    results = list(results)
    if len({(result.adversarial.shape, result.fooled.shape) for result in results}) != 1:
        raise InputError("There are no results, or their shapes differ. Give attacks on the same examples.")
    errors = torch.stack([result.error for result in results])
    chosen = errors.argmax(0), torch.arange(errors.shape[1])
    return AttackResult(
        adversarial=torch.stack([result.adversarial for result in results])[chosen],
        fooled=torch.stack([result.fooled for result in results])[chosen],
        error=errors[chosen],
        seconds=sum(result.seconds for result in results),
        flops=sum(result.flops for result in results),
        uncounted=tuple(sorted({name for result in results for name in result.uncounted})),
    )


class Run(NamedTuple):
    random_start: bool
    order: list[int]


@dataclass(frozen=True, eq=False)
class Attack(ABC):
    mixture: Mixture = field(repr=False)
    eps: float
    norm: str = "linf"
    steps: int = 50
    bounds: Bounds = (0, 1)
    _: KW_ONLY
    step_size: float | None = None
    """The first step's length in the attack's norm; chosen from `eps` and `steps` if None."""
    schedule: str = "constant"
    restarts: int = 1
    """How many runs. Each example keeps its best, and leaves once it fools every member."""
    random_start: bool = False
    """Later runs start at random in any case, unless a random order already sets them apart."""
    seed: int = 0
    batch_size: int = BATCH_SIZE
    """The most examples in one pass through a member."""

    def __post_init__(self) -> None:
        if not isinstance(self.mixture, Mixture):
            raise InputError(f"mixture is a {type(self.mixture).__name__}. Give Mixture([model, ...]).")
        require_budget(self.eps, self.norm, self.bounds)
        object.__setattr__(self, "eps", float(self.eps))
        require_integer("steps", self.steps, 0, 10**6)
        require_positive_or_none("step_size", self.step_size)
        require_choice("schedule", self.schedule, tuple(SCHEDULES))
        require_integer("restarts", self.restarts, 1, 10**4)
        require_integer("seed", self.seed, 0, 2**64 - 1)
        require_integer("batch_size", self.batch_size, 1, 2**31)

    def __call__(self, x: Tensor, y: Any) -> Tensor:
        """Inputs like `x`, within the budget and the bounds, with no less error than `x` has."""
        return self._perturb(x, y, None)

    def run(self, x: Tensor, y: Any, on_progress: Callable[[float], None] | None = None) -> AttackResult:
        """The same with its outcome and cost. `on_progress` gets the share of the work that is over."""
        began = time.perf_counter()
        with metered() as ledger:
            adversarial = self._perturb(x, y, on_progress)
            fooled = self.mixture.fooled(adversarial, y, batch_size=self.batch_size)
        return AttackResult(
            adversarial=adversarial,
            fooled=fooled,
            error=expected_error(fooled, self.mixture.weights, x),
            seconds=time.perf_counter() - began,
            flops=ledger.total,
            uncounted=(*ledger.unknown, *self._unseen_work()),
        )

    @abstractmethod
    def _search(
        self, arena: Arena, rows: Tensor, delta: Tensor, fooled: Tensor, order: list[int]
    ) -> tuple[Tensor, Tensor]:
        """One run from `delta`, which fools `fooled`. Returns a new such pair, and may overwrite these."""

    def _unseen_work(self) -> tuple[str, ...]:
        return ()

    def _default_step_size(self) -> float:
        """A quarter of the budget, or more where so few steps could not cross the ball."""
        return self.eps * min(1, max(0.25, 2.5 / max(1, self.steps)))

    def _step_sizes(self) -> list[float]:
        first = float(self.step_size or self._default_step_size())
        return [first * SCHEDULES[self.schedule](step / self.steps) for step in range(self.steps)]

    def _runs(self, arena: Arena, generator: torch.Generator) -> list[Run]:
        return [Run(self.random_start or restart > 0, arena.members) for restart in range(self.restarts)]

    def _perturb(self, x: Tensor, y: Any, on_progress: Callable[[float], None] | None) -> Tensor:
        report = on_progress or (lambda share: None)
        labels = checked_labels(x, y)
        require_within(x, self.bounds)
        generator, has_slope = torch.Generator().manual_seed(int(self.seed)), dict[int, bool]()
        in_hand = max(int(self.batch_size), MAX_VALUES_IN_HAND // x.shape[1:].numel())
        with torch.inference_mode(False), torch.no_grad(), in_mode(self.mixture, training=False):
            adversarial = torch.empty_like(x)
            for first in range(0, len(x), in_hand):
                rows = torch.arange(first, min(first + in_hand, len(x)))

                def report_rows(share: float, first: int = first, count: int = len(rows)) -> None:
                    report((first + share * count) / len(x))

                ball = Ball(x[rows], self.eps, self.norm, self.bounds)
                arena = Arena(self.mixture, ball, labels[rows], int(self.batch_size))
                arena.has_slope = has_slope
                adversarial[rows] = ball.inputs(
                    rows - first, self._best_of_runs(arena, generator, report_rows)
                )
        report(1)
        flat = [member for member, sloped in has_slope.items() if not sloped]
        if flat:
            warnings.warn(
                f"Member {flat[0]} gave only zero or NaN gradients, so it may look more robust than it is. "
                "Check it for rounding, thresholds and saturated outputs.",
                SearchWarning,
                stacklevel=3,
            )
        return adversarial

    def _best_of_runs(
        self, arena: Arena, generator: torch.Generator, report: Callable[[float], None]
    ) -> Tensor:
        best, best_fooled = torch.zeros_like(arena.ball.centre), arena.clean_fooled.clone()
        runs, over = self._runs(arena, generator), 0
        arena.advance = lambda share: report((over + share) / len(runs))
        for run in runs:
            rows = arena.unfinished(best_fooled).nonzero()[:, 0]
            if not len(rows) or self.eps == 0:
                break
            if run.random_start:
                delta = arena.ball.random(rows, generator)
                fooled = arena.judge(rows, delta)
            else:
                delta, fooled = torch.zeros_like(best[rows]), arena.clean_fooled[rows]
            delta, fooled = self._search(arena, rows, delta, fooled, run.order)
            taken = arena.no_worse(fooled, best_fooled[rows])
            best[rows[taken]], best_fooled[rows[taken]] = delta[taken], fooled[taken]
            over += 1
        return best


@dataclass(frozen=True, eq=False, kw_only=True)
class OrderedAttack(Attack):
    """An attack that takes the members in turn."""

    order: str = "weight"
    """By falling weight, drawn anew for each run, or every order in a run of its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("order", self.order, ORDERS)
        if self.order == "all" and (members := len(self.mixture.members)) > MAX_MEMBERS_IN_ALL_ORDERS:
            raise InputError(
                f"order is 'all', which takes at most {MAX_MEMBERS_IN_ALL_ORDERS} members, and there are "
                f"{members}. Use order='random' with restarts."
            )

    def _runs(self, arena: Arena, generator: torch.Generator) -> list[Run]:
        members = [member for member in by_weight(arena.weights) if arena.in_play[member]]
        if self.order == "random":
            draws = (torch.randperm(len(members), generator=generator) for _ in range(self.restarts))
            return [Run(self.random_start, [members[k] for k in draw.tolist()]) for draw in draws]
        orders = (
            [list(each) for each in itertools.permutations(members)] if self.order == "all" else [members]
        )
        return [run._replace(order=order) for run in super()._runs(arena, generator) for order in orders]
