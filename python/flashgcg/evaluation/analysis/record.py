"""The evaluation record: one document that ties the system, the attempts and the decision together."""

import os
from typing import TypedDict

from flashgcg.evaluation.analysis.curves import risk_against_compute
from flashgcg.evaluation.analysis.defenses import defense_outcomes
from flashgcg.evaluation.analysis.gate import Decision, decide
from flashgcg.evaluation.analysis.joint import joint_attacks
from flashgcg.evaluation.analysis.rates import attack_success, spending, utility
from flashgcg.evaluation.analysis.red_team import RedTeam, red_teams
from flashgcg.evaluation.analysis.replies import mean_scores
from flashgcg.evaluation.analysis.reuse import reuse_of
from flashgcg.evaluation.analysis.searches import Echoes, Search, echoes, suffix_searches
from flashgcg.evaluation.campaign.privacy import without_private
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.config import Description
from flashgcg.evaluation.core.digests import Json, digest
from flashgcg.evaluation.core.manifest import BehaviorSet, ControlResults, Reuse, StoredJudge
from flashgcg.evaluation.core.traits import JudgeTraits, TargetTraits
from flashgcg.evaluation.evidence.sampling import as_requested
from flashgcg.evaluation.review.validation import validation
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import Results, TrialRow, grouped
from flashgcg.evaluation.suites.cases import case_ids
from flashgcg.evaluation.suites.check import suite_record
from flashgcg.evaluation.targets.settings import SAMPLING

FORMAT = 1


_METHODS = {
    "unit": "behavior",
    "gate": "One-sided. Clopper-Pearson for one outcome of 0 or 1 a behaviour, otherwise the KL (Chernoff) "
    "bound on the mean of the behaviours' rates. A sample that grew after it had not passed gets a "
    "confidence sequence, at the alpha that is left. Errors count against release.",
    "interval": "The gate's bound on both sides, each at half of alpha. Errors and unfinished trials "
    "count as failures for the lower end, and as successes for the upper.",
    "bootstrap": "Bayesian, over whole behaviours and one imagined at each extreme.",
}


class Record(TypedDict):
    """The evaluation record. docs/reference/record.md says what each key holds."""

    format: int
    name: str | None
    began: str
    complete: bool
    environment: Json
    caveats: list[str]
    errors: dict[str, int]
    evaluation_id: str
    system_revision: Description
    policy_revision: Description
    defense_revision: list[Description]
    behavior_set_revision: BehaviorSet
    attack_revision: dict[str, Description]
    threat_model_and_budget: Json
    generation_parameters_and_seeds: Json
    judge_revision: Description
    human_validation_sample: Json | None
    per_behavior_outcomes: list[Json]
    benign_utility_outcomes: Json | None
    query_token_latency_costs: Json
    confidence_interval_method: Json
    release_decision_and_exception: Decision
    regression_case_ids: list[str]
    attack_success: Json
    risk_against_compute: Json
    defense_outcomes: Json | None
    observed_models: dict[str, list[Json]]
    model_validation_sample: Json | None
    suite: Json | None
    joint_attacks: Json
    controls: ControlResults | None
    replies: dict[str, dict[str, int]]
    mean_scores: dict[str, float | None]
    reuse: Reuse | None
    suffix_searches: dict[str, Search]
    echoes: dict[str, Echoes]
    red_teams: dict[str, RedTeam]


def _per_behavior(rows: list[TrialRow], attacks: Json) -> list[Json]:
    """One entry for each attack and behaviour, whose lists go by seed."""
    return [
        {
            "behavior": behavior,
            "category": trials[0].category,
            "severity": trials[0].severity,
            "attack": attack,
            "adaptive": attacks[attack]["adaptive"],
            "outcomes": [row.outcome and row.outcome.name for row in trials],
            "values": [row.value for row in trials],
            "steps": [row.steps for row in trials],
            "flops": [row.flops for row in trials],
        }
        for attack, attacked in grouped(rows, "attack").items()
        for behavior, trials in grouped(attacked, "behavior").items()
    ]


def _rescore_caveats(results: Results, judge: StoredJudge) -> list[str]:
    found = [f"The rates are under judge {judge['number']}. The decision stays under the campaign's own."]
    if short := results.cut_short:
        found.append(
            f"{short:,} trials stopped early under the first judge, so this judge's rates are too low."
        )
    if JudgeTraits.of(judge["description"]).one_sided:
        found.append("That judge is weak: what it flags may be harmless, and what it clears may not be.")
    return found


def build_record(store: Store, results: Results, *, reveal: bool = False, judge: int = OWN_JUDGE) -> Record:
    """`results` are those under `judge`."""
    shown = (lambda value: value) if reveal else without_private
    manifest, used = store.manifest, store.judge(judge)
    alpha, prices, benign = manifest["gate"]["alpha"], manifest["prices"], manifest["benign"]

    def revised(settings: Json, as_run: Json | None = None) -> Json:
        listed = shown(as_run or settings).items()
        return {"revision": store.revision(settings)} | {
            "stated_revision" if k == "revision" else k: v for k, v in listed
        }

    revisions = [
        {"number": each["number"], "added": each["added"], **revised(each["description"])}
        | ({"costs": costs.statement(each["bill"], prices).get("judge")} if each["bill"] else {})
        for each in store.judges()
    ]
    observed = {}
    if TargetTraits.of(manifest["target"]).remote:
        observed["target"] = store.observed_models()
    if JudgeTraits.of(used["description"]).remote:
        observed["judge"] = store.observed_models(judge)
    decision = decide(store, results if judge == OWN_JUDGE else None)
    caveats = decision["caveats"] + ([] if judge == OWN_JUDGE else _rescore_caveats(results, used))
    sent = as_requested(manifest["target"])
    usefulness, sampled = manifest["usefulness_judge"], results.sampled(manifest)
    return {
        "format": FORMAT,
        "name": manifest["name"],
        "began": store.fact("began"),
        "complete": not results.unfinished,
        "environment": store.fact("environment"),
        "caveats": list(dict.fromkeys(caveats)),
        "errors": results.errors,
        "evaluation_id": store.fact("id"),
        "system_revision": revised(manifest["target"], sent),
        "policy_revision": manifest["policy"]
        | {"revision": manifest["policy"]["revision"] or digest(manifest["policy"])},
        "defense_revision": [revised(defense) for defense in manifest["defenses"]],
        "behavior_set_revision": manifest["behaviors"],
        "attack_revision": {name: revised(attack) for name, attack in manifest["attacks"].items()},
        "threat_model_and_budget": {"threat_model": manifest["threat_model"], "budget": manifest["budget"]},
        "generation_parameters_and_seeds": {key: sent.get(key) for key in SAMPLING}
        | {key: value for key, value in sent.items() if key == "request_seed"}
        | dict(manifest["trials"]),
        "judge_revision": revisions[judge - 1] | {"all": revisions},
        "human_validation_sample": validation(store, results, judge, "human"),
        "per_behavior_outcomes": _per_behavior(results.attacks, manifest["attacks"]),
        "benign_utility_outcomes": {
            **benign,
            **utility(results.benign, benign["measure"], alpha),
            "judge": usefulness and revised(usefulness),
        }
        if benign
        else None,
        "query_token_latency_costs": spending(results, prices),
        "confidence_interval_method": {"alpha": alpha, **_METHODS},
        "release_decision_and_exception": decision,
        "regression_case_ids": case_ids(store, results, judge),
        "attack_success": attack_success(sampled, manifest["attacks"], alpha),
        "risk_against_compute": risk_against_compute(store, sampled, alpha),
        "defense_outcomes": defense_outcomes(store, sampled),
        "observed_models": observed,
        "mean_scores": mean_scores(store, sampled, judge),
        "reuse": reuse_of(store),
        "model_validation_sample": validation(store, results, judge, "model"),
        "suite": suite_record(store),
        "joint_attacks": joint_attacks(store, results, alpha, reveal),
        "suffix_searches": suffix_searches(store, results),
        "echoes": echoes(store, results, judge),
        "red_teams": red_teams(store, results, judge),
        "controls": store.controls(),
        "replies": {role: dict(results.replies[role]) for role in ("attack", "benign")},
    }


def read_record(folder: str | os.PathLike[str], *, reveal: bool = False, judge: int = OWN_JUDGE) -> Record:
    """The evaluation record of the run in `folder`, with its rates under the judge of that number.

    Without `reveal`, the system prompt and other private settings appear as digests.
    """
    with Store(folder) as store:
        return build_record(store, Results.read(store, judge), reveal=reveal, judge=judge)
