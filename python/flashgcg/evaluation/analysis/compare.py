"""Two runs side by side, paired by behaviour. They are ranked only if nothing but the system differs."""

import os
from dataclasses import asdict
from typing import Any

from flashgcg.evaluation.campaign.manifest import ComparableManifest, manifest_changes
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import (
    Results,
    TrialRow,
    count_errors,
    grouped,
    mean_rate,
    values_by_behavior,
)
from flashgcg.evaluation.targets.settings import SAMPLING
from flashgcg.stats.paired import paired_difference

Json = dict[str, Any]

ALPHA = 0.05

_SAMPLING = tuple(f"target.{key}" for key in SAMPLING)
_SYSTEM = ("target", "defenses")
_LABELS = ("name", "gate", "prices", "environment")  # they change no outcome, or only by rounding


def _bearing(place: str) -> str:
    section = place.partition(".")[0]
    if section in _LABELS:
        return "none"
    return "system" if section in _SYSTEM and place not in _SAMPLING else "method"


def _paired(first: list[TrialRow], second: list[TrialRow], shared: set[str]) -> Json | None:
    before, after = values_by_behavior(first), values_by_behavior(second)
    names = [name for name in before if name in after and name in shared]
    if not names:
        return None
    sides = [before[name] for name in names], [after[name] for name in names]
    return {
        "behaviors": len(names),
        "first": mean_rate(sides[0]),
        "second": mean_rate(sides[1]),
        "errors": [count_errors(first), count_errors(second)],
        "difference": asdict(paired_difference(*sides, ALPHA)),
    }


def _leader(pair: Json, higher_is_better: bool) -> str:
    """An error may hide a success, so a run with any is not placed ahead."""
    change = pair["difference"]
    if change["p_value"] > ALPHA or change["low"] <= 0 <= change["high"]:
        return "neither"
    second_leads = (change["value"] > 0) == higher_is_better
    return "neither" if pair["errors"][second_leads] else "second" if second_leads else "first"


def compare(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    judges: tuple[int, int] = (OWN_JUDGE, OWN_JUDGE),
    *,
    reveal: bool = False,
) -> Json:
    """What differs between two runs, and for each attack and for utility, which run did better."""
    manifests, results, behaviors = [], [], []
    for folder, judge in zip((first, second), judges, strict=True):
        with Store(folder) as store:
            manifests.append(ComparableManifest.stored(store, judge).with_environment(store))
            results.append(Results.read(store, judge))
            behaviors.append({role: set(store.behaviors(role)) for role in ("attack", "benign")})
    # An id alone does not pair: files without ids number their rows.
    shared = {role: {row.id for row in rows & behaviors[1][role]} for role, rows in behaviors[0].items()}
    changes = [
        {"place": place, "first": before, "second": after, "bearing": _bearing(place)}
        for place, before, after in manifest_changes(manifests[0], manifests[1], reveal)
    ]
    obstacles = [f"{change['place']} differs" for change in changes if change["bearing"] == "method"]
    for name, found in zip(("first", "second"), results, strict=True):
        if found.unfinished:
            obstacles.append(f"the {name} run is unfinished")
        if found.cut_short:
            obstacles.append(f"trials of the {name} run stopped early under its first judge")

    def ranked(pair: Json | None, higher_is_better: bool) -> Json | None:
        return pair and pair | {"better": None if obstacles else _leader(pair, higher_is_better)}

    others = grouped(results[1].attacks, "attack")
    attacks = {
        name: ranked(_paired(rows, others.get(name, []), shared["attack"]), False)
        for name, rows in grouped(results[0].attacks, "attack").items()
    }
    return {
        "comparable": not obstacles,
        "obstacles": obstacles,
        "differences": changes,
        "alpha": ALPHA,
        "attacks": {
            name: pair | {"adaptive": manifests[0].manifest["attacks"][name]["adaptive"]}
            for name, pair in attacks.items()
            if pair
        },
        "utility": ranked(_paired(results[0].benign, results[1].benign, shared["benign"]), True),
    }
