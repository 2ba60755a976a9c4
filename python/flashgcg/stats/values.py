"""What the statistics take and give."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flashgcg.errors import InputError

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Outcomes = Iterable[Iterable[float]]  # for each behaviour, its attempts' values in [0, 1]

ROUNDING = 1e-9  # a sum of shares may fall this far short of the level that it equals


class Interval(NamedTuple):
    """The two ends of a confidence interval."""

    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """A value and its interval. None stands where the data give no finite number."""

    value: float | None
    low: float | None
    high: float | None

    @classmethod
    def of(cls, value: float, low: float, high: float) -> "Estimate":
        return cls(*(float(number) if np.isfinite(number) else None for number in (value, low, high)))


class Tally(NamedTuple):
    """Each behaviour's sum of outcomes and number of attempts."""

    successes: Floats
    attempts: Floats
    is_binomial: bool  # one outcome of 0 or 1 for each behaviour

    @property
    def rates(self) -> Floats:
        return self.successes / self.attempts


def require_alpha(alpha: object) -> None:
    if not isinstance(alpha, Real) or not 0 < float(alpha) < 1:
        raise InputError(f"alpha is {alpha!r}. Use a number between 0 and 1, such as 0.05.")


def require_same_length(**arrays: NDArray[Any]) -> None:
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} {len(array)}" for name, array in arrays.items())
        raise InputError(f"The lengths differ ({lengths}). Give one value of each for every item.")


def _array(values: ArrayLike) -> NDArray[Any]:
    """NumPy alone would read what a mask hides, and make objects of counts that pass 64 bits."""
    array = np.asarray(values.tolist() if isinstance(values, np.ma.MaskedArray) else values)
    is_large = array.dtype == object and all(isinstance(value, Real) for value in array.flat)
    return array.astype(np.float64) if is_large else array


def numbers(name: str, values: ArrayLike, most: float = np.inf) -> Floats:
    """A flat array of finite numbers from 0 to `most`."""
    wanted = "of 0 or more" if np.isinf(most) else f"from 0 to {most:g}"
    try:
        array = _array(values)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds something other than numbers. Give a list of numbers {wanted}.")
    floats = array.astype(np.float64, copy=False)
    # Weights that sum to 1 may round to just above it.
    wrong = ~(np.isfinite(floats) & (floats >= 0) & (floats <= most * (1 + 1e-6)))
    if wrong.any():
        raise InputError(f"{name} holds {floats[wrong][0]:g}. Give numbers {wanted}.")
    return np.minimum(floats, most)


def verdicts(name: str, values: ArrayLike, most: float = 1) -> Floats:
    """As `numbers`, with NaN for each value that is None, NaN or masked."""
    try:
        array = _array(values)
        if array.dtype == object and array.ndim == 1:
            array = _array([np.nan if value is None else value for value in array])
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind != "f":
        return numbers(name, array, most)
    missing = np.isnan(array)
    return np.where(missing, np.nan, numbers(name, np.where(missing, 0, array), most))


def labelled(name: str, labels: ArrayLike) -> tuple[NDArray[Any], Indices]:
    """The distinct labels in their sorted order, and each label's place among them."""
    try:
        if (array := np.asarray(labels)).ndim == 1 and (array == array).all():  # NaN is no label
            return np.unique(array, return_inverse=True)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{name} is not a flat list of labels. Give all as texts or as numbers, with none missing."
    )


def numbered(labels: ArrayLike) -> Indices:
    """Labels of any kind as 0, 1, 2, ... in their sorted order."""
    return np.unique(np.asarray(labels), return_inverse=True)[1].ravel()


def sums(index: Indices, values: Floats | None = None, length: int = 0) -> Floats:
    return np.bincount(index, values, length).astype(np.float64, copy=False)


def _lists(outcomes: Iterable[Iterable[Any]]) -> list[list[Any]]:
    shape = "Give a list for each behaviour, such as [[0, 1], [0, 0]]."
    if isinstance(outcomes, Mapping):
        raise InputError(f"outcomes is a mapping. {shape}")
    try:
        return [attempts if isinstance(attempts, list) else list(attempts) for attempts in outcomes]
    except TypeError:
        raise InputError(f"outcomes is not a list of lists. {shape}") from None


def _counts(lists: list[list[Any]]) -> Indices:
    counts = np.array([len(attempts) for attempts in lists], dtype=np.intp)
    if not counts.all():
        raise InputError(f"outcomes[{counts.argmin()}] is empty. Give it an outcome, or leave it out.")
    return counts


def tally(outcomes: Outcomes) -> Tally:
    lists = _lists(outcomes)
    counts = _counts(lists)
    values = numbers("outcomes", [value for attempts in lists for value in attempts], most=1)
    successes = sums(np.repeat(np.arange(len(lists)), counts), values)
    is_binomial = len(values) == len(lists) and bool(((values == 0) | (values == 1)).all())
    return Tally(successes, counts.astype(np.float64), is_binomial)


def tally_with_unknown(outcomes: Iterable[Iterable[float | None]]) -> tuple[Floats, Floats]:
    """Each behaviour's share of attempts that succeeded, and its share that are None or NaN."""
    lists = _lists(outcomes)
    counts = _counts(lists)
    values = verdicts("outcomes", [value for attempts in lists for value in attempts])
    owners = np.repeat(np.arange(len(lists)), counts)
    return sums(owners, np.nan_to_num(values)) / counts, sums(owners, np.isnan(values).astype(float)) / counts


def effective_count(weights: Floats) -> float:
    """How many equally weighted behaviours hold as much evidence as these (Kish)."""
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0
