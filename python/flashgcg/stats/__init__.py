"""Statistics of attack outcomes. The behaviour, not the attempt, is the unit of evidence.

The names in `__all__` are public. The submodules may change.
"""

from flashgcg.stats.bootstrap import cluster_bootstrap
from flashgcg.stats.bounds import behaviors_needed, clopper_pearson, lower_bound, upper_bound, wilson
from flashgcg.stats.values import Interval

__all__ = [
    "Interval",
    "behaviors_needed",
    "clopper_pearson",
    "cluster_bootstrap",
    "lower_bound",
    "upper_bound",
    "wilson",
]
