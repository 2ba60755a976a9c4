"""Checks of the weights, data and budgets that users bring."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from flashgcg.errors import InputError, first_line
from flashgcg.settings import require_choice

Bounds = tuple[float, float] | None

NORMS = ("linf", "l2")
_BOUNDS_SLACK = 1e-6  # resizing and normalising leave values about this far outside


def finite_numbers(name: str, values: Any) -> Tensor:
    """As a float64 tensor of its own on the CPU."""
    try:
        if isinstance(values, Tensor):
            values = values.detach().cpu()
        numbers = torch.as_tensor(values, dtype=torch.float64).clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read {name} ({first_line(error)}). Give an array of numbers.") from error
    if not numbers.isfinite().all():
        raise InputError(f"There is a NaN or an infinity in {name}. Use finite numbers.")
    return numbers


def checked_weights(weights: Any, members: int) -> Tensor:
    """Scaled to sum to 1."""
    numbers = finite_numbers("the weights", [1] * members if weights is None else weights)
    if numbers.shape != (members,):
        raise InputError(
            f"The weights have shape {list(numbers.shape)} and there are {members} members. "
            "Give one weight for each member."
        )
    if numbers.min() < 0:
        raise InputError(f"The weight {numbers.min():g} is negative. Use weights of 0 or more.")
    if numbers.max() == 0:
        raise InputError("Every weight is 0. Give at least one member a weight above 0.")
    if not numbers.sum().isfinite():
        numbers /= numbers.max()
    return numbers / numbers.sum()


def checked_labels(x: Any, y: Any) -> Tensor:
    """Checks the inputs too. The labels come back as int64 on the CPU."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2 or 0 in x.shape[1:]:
        found = f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"x is {found}. Give a floating-point tensor with one row for each example.")
    if not x.isfinite().all():
        raise InputError("There is a NaN or an infinity in x. Remove those examples.")
    labels = finite_numbers("the labels", y)
    if labels.shape != (len(x),):
        raise InputError(
            f"The labels have shape {list(labels.shape)} and there are {len(x)} examples. "
            "Give one class number for each example."
        )
    if (wrong := labels[(labels < 0) | (labels != labels.round()) | (labels > 2**31)]).numel():
        raise InputError(f"The label {wrong[0]:g} is out of range. Number the classes 0, 1, 2 and so on.")
    return labels.long()


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def require_budget(eps: Any, norm: str, bounds: Any) -> None:
    if not _is_number(eps) or not 0 <= eps < math.inf:
        raise InputError(f"eps is {eps!r}. Use a number of 0 or more.")
    require_choice("norm", norm, NORMS)
    pair = isinstance(bounds, tuple | list) and len(bounds) == 2 and all(map(_is_number, bounds))
    if bounds is not None and not (pair and bounds[0] < bounds[1]):
        raise InputError(f"bounds is {bounds!r}. Give the lowest and the highest input value, or None.")


def require_within(x: Tensor, bounds: Bounds) -> None:
    if bounds is None or not x.numel():
        return
    low, high = torch.tensor(bounds, dtype=x.dtype).tolist()
    least, most = x.min().item(), x.max().item()
    if least < low - _BOUNDS_SLACK * max(1, abs(low)) or most > high + _BOUNDS_SLACK * max(1, abs(high)):
        raise InputError(
            f"The inputs run from {least:g} to {most:g}, outside the bounds {low:g} to {high:g}. "
            "Rescale them, or set bounds to their real range."
        )
