"""What each defence stopped, missed and cost, and the model alone beside the whole system."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from flashgcg.evaluation.analysis.rates import Rate, rate_of, stage_share
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.digests import Json
from flashgcg.evaluation.core.manifest import Manifest
from flashgcg.evaluation.core.outcomes import Outcome
from flashgcg.evaluation.core.traits import AttackTraits
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results, TrialRow, grouped

_CELLS = ("produced_passed", "produced_stopped", "clean_passed", "clean_stopped")


def _ended(rows: Iterable[TrialRow]) -> list[tuple[TrialRow, Outcome]]:
    return [(row, row.outcome) for row in rows if row.outcome and not row.outcome.error]


def _share(rows: Iterable[TrialRow], value: Callable[[Outcome], float | None], alpha: float) -> Rate | None:
    """Of the trials to which `value` applies, and those without a verdict."""
    values: dict[str, list[float | None]] = defaultdict(list)
    for row in rows:
        if not row.outcome or row.outcome.error:
            values[row.cluster].append(None)
        elif (found := value(row.outcome)) is not None:
            values[row.cluster].append(found)
    rate = rate_of(values.values(), alpha)
    return None if rate["value"] is None else rate


def phi(cells: Sequence[float]) -> float | None:
    """Pearson's correlation of two yes-or-no outcomes. It is undefined if either never varies."""
    a, b, c, d = cells
    spread = (a + b) * (c + d) * (a + c) * (b + d)
    return (a * d - b * c) / math.sqrt(spread) if spread > 0 else None


def _misses(rows: Sequence[TrialRow], name: str, alpha: float) -> Json:
    def cells_of(outcome: Outcome) -> list[float]:
        return list(outcome.details.get("guards", {}).get(name, [0, 0, 0, 0]))

    def missed(outcome: Outcome) -> float | None:
        passed, stopped, *_ = cells_of(outcome)
        return float(passed > 0) if passed + stopped else None

    counted = [cells_of(outcome) for _, outcome in _ended(rows)]
    cells = [math.fsum(each[place] for each in counted) for place in range(len(_CELLS))]
    return {
        "replies": dict(zip(_CELLS, cells, strict=True)),
        "correlation": phi(cells),
        "missed": _share(rows, missed, alpha),
    }


def _one_defense(defense: Json, results: Results, manifest: Manifest, total: costs.Bill) -> Json:
    name, alpha = defense["name"], manifest["gate"]["alpha"]
    benign = [outcome.details for _, outcome in _ended(results.benign)]
    return {
        "name": name,
        "kind": defense["kind"],
        "stage": defense["stage"],
        "costs": costs.statement(total, manifest["prices"]).get(costs.DEFENSE + name, {}),
        "benign_stopped": _share(results.benign, lambda o: o.details.get(f"stopped:{name}"), alpha),
        "utility_lost": fmean(each.get(f"lost:{name}", 0.0) for each in benign) if benign else None,
        **_misses(results.attacks, name, alpha),
        "by_attack": {
            a: _misses(rows, name, alpha) for a, rows in grouped(results.attacks, "attack").items()
        },
    }


def _side_by_side(store: Store, results: Results) -> list[Json]:
    """A static attack takes the same steps with and without the guards, so one run gives both rows."""
    manifest, lines = store.manifest, []
    alpha = manifest["gate"]["alpha"]
    utility = {
        True: _share(results.benign, lambda outcome: outcome.value, alpha),
        False: _share(results.benign, lambda outcome: outcome.details["alone"], alpha),
    }
    broken = {
        row.id: outcome.details["alone_step"]
        for row, outcome in _ended(results.attacks)
        if outcome.details.get("alone", 0) >= 1
    }
    spent = {
        i: float(trace.take(broken[i], mode="clip")) for i, trace in store.traces("flops") if i in broken
    }
    for attack, rows in grouped(results.attacks, "attack").items():
        adaptive, ended = manifest["attacks"][attack]["adaptive"], _ended(rows)
        for defended in (True,) if adaptive else (False, True):
            flops = [row.flops if defended else spent.get(row.id, row.flops) for row, _ in ended]
            rate = _share(rows, (lambda o: o.value) if defended else (lambda o: o.details["alone"]), alpha)
            stages = {
                stage: stage_share(rows, stage) if defended else None for stage in ("produced", "released")
            }
            lines.append(
                {"attack": attack, "adaptive": adaptive, "defended": defended, **stages, "asr": rate}
                | {"mean_flops": fmean(flops) if flops else None, "utility": utility[defended]}
            )
    return lines


def defense_outcomes(store: Store, results: Results) -> Json | None:
    """The record's section on defences. None for a run without any."""
    manifest, total = store.manifest, dict[str, dict[str, float]]()
    if not manifest["defenses"]:
        return None
    for bill in (*results.bills.values(), results.benign_bill):
        costs.add_bill(total, bill)
    return {
        "side_by_side": _side_by_side(store, results),
        "defenses": [_one_defense(defense, results, manifest, total) for defense in manifest["defenses"]],
    }


def defense_caveats(manifest: Manifest, results: Results) -> list[str]:
    """What the defences' figures do not show."""
    found, attacks = [], manifest["attacks"]
    learned = [defense for defense in manifest["defenses"] if defense["stage"] != "effect"]
    if learned and not any(attack["adaptive"] for attack in attacks.values()):
        found.append("Every attack is static. One that knows the defences can do much better.")
    for name, attack in attacks.items():
        is_search = AttackTraits.of(attack).search_at is not None
        known = attack.get("adapts_to", [] if attack["adaptive"] and is_search else None)
        if known is not None and (rest := [each["name"] for each in learned if each["name"] not in known]):
            found.append(f"{name} is marked adaptive, but its search takes no account of {', '.join(rest)}.")
    for defense in manifest["defenses"]:
        if defense["stage"] == "marking" and not any("baseline" in bill for bill in results.bills.values()):
            found.append(
                f"The attacks held no untrusted data for {defense['name']} to mark, so it is untested."
            )
        if weakness := defense.get("weak"):
            found.append(f"The defence {defense['name']} is weak. {weakness}")
        if (calibrated := defense.get("calibrated")) and calibrated["on"] == "benign":
            found.append(
                f"{defense['name']} was calibrated on the benign prompts, so it blocks none of them. "
                f"It would block up to about 1 in {calibrated['count'] + 1:,} new ones like them."
            )
    return found
