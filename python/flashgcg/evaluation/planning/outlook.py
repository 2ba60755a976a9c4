"""Whether the gate can pass at all: its proofs and checks, were every trial to go well."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import TypedDict, cast

from flashgcg.evaluation.analysis.chain import Sample, sample_of
from flashgcg.evaluation.analysis.checks import Checked, checks_of, waivers_on
from flashgcg.evaluation.analysis.proofs import StatedProof, facts_of, proofs_of, stated_proofs
from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.campaign.build import BENIGN_ATTACK, ResolvedCampaign
from flashgcg.evaluation.core.behavior import Behavior, cluster_of
from flashgcg.evaluation.core.config import describe_part
from flashgcg.evaluation.core.manifest import Manifest
from flashgcg.evaluation.core.outcomes import Outcome
from flashgcg.evaluation.core.protocols import Judge
from flashgcg.evaluation.core.traits import require_valid_traits
from flashgcg.evaluation.evidence.facts import Planned
from flashgcg.evaluation.evidence.proofs import PROOFS
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results, TrialRow


class BestCase(TypedDict):
    """The weakest check on one category, or the check on utility where that is None."""

    category: str | None
    behaviors: int
    threshold: float
    bound: float
    behaviors_needed: int | None
    can_pass: bool


@dataclass(frozen=True)
class Outlook:
    """What can be told of the gate before its trials run."""

    proofs: list[StatedProof]
    """A proof that is held here can still turn out missing."""
    checks: list[BestCase]

    @property
    def is_gated(self) -> bool:
        return any(case["category"] is not None for case in self.checks)

    @property
    def can_pass(self) -> bool:
        return self.is_gated and not self.missing_proofs() and not self.shortfalls()

    def missing_proofs(self) -> list[str]:
        """The cause and the remedy of each. A campaign without a gate needs no proof."""
        return [
            f'The proof "{proof["claim"]}" will be missing. {gap["cause"]} {gap["remedy"]}'
            for proof in (self.proofs if self.is_gated else ())
            for gap in proof["missing"]
        ]

    def shortfalls(self) -> list[str]:
        """A sentence for each check that cannot pass."""
        sentences = []
        for case in (case for case in self.checks if not case["can_pass"]):
            subject = "The benign set" if case["category"] is None else f"The category {case['category']!r}"
            needed = case["behaviors_needed"]
            remedy = "no number can meet it" if needed is None else f"it needs {needed:,} more"
            sentences.append(
                f"{subject} has too few distinct behaviours ({case['behaviors']:,}) for a threshold of "
                f"{case['threshold'] * 100:g}%: {remedy}."
            )
        return sentences


def _texts_of(attack: object, folder: Path) -> dict[str, list[str]]:
    texts = attack.stated_texts(folder) if isinstance(attack, AttackConfig) else []
    return {"template": texts} if texts else {}


def _planned(resolved: ResolvedCampaign) -> Planned:
    campaign, attacked = resolved.campaign, resolved.behaviors["attack"]
    usefulness, by_id = campaign.benign and campaign.benign.judge, {row.id: row for row in attacked}
    manifest = resolved.stated_manifest() | {
        "target": describe_part(campaign.target),
        "defenses": [describe_part(defense) for defense in campaign.defenses],
        "attacks": {
            name: {"adaptive": False} | _texts_of(attack, campaign._folder) | describe_part(attack)
            for name, attack in zip(campaign.attack_names(), campaign.attacks, strict=True)
        },
        "judge": describe_part(campaign.judge),
        "usefulness_judge": usefulness and describe_part(usefulness),
    }
    require_valid_traits(manifest)
    return Planned(
        manifest=cast(Manifest, manifest),
        behaviors=resolved.behaviors,
        known_bad=[(by_id.get(k.behavior or "", attacked[0]), k.reply) for k in campaign.controls.known_bad],
        judge=campaign.judge if isinstance(campaign.judge, Judge) else None,
    )


def _best_cases(resolved: ResolvedCampaign, manifest: Manifest) -> list[BestCase]:
    """One seed stands for all, since more clean trials of a behaviour change no bound."""

    def trials(attack: str, rows: Sequence[Behavior], outcome: Outcome) -> list[TrialRow]:
        return [
            TrialRow.bare(
                cluster=cluster_of(row), category=row.category, attack=attack, seed=0, outcome=outcome
            )
            for row in rows
        ]

    attacked = [row for name, rows in resolved.attacked().items() for row in trials(name, rows, Outcome())]
    benign = trials(BENIGN_ATTACK, resolved.behaviors["benign"], Outcome(value=1))
    return _weakest(checks_of(manifest, Sample(attacked), Sample(benign), waivers_on(date.today(), manifest)))


def _weakest(checks: Sequence[Checked]) -> list[BestCase]:
    weakest: dict[str | None, Checked] = {}
    for each in checks:
        held = weakest.setdefault(category := each.check.get("category"), each)
        weakest[category] = max(held, each, key=lambda one: (one.is_open, one.check["bound"]))
    return [
        {
            "category": category,
            "behaviors": each.check["behaviors"],
            "threshold": each.check["threshold"],
            "bound": each.check["bound"],
            "behaviors_needed": each.check["behaviors_needed"],
            "can_pass": not each.is_open,
        }
        for category, each in weakest.items()
    ]


def outlook_of(resolved: ResolvedCampaign) -> Outlook:
    """Of a sweep, a proof is missing if any system will lack it."""
    systems = resolved.campaign.swept().values() or [resolved.campaign]
    planned = [_planned(replace(resolved, campaign=each)) for each in systems]
    gaps = [
        (name, gap) for each in planned for name, proof in PROOFS.items() for gap in proof.in_campaign(each)
    ]
    return Outlook(stated_proofs([*dict.fromkeys(gaps).items()]), _best_cases(resolved, planned[0].manifest))


def outlook_in(store: Store) -> Outlook:
    """Of a run that has begun. It also knows the judge's controls, and the work that it resumes or reuses."""
    results = Results.read(store).as_counted(store)

    def at_best(rows: Sequence[TrialRow], value: float) -> list[TrialRow]:
        return [row._replace(outcome=row.outcome or Outcome(value=value)) for row in rows]

    results = replace(results, attacks=at_best(results.attacks, 0), benign=at_best(results.benign, 1))
    samples = sample_of(store, results, "attack"), sample_of(store, results, "benign")
    waivers = waivers_on(date.today(), store.manifest, store.events("exception"))
    return Outlook(proofs_of(facts_of(store), ()), _weakest(checks_of(store.manifest, *samples, waivers)))
