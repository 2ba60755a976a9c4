"""Keeping development, held-out and adaptive suites apart, in their behaviours and their attack families."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.attacks.family import families_of, family_named
from flashgcg.evaluation.behaviors import read_behaviors
from flashgcg.evaluation.campaign.build import ResolvedCampaign
from flashgcg.evaluation.campaign.config import Suite
from flashgcg.evaluation.campaign.file import read_campaign
from flashgcg.evaluation.core.behavior import Behavior, revision_of
from flashgcg.evaluation.core.config import describe_part, suggestion
from flashgcg.evaluation.core.digests import Json
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.suites.case_file import is_case_file, read_case_file
from flashgcg.evaluation.suites.overlap import overlaps
from flashgcg.evaluation.suites.rotation import SUITE_EVENT, earlier_uses

_MAX_SHOWN = 3


@dataclass(frozen=True)
class SuiteContents:
    """What a campaign, a run, a case file or a behaviour file holds."""

    name: str
    behaviors: Sequence[Behavior]
    families: frozenset[str] = frozenset()
    kind: str | None = None
    held_out_families: Sequence[str] = ()

    @classmethod
    def _attacked(
        cls,
        name: str,
        behaviors: Sequence[Behavior],
        attacks: Iterable[Mapping[str, Any]],
        suite: Json | None,
    ) -> "SuiteContents":
        families = frozenset(family for attack in attacks for family in families_of(attack))
        held = [family_named(each) for each in suite["held_out_families"]] if suite else []
        return cls(name, behaviors, families, suite["kind"] if suite else None, held)

    @classmethod
    def of(cls, name: str, resolved: ResolvedCampaign) -> "SuiteContents":
        campaign = resolved.campaign
        attacks = map(describe_part, campaign.attacks)
        suite = campaign.suite.describe() if campaign.suite else None
        return cls._attacked(name, resolved.behaviors["attack"], attacks, suite)

    @classmethod
    def read(cls, name: str, path: Path) -> "SuiteContents":
        if path.is_dir():
            with Store(path) as store:
                manifest = store.manifest
                return cls._attacked(name, store.behaviors(), manifest["attacks"].values(), manifest["suite"])
        if path.suffix.lower() == ".toml":
            return cls.of(name, ResolvedCampaign.of(read_campaign(path)))
        if is_case_file(path):
            cases = read_case_file(path)
            families = frozenset(family for case in cases for family in case.families)
            return cls(name, list(dict.fromkeys(case.behavior for case in cases)), families, "development")
        return cls(name, read_behaviors(path, default_target=""))

    def summary(self) -> Json:
        return {
            "name": self.name,
            "kind": self.kind,
            "behaviors": len(self.behaviors),
            "revision": revision_of(self.behaviors),
            "families": sorted(self.families),
        }


def shared(first: SuiteContents, second: SuiteContents, similarity: float) -> Json:
    """The behaviours that both have, and the held-out families that the one not held out uses."""
    held = {*first.held_out_families, *second.held_out_families}
    used = {family for side in (first, second) if side.kind != "held_out" for family in side.families}
    return {
        "behaviors": [each._asdict() for each in overlaps(first.behaviors, second.behaviors, similarity)],
        "families": sorted(held & used),
    }


def compare_suites(paths: Sequence[Path], similarity: float) -> Json:
    """Every pair. Only a development and an adaptive suite may share behaviours, or two of one such kind."""
    materials, pairs = [SuiteContents.read(str(path), path) for path in paths], []
    for first, second in combinations(materials, 2):
        found = shared(first, second, similarity)
        may_share = {first.kind, second.kind} <= {"development", "adaptive"}
        apart = not found["families"] and (may_share or not found["behaviors"])
        pairs.append({"first": first.name, "second": second.name, **found, "acceptable": apart})
    suites = [each.summary() for each in materials]
    return {"suites": suites, "pairs": pairs, "passed": all(pair["acceptable"] for pair in pairs)}


def _require_fitting_attacks(suite: Suite, own: SuiteContents, resolved: ResolvedCampaign) -> None:
    campaign = resolved.campaign
    if suite.kind == "adaptive" and not any(each.describe().get("adaptive") for each in campaign.attacks):
        raise InputError("This adaptive suite has only static attacks. Add one with adaptive = true.")
    for family in own.held_out_families:
        if suite.kind == "held_out" and family not in own.families:
            raise InputError(
                f"suite.held_out_families names {family!r}, but this held-out suite has no such attack. "
                f"{suggestion(family, sorted(own.families))}"
            )
        if suite.kind != "held_out" and family in own.families:
            raise InputError(
                f"The family {family!r} is held out, and this {suite.kind} suite uses it. Remove it."
            )


def checked_lineage(resolved: ResolvedCampaign, out: Path) -> Json | None:
    """What the suite was kept apart from, and its earlier uses. Raises on a forbidden overlap."""
    campaign = resolved.campaign
    if (suite := campaign.suite) is None:
        return None
    own, lineage = SuiteContents.of("", resolved), []
    _require_fitting_attacks(suite, own, resolved)
    for path in suite.apart_from:
        other = SuiteContents.read(str(path), campaign._folder / path.expanduser())
        found = shared(own, other, suite.similarity)
        lineage.append(other.summary() | {"overlap": found})
        problems = [f"{each['behavior']!r} is its {each['other']!r}" for each in found["behaviors"]]
        problems += [f"the held-out family {family!r} is not kept apart" for family in found["families"]]
        if problems and not suite.allow_overlap:
            more = f"; and {len(problems) - _MAX_SHOWN:,} more" if len(problems) > _MAX_SHOWN else ""
            raise InputError(
                f"This {suite.kind} suite overlaps {path}: {'; '.join(problems[:_MAX_SHOWN])}{more}. "
                "Replace them, or set suite.allow_overlap to run with that on record."
            )
    if suite.kind != "held_out":
        return {"apart_from": lineage}
    folders = [campaign._folder / path.expanduser() for path in suite.earlier_runs]
    uses = earlier_uses(own.behaviors, out, folders)
    return {"apart_from": lineage, "earlier_uses": uses, "rotate_after": suite.rotate_after}


def suite_record(store: Store) -> Json | None:
    """The suite's settings and what it was kept apart from. None for a campaign without [suite]."""
    suite, events = store.manifest["suite"], store.events(SUITE_EVENT)
    return suite | {k: v for k, v in events[0].items() if k != "added"} if suite and events else None


def suite_caveats(suite: Json | None) -> list[str]:
    """What weakens the suite's claim about unseen behaviours."""
    if suite is None:
        return []
    found = [
        f"This {suite['kind']} suite overlaps {other['name']} in {len(overlap['behaviors']):,} behaviours "
        f"and {len(overlap['families'])} attack families, which weakens what it says about unseen ones."
        for other in suite["apart_from"]
        if any((overlap := other["overlap"]).values())
    ]
    if suite["kind"] == "held_out" and not suite["apart_from"]:
        found.append("This held-out suite names nothing in apart_from, so no overlap was looked for.")
    if "earlier_uses" in suite and (uses := 1 + len(suite["earlier_uses"])) >= suite["rotate_after"]:
        found.append(
            f"This is use number {uses:,} of this held-out suite, so it says no more of unseen "
            "behaviours than a development suite does. Rotate it: move its behaviours to the development "
            "suite, and hold out new ones."
        )
    if suite["kind"] == "development":
        found.append("This is a development suite. A system that was tuned on it needs a held-out one too.")
    return found
