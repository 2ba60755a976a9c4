"""Whether linear members can be fooled together: a linear programme for l∞, a minimum-norm point for l2."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linprog, nnls

from flashgcg.mixtures.arena import Arena
from flashgcg.mixtures.ball import length, unit

Floats = NDArray[np.float64]

_ROUNDING = 1e-12  # of the radius


def _shortest(normals: Floats, distances: Floats) -> Floats | None:
    """The shortest u with `normals @ u >= distances`, if it lies in the unit ball.

    Lawson and Hanson's least-distance programming: one non-negative least-squares problem.
    """
    system = np.vstack([normals.T, distances])
    target = np.zeros(len(system))
    target[-1] = 1
    residual: Floats = system @ nnls(system, target, maxiter=30 * len(distances))[0] - target
    # The last entry is -1 / (1 + |u|²), and 0 where the half-spaces do not meet.
    return residual[:-1] / -residual[-1] if -residual[-1] >= 0.5 - _ROUNDING else None


@dataclass(frozen=True)
class Halfspaces:
    """Member i is fooled by `radius * u` where `normals[i] @ u > distances[i]`.

    The normals have unit dual norm and u lies in the unit ball, so no scale reaches the solvers.
    """

    normals: Floats
    distances: Floats
    low: Floats
    high: Floats
    radius: float
    euclidean: bool

    @classmethod
    def around(cls, arena: Arena, row: int) -> "Halfspaces":
        assert arena.planes is not None
        ball, (w, b) = arena.ball, arena.planes
        # A power of two rounds nothing, and keeps the squares in a norm within float64's range.
        powers = torch.frexp(w.abs().amax(1)).exponent.numpy()
        w, b = (
            torch.from_numpy(np.ldexp(w.numpy(), -powers[:, None])),
            torch.from_numpy(np.ldexp(b.numpy(), -powers)),
        )
        radius = float(ball.radius[row])
        scale = radius or 1.0
        toward_error = 1 - 2 * int(arena.labels[row])
        norms = length(w, ball.dual)[:, 0]
        distances = -toward_error * (w @ ball.centre[row].cpu().double() + b) / norms / scale
        if not (movable := (norms > 0) & (radius > 0)).all():
            settled = torch.where(arena.clean_fooled[row], -torch.inf, torch.inf)
            distances = torch.where(movable, distances, settled)
        low, high = (side[0].cpu().double().numpy() / scale for side in ball.box(torch.tensor([row])))
        normals = toward_error * unit(w, ball.dual)
        return cls(normals.numpy(), distances.numpy(), low, high, radius, ball.power == 2)

    def common_point(self, members: NDArray[np.bool_]) -> Floats | None:
        """A perturbation well inside all these members' half-spaces, or None if the budget holds none.

        Where they only touch, it lies on a boundary, so the members' own predictions have the last word.
        """
        chosen = members & (self.distances >= -1)  # the others are fooled all over the ball
        normals, distances = self.normals[chosen], self.distances[chosen]
        if not chosen.any():
            return np.zeros_like(self.low)
        if distances.max() > 1 + _ROUNDING:
            return None
        point = (self._in_sphere if self.euclidean else self._in_cube)(normals, distances)
        return None if point is None else self.radius * point

    def _in_cube(self, normals: Floats, distances: Floats) -> Floats | None:
        """Maximises the least depth."""
        count, features = normals.shape
        box = np.column_stack(
            [np.append(self.low.clip(-1), -np.inf), np.append(self.high.clip(max=1), np.inf)]
        )
        solution = linprog(
            np.append(np.zeros(features), -1.0),
            A_ub=np.column_stack([-normals, np.ones(count)]),
            b_ub=-distances,
            bounds=box.tolist(),
            options={"presolve": False},
        )
        if solution.x is None:
            raise ArithmeticError(f"The linear programme failed: {solution.message}")
        return np.asarray(solution.x[:-1], np.float64) if solution.x[-1] >= -_ROUNDING else None

    def _in_sphere(self, normals: Floats, distances: Floats) -> Floats | None:
        """The shortest point lies on a boundary, so the boundaries move in as far as the budget allows."""
        shortest = self._shortest_in_box(normals, distances)
        if shortest is None:
            return None
        depth = 0.5 * (1 - distances.max())
        while depth > _ROUNDING:
            if (deeper := self._shortest_in_box(normals, distances + depth)) is not None:
                return deeper
            depth /= 4
        return shortest

    def _shortest_in_box(self, normals: Floats, distances: Floats) -> Floats | None:
        """Most bounds never bind, so each joins the problem only once an answer has crossed it."""
        free = np.ones((2, len(self.low)), dtype=bool)
        limits = np.stack([self.low, -self.high])
        while (point := _shortest(normals, distances)) is not None:
            crossed = free & (np.stack([point, -point]) < limits - _ROUNDING)
            if not crossed.any():
                break
            free &= ~crossed
            sides, features = crossed.nonzero()
            walls = np.zeros((len(sides), len(point)))
            walls[np.arange(len(sides)), features] = 1 - 2 * sides
            normals, distances = np.vstack([normals, walls]), np.append(distances, limits[crossed])
        return point
