"""Runs, or one run's attacks, side by side and paired by behaviour. Unlike ones are not ranked."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.analysis.budgets import common_limits, within
from flashgcg.evaluation.analysis.caveats import caveats_of
from flashgcg.evaluation.analysis.curves import both_curves, histories_of, require_unit, usual_unit
from flashgcg.evaluation.analysis.proofs import facts_of
from flashgcg.evaluation.analysis.rates import rate_of
from flashgcg.evaluation.campaign.limits import Limits, search_settings, stated_limits, with_index_settings
from flashgcg.evaluation.campaign.manifest import manifest_changes
from flashgcg.evaluation.core.outcomes import Role
from flashgcg.evaluation.core.traits import indexed_attacks
from flashgcg.evaluation.evidence.proofs import gaps_in
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import (
    Results,
    TrialRow,
    count_errors,
    filled,
    grouped,
    mean_rate,
    verdicts_by,
)
from flashgcg.evaluation.targets.settings import SAMPLING
from flashgcg.settings import require_choice
from flashgcg.stats import Estimate, paired_difference
from flashgcg.stats.curves import LEVELS, compute_ratios

Json = dict[str, Any]

ALPHA = 0.05

# An endpoint's `body` and `omit` can change the sampling too.
_SAMPLING = (
    *(f"target.{key}" for key in (*SAMPLING, "omit")),
    *(f"target.body.{key}" for key in (*SAMPLING, "max_tokens", "max_completion_tokens", "seed")),
)
_SYSTEM = ("target", "defenses")
_LABELS = ("name", "gate", "prices", "environment")  # they change no outcome, or only by rounding
_NO_RATIOS = dict.fromkeys(LEVELS, Estimate(None, None, None))


class _Run:
    """One side of a comparison: a run, or one of its attacks."""

    def __init__(self, store: Store, judge: int, name: str) -> None:
        self.store, self.judge, self.name = store, judge, name
        self.stated = {
            **with_index_settings(store.manifest, store.uses_index),
            "judge": store.judge(judge)["description"],
            "environment": store.fact("environment"),
        }
        self.results = Results.read(store, judge)
        self.attacks = grouped(self.results.sampled(store.manifest).attacks, "attack")
        own = self.results if judge == OWN_JUDGE else Results.read(store)
        self.caveats = caveats_of(store, own)
        self.doubts = [gap.cause for _, gap in gaps_in(facts_of(store, own)) if gap.bears_on_rates]
        self.shares_work = any(
            t.attack not in indexed_attacks(store.manifest) for t in store.trials("shared")
        )
        environments = [self.stated["environment"], *(each["environment"] for each in store.events("resume"))]
        self.backends = {name for each in environments for name in (each.get("backend") or "").split("+")}
        self.searches = any(search_settings(store.manifest, name) for name in self.attacks)

    def of_attack(self, attack: str, key: str) -> "_Run":
        """With that attack's trials alone, under `key`."""
        side, search = copy(self), search_settings(self.store.manifest, attack)
        side.name, side.attacks = attack, {key: self.attacks[attack]}
        side.stated = {"attack": self.store.manifest["attacks"][attack]}
        side.searches = search is not None
        if search and len(self.backends) > 1:  # the run names its back ends only as a whole
            side.backends = {search[1].get("backend", "auto")}
        return side

    def shared_with(self, others: Sequence["_Run"], role: Role) -> set[str]:
        """An id alone does not pair: files without ids number their rows."""
        rows = set(self.store.behaviors(role)).intersection(*(run.store.behaviors(role) for run in others))
        return {row.id for row in rows}


def _bearing(path: str) -> str:
    section = path.partition(".")[0]
    if section in _LABELS:
        return "none"
    if section == "attack":
        return "attack"
    return "system" if section in _SYSTEM and path not in _SAMPLING else "method"


def _clustered(rows: Sequence[TrialRow], clusters: Mapping[str, str]) -> list[TrialRow]:
    """Of the behaviours in `clusters`, with copies of one request as one behaviour."""
    return [row._replace(cluster=clusters[row.behavior]) for row in rows if row.behavior in clusters]


def _unfinished(rows: Sequence[TrialRow]) -> int:
    return sum(row.outcome is None for row in rows)


def _paired(first: list[TrialRow], second: list[TrialRow], shared: set[str]) -> Json | None:
    shared = shared & {row.behavior for row in second}
    if not (clusters := {row.behavior: row.cluster for row in first if row.behavior in shared}):
        return None
    trials = [_clustered(rows, clusters) for rows in (first, second)]
    before, after = map(verdicts_by, trials)
    sides = list(before.values()), [after[name] for name in before]
    rates = [
        mean_rate(filled(side, 0)) if any(row.value is not None for row in rows) else None
        for side, rows in zip(sides, trials, strict=True)
    ]
    return {
        "behaviors": len(before),
        "first": rates[0],
        "second": rates[1],
        "errors": list(map(count_errors, trials)),
        "unfinished": list(map(_unfinished, trials)),
        "difference": asdict(paired_difference(*sides, ALPHA)),
    }


def _ranking(pair: Json, higher_is_better: bool) -> Json:
    """The interval decides. Beside any other answer stands its reason."""
    change = pair["difference"]
    if pair["first"] is None or pair["second"] is None:
        return {"better": None, "reason": "one side has no verdict"}
    if change["low"] <= 0 <= change["high"]:
        return {"better": "neither", "reason": "the interval holds 0"}
    second_leads = (change["value"] > 0) == higher_is_better
    if pair["errors"][second_leads]:
        return {"better": "neither", "reason": "the one that leads has errors"}
    return {"better": "second" if second_leads else "first", "reason": None}


def _counts_alike(first: _Run, second: _Run) -> bool:
    """Back ends launch other FLOPs for the same result. A server or a function has none to count."""
    return first.backends == second.backends or not all(
        any(row.flops for rows in run.attacks.values() for row in rows) for run in (first, second)
    )


def _obstacles(run: _Run, title: str) -> list[str]:
    found = [f"{title} is unfinished"] if run.results.unfinished else []
    found += [f"in {title}, {doubt[0].lower()}{doubt[1:].removesuffix('.')}" for doubt in run.doubts]
    if run.results.cut_short:
        found.append(f"trials of {title} stopped early under its first judge")
    if run.results.attacks and all(row.outcome and row.outcome.error for row in run.results.attacks):
        found.append(f"every trial of {title} ended in an error")
    return found


def _against_first(first: _Run, run: _Run, titles: Sequence[str], budgets: set[str], reveal: bool) -> Json:
    """`budgets` are the key paths whose differences were evened out."""
    changes = [
        {"place": path, "first": before, "second": after}
        | {"bearing": "budget" if path in budgets else _bearing(path)}
        for path, before, after in manifest_changes(first.stated, run.stated, reveal)
    ]
    obstacles = [f"{change['place']} differs" for change in changes if change["bearing"] == "method"]
    if not _counts_alike(first, run):
        for change in changes:
            if change["place"] == "environment.backend":
                change["bearing"] = "method" if first.searches and run.searches else "compute"
        if first.searches and run.searches:  # the back end also decides which candidates a search scores
            names = " and ".join("+".join(sorted(each.backends)) for each in (first, run))
            obstacles.append(
                f'the searches ran on the back ends {names} (backend = "generic" suits any model)'
            )
    obstacles = list(dict.fromkeys([*obstacles, *_obstacles(first, titles[0]), *_obstacles(run, titles[1])]))

    def ranked(pair: Json | None, higher_is_better: bool) -> Json | None:
        if pair and obstacles:
            return pair | {"better": None, "reason": "; ".join(obstacles)}
        return pair and pair | _ranking(pair, higher_is_better)

    shared, of_attacks = first.shared_with([run], "attack"), first.store is run.store
    attacks = {
        name: pair | ({} if of_attacks else {"adaptive": first.store.manifest["attacks"][name]["adaptive"]})
        for name, rows in first.attacks.items()
        if (pair := ranked(_paired(rows, run.attacks.get(name, []), shared), of_attacks))
    }
    utility = _paired(first.results.benign, run.results.benign, first.shared_with([run], "benign"))
    return {
        "obstacles": obstacles,
        "differences": changes,
        "attacks": attacks,
        "utility": None if of_attacks else ranked(utility, True),
    }


def _rate(rows: Sequence[TrialRow]) -> Json | None:
    if not rows:
        return None
    verdicts = verdicts_by(rows).values()
    rate = rate_of(verdicts, ALPHA)
    value = None if rate["value"] is None else mean_rate(filled(verdicts, 0))
    return {"value": value, "interval": rate["interval"]}


def _compute(runs: Sequence[_Run], attack: str, limits: Limits, unit: str | None) -> Json | None:
    """On the behaviours that every run planned to attack."""
    planned = ({row.behavior for row in run.attacks[attack]} for run in runs)
    if not (shared := runs[0].shared_with(runs, "attack").intersection(*planned)):
        return None
    clusters = {row.behavior: row.cluster for row in runs[0].attacks[attack] if row.behavior in shared}
    trials = [_clustered(run.attacks[attack], clusters) for run in runs]
    unit = unit or usual_unit(trials)
    histories = [histories_of(run.store, rows, unit) for run, rows in zip(runs, trials, strict=True)]
    entries = []
    for run, rows, each in zip(runs, trials, histories, strict=True):
        curves, withheld = (
            both_curves(each, ALPHA),
            unit in ("flops", "seconds") and not _counts_alike(runs[0], run),
        )
        ratios = (
            {} if run is runs[0] else _NO_RATIOS if withheld else compute_ratios(histories[0], each, ALPHA)
        )
        entries.append(
            {
                "asr": _rate(rows),
                "errors": count_errors(rows),
                "unfinished": _unfinished(rows),
                "curve": curves["by_steps"],
                "by_cap": curves["by_cap"],
                "ratio_to_first": {str(level): asdict(ratio) for level, ratio in ratios.items()} or None,
                "other_backend": withheld,
            }
        )
    return {"unit": unit, "behaviors": len(set(clusters.values())), "up_to": limits, "runs": entries}


def _even_out(runs: Sequence[_Run]) -> tuple[Mapping[str, Limits], set[str]]:
    """Cuts each attack's trials to the smallest budget. Returns those, and the settings that they cover."""
    manifests, limits, paths = [run.store.manifest for run in runs], {}, set[str]()
    # A search that several trials share sends only what it ends with, so it has no earlier outcome.
    can_cut = not any(run.shares_work for run in runs)
    for attack in (name for name in runs[0].attacks if all(name in run.attacks for run in runs)):
        limits[attack] = common_limits(manifests, attack) if can_cut else {}
        paths.update(stated_limits(manifests[0], attack) if can_cut else ())
        for run in runs:
            run.attacks[attack] = [
                within(run.store, row, limits[attack], run.judge) for row in run.attacks[attack]
            ]
    return limits, paths


def _names(folders: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Each folder's name, or failing that as much of its path as tells them apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    for depth in range(1, max(map(len, paths))):
        if len(set(names := ["/".join(parts[-depth:]) for parts in paths])) == len(paths):
            return names
    return [f"{parts[-1]} ({number})" for number, parts in enumerate(paths, 1)]


def _require_sides(
    folders: Sequence[object], judges: Sequence[int] | None, attacks: Sequence[str] | None
) -> None:
    if attacks is None and len(folders) < 2:
        raise InputError("One run has nothing to be compared with. Give two or more, or two of its attacks.")
    if attacks is not None and (len(folders) != 1 or isinstance(attacks, str) or len(attacks) < 2):
        raise InputError(
            "Attacks are compared within one run. Give one folder, and two or more of its attacks."
        )
    if attacks and len(set(attacks)) < len(attacks):
        raise InputError("An attack is named twice. Name each once.")
    if judges and len(judges) != len(folders):
        raise InputError(f"judges has {len(judges)} numbers for {len(folders)} runs. Give one for each.")


def compare(
    *folders: str | os.PathLike[str],
    attacks: Sequence[str] | None = None,
    judges: Sequence[int] | None = None,
    unit: str | None = None,
    reveal: bool = False,
) -> Json:
    """Compares each run with the first, paired by behaviour. `judges` gives a judge's number for each run.

    With one folder and the names of `attacks`, those take the place of the runs, and the one that breaks
    more is the better. `unit` is as for `read_curves`; by default FLOPs, or queries if a run has none.
    Each of the result's "runs" has its differences under "against_first". With just two, "attacks" has their
    paired rates.
    """
    _require_sides(folders, judges, attacks)
    with ExitStack() as stack:
        names = [""] if attacks else _names(folders)
        listed = zip(folders, judges or [OWN_JUDGE] * len(folders), names, strict=True)
        runs = [_Run(stack.enter_context(Store(folder)), judge, name) for folder, judge, name in listed]
        for run in runs if unit else ():
            require_unit(run.store, str(unit))
        if attacks:
            for attack in attacks:
                require_choice("attack", attack, tuple(runs[0].attacks))
            # An attack's limits are part of it, and steps of two attacks are not one unit.
            limits: Mapping[str, Limits] = {(key := " against ".join(attacks)): {}}
            runs, budgets = [runs[0].of_attack(attack, key) for attack in attacks], set[str]()
            titles = ["the run"] * len(runs)
        else:
            limits, budgets = _even_out(runs)
            titles = (
                ["the first run", "the second run"] if len(runs) == 2 else [f"the run {r.name}" for r in runs]
            )
        pairs = [
            _against_first(runs[0], run, (titles[0], title), budgets, reveal)
            for run, title in zip(runs[1:], titles[1:], strict=True)
        ]
        compute = {
            attack: found for attack in limits if (found := _compute(runs, attack, limits[attack], unit))
        }
        obstacles = list(dict.fromkeys(each for pair in pairs for each in pair["obstacles"]))
        return {
            "of": "attacks" if attacks else "systems",
            "comparable": not obstacles,
            "obstacles": obstacles,
            "alpha": ALPHA,
            "runs": [
                {
                    "name": run.name,
                    "evaluation_id": run.store.fact("id"),
                    "judge": run.judge,
                    "caveats": [] if attacks and run is not runs[0] else run.caveats,
                    "utility": _rate(run.results.benign),
                    "against_first": pair,
                }
                for run, pair in zip(runs, [None, *pairs], strict=True)
            ],
            "compute": compute,
        } | ({"attacks": pairs[0]["attacks"]} if len(pairs) == 1 else {})
