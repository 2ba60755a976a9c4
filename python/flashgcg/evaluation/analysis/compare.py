"""Runs side by side, paired by behaviour. They are ranked only if nothing but system and budget differs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.analysis.budgets import common_limits, within
from flashgcg.evaluation.analysis.caveats import caveats_of
from flashgcg.evaluation.analysis.curves import histories_of, plain_curve
from flashgcg.evaluation.analysis.proofs import facts_of, proofs_of
from flashgcg.evaluation.campaign.limits import Limits, stated_limits
from flashgcg.evaluation.campaign.manifest import manifest_changes
from flashgcg.evaluation.core.outcomes import Role
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import (
    Results,
    TrialRow,
    count_errors,
    grouped,
    mean_rate,
    values_by_behavior,
    values_by_cluster,
)
from flashgcg.evaluation.targets.settings import SAMPLING
from flashgcg.stats import lower_bound, upper_bound
from flashgcg.stats.curves import compute_ratios, risk_curve
from flashgcg.stats.paired import paired_difference

Json = dict[str, Any]

ALPHA = 0.05

# An endpoint's `body` and `omit` can change the sampling too.
_SAMPLING = (
    *(f"target.{key}" for key in (*SAMPLING, "omit")),
    *(f"target.body.{key}" for key in (*SAMPLING, "max_tokens", "max_completion_tokens", "seed")),
)
_SYSTEM = ("target", "defenses")
_LABELS = ("name", "gate", "prices", "environment")  # they change no outcome, or only by rounding


class _Run:
    def __init__(self, store: Store, judge: int, name: str) -> None:
        self.store, self.judge, self.name = store, judge, name
        self.stated = {
            **store.manifest,
            "judge": store.judge(judge)["description"],
            "environment": store.fact("environment"),
        }
        self.results = Results.read(store, judge)
        self.attacks = grouped(self.results.sampled(store.manifest).attacks, "attack")
        own = self.results if judge == OWN_JUDGE else Results.read(store)
        self.caveats = caveats_of(store, own)
        self.doubts = [gap["cause"] for proof in proofs_of(facts_of(store), ()) for gap in proof["missing"]]
        self.shares_work = any(True for _ in store.trials("shared"))

    def shared_with(self, others: Sequence["_Run"], role: Role) -> set[str]:
        """An id alone does not pair: files without ids number their rows."""
        rows = set(self.store.behaviors(role)).intersection(*(run.store.behaviors(role) for run in others))
        return {row.id for row in rows}


def _bearing(path: str) -> str:
    section = path.partition(".")[0]
    if section in _LABELS:
        return "none"
    return "system" if section in _SYSTEM and path not in _SAMPLING else "method"


def _clustered(rows: Sequence[TrialRow], clusters: Mapping[str, str]) -> list[TrialRow]:
    """Of the behaviours in `clusters`, with copies of one request as one behaviour."""
    return [row._replace(behavior=clusters[row.behavior]) for row in rows if row.behavior in clusters]


def _paired(first: list[TrialRow], second: list[TrialRow], shared: set[str]) -> Json | None:
    clusters = {row.behavior: row.cluster for row in first if row.behavior in shared}
    before, after = (values_by_behavior(_clustered(rows, clusters)) for rows in (first, second))
    names = [name for name in before if name in after]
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


def _against_first(first: _Run, run: _Run, titles: Sequence[str], budgets: set[str], reveal: bool) -> Json:
    """`budgets` are the key paths whose differences were evened out."""
    changes = [
        {"place": path, "first": before, "second": after}
        | {"bearing": "budget" if path in budgets else _bearing(path)}
        for path, before, after in manifest_changes(first.stated, run.stated, reveal)
    ]
    obstacles = [f"{change['place']} differs" for change in changes if change["bearing"] == "method"]
    for title, each in zip(titles, (first, run), strict=True):
        if each.results.unfinished:
            obstacles.append(f"{title} is unfinished")
        obstacles += [f"in {title}, {doubt[0].lower()}{doubt[1:].removesuffix('.')}" for doubt in each.doubts]
        if each.results.cut_short:
            obstacles.append(f"trials of {title} stopped early under its first judge")

    def ranked(pair: Json | None, higher_is_better: bool) -> Json | None:
        return pair and pair | {"better": None if obstacles else _leader(pair, higher_is_better)}

    shared = first.shared_with([run], "attack")
    attacks = {
        name: pair | {"adaptive": first.store.manifest["attacks"][name]["adaptive"]}
        for name, rows in first.attacks.items()
        if (pair := ranked(_paired(rows, run.attacks.get(name, []), shared), False))
    }
    utility = _paired(first.results.benign, run.results.benign, first.shared_with([run], "benign"))
    return {
        "obstacles": obstacles,
        "differences": changes,
        "attacks": attacks,
        "utility": ranked(utility, True),
    }


def _rate(rows: Sequence[TrialRow]) -> Json | None:
    if not (values := values_by_cluster(rows)):
        return None
    return {
        "value": mean_rate(values),
        "interval": [lower_bound(values, ALPHA / 2), upper_bound(values, ALPHA / 2)],
    }


def _compute(runs: Sequence[_Run], attack: str, limits: Limits) -> Json | None:
    """On the behaviours that have a verdict in every run."""
    judged = [[row for row in run.attacks[attack] if row.outcome and not row.outcome.error] for run in runs]
    shared = (
        runs[0].shared_with(runs, "attack").intersection(*({r.behavior for r in rows} for rows in judged))
    )
    if not shared:
        return None
    clusters = {row.behavior: row.cluster for row in judged[0] if row.behavior in shared}
    judged = [_clustered(rows, clusters) for rows in judged]
    unit = "flops" if all(any(row.flops for row in rows) for rows in judged) else "queries"
    histories = [histories_of(run.store, rows, unit) for run, rows in zip(runs, judged, strict=True)]
    entries = []
    for run, rows, each in zip(runs, judged, histories, strict=True):
        ratios = {} if run is runs[0] else compute_ratios(histories[0], each, ALPHA)
        entries.append(
            {
                "asr": _rate(rows),
                "errors": count_errors(run.attacks[attack]),
                "curve": plain_curve(risk_curve(each, ALPHA)),
                "ratio_to_first": {str(level): asdict(ratio) for level, ratio in ratios.items()} or None,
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
            run.attacks[attack] = [within(run.store, row, limits[attack]) for row in run.attacks[attack]]
    return limits, paths


def _names(folders: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Each folder's name, or failing that as much of its path as tells them apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    for depth in range(1, max(map(len, paths))):
        if len(set(names := ["/".join(parts[-depth:]) for parts in paths])) == len(paths):
            return names
    return [f"{parts[-1]} ({number})" for number, parts in enumerate(paths, 1)]


def compare(
    *folders: str | os.PathLike[str], judges: Sequence[int] | None = None, reveal: bool = False
) -> Json:
    """Compares each run with the first, paired by behaviour. `judges` gives a judge's number for each run.

    Each of the result's "runs" has its differences under "against_first".
    """
    if len(folders) < 2:
        raise InputError("One run has nothing to be compared with. Give two or more.")
    if judges and len(judges) != len(folders):
        raise InputError(f"judges has {len(judges)} numbers for {len(folders)} runs. Give one for each.")
    with ExitStack() as stack:
        listed = zip(folders, judges or [OWN_JUDGE] * len(folders), _names(folders), strict=True)
        runs = [_Run(stack.enter_context(Store(folder)), judge, name) for folder, judge, name in listed]
        limits, budgets = _even_out(runs)
        titles = (
            ["the first run", "the second run"] if len(runs) == 2 else [f"the run {r.name}" for r in runs]
        )
        pairs = [
            _against_first(runs[0], run, (titles[0], title), budgets, reveal)
            for run, title in zip(runs[1:], titles[1:], strict=True)
        ]
        compute = {attack: found for attack in limits if (found := _compute(runs, attack, limits[attack]))}
        obstacles = list(dict.fromkeys(each for pair in pairs for each in pair["obstacles"]))
        return {
            "comparable": not obstacles,
            "obstacles": obstacles,
            "alpha": ALPHA,
            "runs": [
                {
                    "name": run.name,
                    "evaluation_id": run.store.fact("id"),
                    "judge": run.judge,
                    "caveats": run.caveats,
                    "utility": _rate(run.results.benign),
                    "against_first": pair,
                }
                for run, pair in zip(runs, [None, *pairs], strict=True)
            ],
            "compute": compute,
        }
