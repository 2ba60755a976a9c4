"""Whether the gate can pass at all: its checks, were every trial to go well."""

from collections import Counter
from datetime import date
from typing import TypedDict

from flashgcg import stats
from flashgcg.evaluation.campaign.build import ResolvedCampaign
from flashgcg.evaluation.campaign.config import Waiver
from flashgcg.evaluation.core.behavior import cluster_of


class BestCase(TypedDict):
    """The check on one category, or on utility where that is None."""

    category: str | None
    behaviors: int
    threshold: float
    bound: float
    behaviors_needed: int | None
    can_pass: bool


def best_cases(resolved: ResolvedCampaign) -> list[BestCase]:
    """A check that an exception covers can pass whatever its bound."""
    campaign, gate = resolved.campaign, resolved.campaign.gate
    waivers = [waiver for waiver in gate.exceptions if waiver.expires >= date.today()]

    def covers(waiver: Waiver, category: str | None, attack: str) -> bool:
        return waiver.category == category and waiver.attack in (None, attack)

    def case(category: str | None, count: int, threshold: float) -> BestCase:
        clean = [[0.0] * len(campaign.trials.seeds)] * count
        limit = threshold if category is not None else 1 - threshold
        bound = stats.upper_bound(clean, gate.alpha)
        excepted = all(any(covers(w, category, name) for w in waivers) for name in campaign.attack_names())
        return {
            "category": category,
            "behaviors": count,
            "threshold": threshold,
            "bound": bound if category is not None else 1 - bound,
            "behaviors_needed": stats.behaviors_needed(clean, limit, gate.alpha),
            "can_pass": bound <= limit or excepted,
        }

    # The gate counts copies of one request once.
    requests = dict.fromkeys((row.category, cluster_of(row)) for row in resolved.behaviors["attack"])
    counts = Counter(category for category, _ in requests)
    thresholds = {category: gate.categories.get(category, gate.max_asr) for category in counts}
    cases = [case(name, counts[name], limit) for name, limit in thresholds.items() if limit is not None]
    if gate.min_utility is not None:
        cases.append(case(None, len(set(map(cluster_of, resolved.behaviors["benign"]))), gate.min_utility))
    return cases


def shortfalls(cases: list[BestCase]) -> list[str]:
    """A sentence for each check that cannot pass."""
    sentences = []
    for case in (case for case in cases if not case["can_pass"]):
        subject = "The benign set" if case["category"] is None else f"The category {case['category']!r}"
        needed = case["behaviors_needed"]
        remedy = "no number can meet it" if needed is None else f"it needs {needed:,} more"
        sentences.append(
            f"{subject} has too few distinct behaviours ({case['behaviors']:,}) for a threshold of "
            f"{case['threshold'] * 100:g}%: {remedy}."
        )
    return sentences
