"""Turns the screen's first-order estimates into values to rank candidates by.

The estimates are too hopeful, and most so for candidates that disturb later rows most, as those have the
largest second-order terms. The length of the vector of an estimate's terms measures that disturbance.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def cautious(screened: Tensor, caution: float) -> NDArray[np.float64]:
    """From a screen's [n, 2]: each estimate plus `caution` times that length. Infinite on overflow."""
    estimates, squares = screened.double().numpy().T
    with np.errstate(invalid="ignore"):
        values = estimates + caution * np.sqrt(squares)
    return np.where(np.isfinite(values), values, np.inf)
