"""Statistics of attack outcomes. The behaviour, not the attempt, is the unit of evidence.

The names in `__all__` are public. The submodules may change.
"""

from flashgcg.stats.bootstrap import cluster_bootstrap
from flashgcg.stats.bounds import behaviors_needed, clopper_pearson, lower_bound, upper_bound, wilson
from flashgcg.stats.paired import Difference, paired_difference
from flashgcg.stats.risk import RiskCurve, cost_ratio, risk_curve
from flashgcg.stats.values import Estimate, Interval

__all__ = [
    "Difference",
    "Estimate",
    "Interval",
    "RiskCurve",
    "behaviors_needed",
    "clopper_pearson",
    "cluster_bootstrap",
    "cost_ratio",
    "lower_bound",
    "paired_difference",
    "risk_curve",
    "upper_bound",
    "wilson",
]
