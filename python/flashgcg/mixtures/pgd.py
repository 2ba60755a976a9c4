"""Projected gradient ascent on all members at once."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss

from flashgcg.mixtures.arena import Arena
from flashgcg.mixtures.attack import Attack
from flashgcg.settings import require_choice

AVERAGES = ("logits", "probabilities")


class _PGD(Attack):
    """Each example keeps the iterate with the highest expected error, and the latest among equals."""

    @abstractmethod
    def _loss(self, logits: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
        """Summed over the examples. `logits` is [members, examples, classes], `weights` [members, 1, 1]."""

    def _gradient(self, arena: Arena, rows: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's gradient, and the members fooled at `delta`."""
        logits, pull_back = arena.trace_all(arena.ball.inputs(rows, delta))
        logits.requires_grad_()
        weights = arena.weights[arena.members].to(logits).view(-1, 1, 1)
        with torch.enable_grad():
            (to_logits,) = torch.autograd.grad(self._loss(logits, weights, arena.labels[rows]), logits)
        # Only the direction counts, and a confident member's slope would vanish in its own precision.
        largest = to_logits.abs().amax((0, 2), keepdim=True)
        fooled = torch.zeros_like(arena.clean_fooled[rows])
        fooled[:, arena.members] = arena.is_wrong(rows, logits).T
        return pull_back(to_logits / largest.masked_fill(largest == 0, 1)), fooled

    def _search(
        self, arena: Arena, rows: Tensor, delta: Tensor, fooled: Tensor, order: list[int]
    ) -> tuple[Tensor, Tensor]:
        best = delta.clone()

        def keep(part: Tensor, found: Tensor) -> None:
            taken = arena.no_worse(found, fooled[part])
            best[part[taken]], fooled[part[taken]] = delta[part[taken]], found[taken]

        for step, size in enumerate(self._step_sizes()):
            for part in arena.batches(arena.unfinished(fooled)):
                gradient, found = self._gradient(arena, rows[part], delta[part])
                keep(part, found)
                delta[part] = arena.ball.project(
                    rows[part], delta[part] + size * arena.ball.steepest(gradient)
                )
            arena.advance((step + 1) / self.steps)
        for part in arena.batches(arena.unfinished(fooled)):
            keep(part, arena.judge(rows[part], delta[part], rival=fooled[part]))
        return best, fooled


class EOLPGD(_PGD):
    """Raises the expectation of the members' cross-entropies."""

    def _loss(self, logits: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
        return nll_loss((weights * logits.log_softmax(2)).sum(0), labels, reduction="sum")


@dataclass(frozen=True, eq=False, kw_only=True)
class LOEPGD(_PGD):
    """Raises the cross-entropy of the members' expected output."""

    average: str = "logits"
    """Or "probabilities"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("average", self.average, AVERAGES)

    def _loss(self, logits: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
        if self.average == "logits":
            return cross_entropy((weights * logits).sum(0), labels, reduction="sum")
        return nll_loss((weights.log() + logits.log_softmax(2)).logsumexp(0), labels, reduction="sum")
