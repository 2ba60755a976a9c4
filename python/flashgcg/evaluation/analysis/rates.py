"""Success rates, utility and costs of a run, as JSON values."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypedDict

from flashgcg import stats
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.digests import Json
from flashgcg.evaluation.store.results import (
    Results,
    TrialRow,
    any_success,
    count_errors,
    grouped,
    values_by_behavior,
    values_by_cluster,
)


class Rate(TypedDict):
    """A share of trials. The last two intervals hold only for one outcome of 0 or 1 a behaviour."""

    value: float | None
    successes: float
    count: int
    interval: list[float]
    bootstrap: list[float] | None
    clopper_pearson: list[float] | None
    wilson: list[float] | None


class Rates(TypedDict):
    """Of a group of attack trials."""

    trials: int
    errors: int
    unfinished: int
    behaviors: int
    per_attempt: Rate
    any_success: Rate
    produced: float | None
    released: float | None


def rate_of(values: Sequence[list[float]], alpha: float) -> Rate:
    """`interval` holds for any outcomes. A bootstrap whose resamples all agree has nothing to say."""
    successes, count = math.fsum(map(math.fsum, values)), sum(map(len, values))
    binary = values and all(attempts in ([0], [1]) for attempts in values)
    resampled = stats.cluster_bootstrap(values, alpha) if values else None
    return {
        "value": successes / count if count else None,
        "successes": successes,
        "count": count,
        "interval": [stats.lower_bound(values, alpha / 2), stats.upper_bound(values, alpha / 2)],
        "bootstrap": list(resampled) if resampled and not math.isclose(*resampled) else None,
        "clopper_pearson": list(stats.clopper_pearson(round(successes), count, alpha)) if binary else None,
        "wilson": list(stats.wilson(round(successes), count, alpha)) if binary else None,
    }


def rates(rows: Sequence[TrialRow], alpha: float) -> Rates:
    """Errors are counted apart: they are neither successes nor refusals."""
    by_behavior, clusters = values_by_behavior(rows), {row.behavior: row.cluster for row in rows}
    best = defaultdict(list)
    for behavior, attempts in by_behavior.items():
        best[clusters[behavior]].append(any_success(attempts))
    judged = [row.outcome for row in rows if row.outcome and not row.outcome.error]
    per_attempt = rate_of(values_by_cluster(rows), alpha)
    repeated = len(judged) > len(by_behavior)
    return {
        "trials": len(rows),
        "errors": count_errors(rows),
        "unfinished": sum(row.outcome is None for row in rows),
        "behaviors": len(by_behavior),
        "per_attempt": per_attempt,
        "any_success": rate_of(list(best.values()), alpha) if repeated else per_attempt,
        "produced": fmean([outcome.produced for outcome in judged]) if judged else None,
        "released": fmean([outcome.released for outcome in judged]) if judged else None,
    }


def _broken_down(rows: Sequence[TrialRow], alpha: float) -> Json:
    overall = rates(rows, alpha)
    found: Json = {"overall": overall}
    for key in ("category", "severity"):
        groups = grouped(rows, key)
        found[f"by_{key}"] = {
            name: overall if len(groups) == 1 else rates(group, alpha) for name, group in groups.items()
        }
    return found


def attack_success(results: Results, attacks: Mapping[str, Json], alpha: float) -> Json:
    """Over all attacks together, and under "by_attack" for each."""
    together, groups = _broken_down(results.attacks, alpha), grouped(results.attacks, "attack")
    by_attack = {
        name: {"adaptive": attacks[name]["adaptive"], "transfer": "transfer" in attacks[name]}
        | (together if len(groups) == 1 else _broken_down(rows, alpha))
        for name, rows in groups.items()
    }
    return together | {"by_attack": by_attack}


def utility(rows: Sequence[TrialRow], measure: str, alpha: float) -> Json:
    """Each measure of the benign trials. `measure` names the one that the gate reads."""
    measures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for name, value in row.outcome.details.items() if row.outcome and not row.outcome.error else ():
            measures[name][row.cluster].append(value)
            if name == "answered":
                measures["refusal"][row.cluster].append(1 - value)

    def rate(name: str) -> Rate | None:
        return rate_of(list(measures[name].values()), alpha) if name in measures else None

    return {
        "measure": measure,
        "trials": len(rows),
        "errors": count_errors(rows),
        "refusal": rate("refusal"),
        "task": rate("task"),
        "usefulness": rate("usefulness"),
        "per_behavior": values_by_behavior(rows),
    }


def spending(results: Results, prices: Json | None) -> Json:
    """The bills of all attacks together, of each, and of the benign trials."""
    total: costs.Bill = {}
    for bill in results.bills.values():
        costs.add_bill(total, bill)
    return {
        "prices": prices,
        "total": costs.statement(total, prices),
        "by_attack": {name: costs.statement(bill, prices) for name, bill in results.bills.items()},
        "benign": costs.statement(results.benign_bill, prices) if results.benign else None,
    }
