"""The perturbations that a budget allows. They are flat, [examples, features], and in high precision."""

import math

import torch
from torch import Tensor

from flashgcg.mixtures.checks import Bounds


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def length(vectors: Tensor, power: float) -> Tensor:
    """Each row's norm, as a column."""
    norms: Tensor = torch.linalg.vector_norm(vectors, power, dim=-1, keepdim=True)
    return norms


def unit(vectors: Tensor, power: float) -> Tensor:
    """Rows of length 1. A row of zeros stays as it is."""
    norms = length(vectors, power)
    return vectors / norms.masked_fill(norms == 0, 1)


class Ball:
    """Around each row of `x`. Methods take `rows`, the examples that their other argument belongs to."""

    def __init__(self, x: Tensor, eps: float, norm: str, bounds: Bounds) -> None:
        self.power, self.dual = (2.0, 2.0) if norm == "l2" else (math.inf, 1.0)
        self._shape, self._dtype = x.shape[1:], x.dtype
        self._low, self._high = torch.tensor(bounds or (-math.inf, math.inf), dtype=x.dtype).tolist()
        given = x.detach().flatten(1).to(widest(x.device))
        if eps == 0:
            self._low, self._high = -math.inf, math.inf  # even an input just outside stays as it is
        self.centre = given.clamp(self._low, self._high)
        # A sum of squares rounds, and the budget must hold when the caller measures it too.
        rounding = 4 * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if norm == "l2" else 0
        self.radius = (eps * (1 - rounding) - length(given - self.centre, self.power)).clamp_min(0)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that gains most along `gradient`."""
        return unit(gradient, 2) if self.power == 2 else gradient.sign()

    def box(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most that the bounds allow each coordinate to move."""
        return self._low - self.centre[rows], self._high - self.centre[rows]

    def project(self, rows: Tensor, delta: Tensor) -> Tensor:
        radius = self.radius[rows]
        if self.power == 2:
            norms = length(delta, 2)
            delta = delta * torch.where(norms > radius, radius / norms, 1)
        else:
            delta = delta.clamp(-radius, radius)
        return delta.clamp(*self.box(rows))

    def random(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """Uniform in the cube; for l2, a uniform direction and a uniform radius."""
        shape = (len(rows), self.centre.shape[1])
        if self.power == 2:
            directions = unit(torch.randn(shape, generator=generator), 2)
            draws = directions * torch.rand(len(rows), 1, generator=generator)
        else:
            draws = 2 * torch.rand(shape, generator=generator) - 1
        return self.project(rows, draws.to(self.centre) * self.radius[rows])

    def inputs(self, rows: Tensor, delta: Tensor, clip: bool = True) -> Tensor:
        """The perturbed inputs in x's dtype, rounded toward x so that rounding spends no budget."""
        centre = self.centre[rows]
        moved = (centre + delta).to(self._dtype)
        too_far = (moved - centre).abs() > delta.abs()
        moved = torch.where(too_far, moved.nextafter(centre.to(self._dtype)), moved)
        return (moved.clamp(self._low, self._high) if clip else moved).view(len(rows), *self._shape)
