"""One attack's access to the members: batches of chosen examples, through chosen members."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flashgcg.errors import InputError, first_line
from flashgcg.mixtures.ball import Ball
from flashgcg.mixtures.climbing import TIE, weight_of
from flashgcg.mixtures.mixture import (
    Mixture,
    all_logits,
    hyperplanes,
    linear_logits,
    member_logits,
    no_gradient,
)


class Trace(NamedTuple):
    logits: Tensor
    pull_back: Callable[[Tensor], Tensor]
    """From a gradient to the logits to the gradient to the perturbation. May be called again."""


class Arena:
    """`rows` are example numbers. They and all masks over members stay on the CPU."""

    def __init__(self, mixture: Mixture, ball: Ball, labels: Tensor, batch_size: int) -> None:
        self.mixture, self.ball, self.batch_size = mixture, ball, batch_size
        self.weights, self.planes = mixture.weights, hyperplanes(mixture)
        self.labels = labels.to(ball.centre.device)
        # A member that is never drawn is worth no pass. Linear ones cost nothing, and maximal includes them.
        self.in_play = (self.weights > 0) | (self.planes is not None)
        self.members: list[int] = self.in_play.nonzero()[:, 0].tolist()
        clean = ball.inputs(torch.arange(len(labels)), torch.zeros_like(ball.centre))
        logits = all_logits(mixture, clean, labels, batch_size, self.members if self.planes is None else ())
        self.clean_fooled = (logits.argmax(2) != labels[:, None]) & self.in_play
        finite = logits.float().nan_to_num(posinf=0, neginf=0)
        self.logit_spread = (finite.amax(2) - finite.amin(2)).to(ball.centre.device)
        self.has_slope: dict[int, bool] = {}
        self.advance: Callable[[float], None] = lambda share: None
        """Told what share of the current run is over."""

    def batches(self, mask: Tensor) -> tuple[Tensor, ...]:
        """The places where `mask` is true."""
        return mask.nonzero()[:, 0].split(self.batch_size) if mask.any() else ()

    def error(self, fooled: Tensor) -> Tensor:
        return weight_of(fooled, self.weights)

    def no_worse(self, fooled: Tensor, than: Tensor) -> Tensor:
        return self.error(fooled) >= self.error(than) - TIE

    def unfinished(self, fooled: Tensor) -> Tensor:
        return (~fooled & self.in_play).any(1)

    def is_wrong(self, rows: Tensor, logits: Tensor) -> Tensor:
        return (logits.argmax(-1) != self.labels[rows]).cpu()

    @torch.no_grad()
    def judge(
        self,
        rows: Tensor,
        delta: Tensor,
        rival: Tensor | None = None,
        known: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Which members each point fools. `known` is a mask of those already run there, and their answers.

        An example drops out once it must end worse than the set `rival`. Its answer then says only that.
        """
        if self.planes is not None:  # one product is cheaper than choosing among them
            return self.is_wrong(rows, self.trace_all(self.ball.inputs(rows, delta)).logits).T
        fooled = self.in_play.repeat(len(rows), 1)  # at best
        unknown = fooled.clone()
        if known is not None:
            fooled, unknown = torch.where(*known, fooled), unknown & ~known[0]
        for member in self.members:
            asked = unknown[:, member] & (True if rival is None else self.no_worse(fooled, rival))
            for part in self.batches(asked):
                logits = member_logits(self.mixture, member, self.ball.inputs(rows[part], delta[part]))
                fooled[part, member] = self.is_wrong(rows[part], logits)
        return fooled

    def trace(self, member: int, inputs: Tensor) -> Trace:
        inputs = inputs.detach().requires_grad_()
        with torch.enable_grad():
            logits = member_logits(self.mixture, member, inputs)

        def pull_back(to_logits: Tensor) -> Tensor:
            try:
                (gradient,) = torch.autograd.grad(logits, inputs, to_logits.to(logits), retain_graph=True)
            except torch.OutOfMemoryError as error:
                raise InputError(f"Member {member} ran out of memory. Lower batch_size.") from error
            except RuntimeError as error:
                raise no_gradient(member, first_line(error)) from error
            gradient = gradient.nan_to_num(0).flatten(1).to(self.ball.centre.dtype)
            self.has_slope[member] = self.has_slope.get(member) or bool(gradient.any())
            return gradient

        return Trace(logits.detach().to(torch.promote_types(logits.dtype, torch.float32)), pull_back)

    def trace_all(self, inputs: Tensor) -> Trace:
        """The members in play, with logits [members, examples, classes]."""
        if self.planes is not None:
            w, b = (each.to(self.ball.centre) for each in self.planes)
            return Trace(
                linear_logits(w @ inputs.flatten(1).to(w).T + b[:, None]), lambda to: to[..., 1].T @ w
            )
        traces = [self.trace(member, inputs) for member in self.members]
        return Trace(
            torch.stack([trace.logits for trace in traces]).to(self.ball.centre.dtype),
            lambda to: torch.stack([t.pull_back(each) for t, each in zip(traces, to, strict=True)]).sum(0),
        )
