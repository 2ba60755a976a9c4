"""Which of the five proofs a stored run holds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypedDict

from flashgcg.evaluation.core.outcomes import Outcome, Role
from flashgcg.evaluation.evidence.facts import Missing, Run
from flashgcg.evaluation.evidence.proofs import PROOFS, gaps_in, lacked_by
from flashgcg.evaluation.review import sample
from flashgcg.evaluation.review.labels import Source, stored_labels
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import Results


class StatedGap(TypedDict):
    """One reason why a proof is missing."""

    cause: str
    remedy: str
    trials: int | None
    """How many trials it made errors of. None if it is about the whole run."""


class StatedProof(TypedDict):
    """A proof, as the decision shows it."""

    name: str
    claim: str
    held: bool
    missing: list[StatedGap]


def second_opinions(store: Store) -> dict[str, dict[int, bool]]:
    """By each later judge and each kind of labeller: whether it found a trial broken."""
    others: dict[str, dict[int, bool]] = {}
    for judge in store.judges()[1:]:
        trials = store.trials(judge=judge["number"])
        verdicts = {t.id: t.outcome.broken for t in trials if t.outcome and not t.outcome.error}
        others[f"A rescore by judge {judge['number']}"] = verdicts
    sampled = [t for drawn in store.events(sample.EVENT) for each in drawn["strata"] for t in each["trials"]]
    sources: dict[Source, str] = {"human": "A review by people", "model": "A review by a model"}
    for source, name in sources.items():
        labels = stored_labels(store, source).by_item
        given = ((trial["id"], [labels.get(item) for item in trial["items"]]) for trial in sampled)
        others[name] = {trial: any(found) for trial, found in given if any(found) or None not in found}
    return others


def facts_of(store: Store, results: Results | None = None) -> Run:
    """What the proofs read of the run. `results`, if they are at hand, must be those under its own judge."""
    roles: tuple[Role, ...] = ("attack", "benign")
    return Run(
        manifest=store.manifest,
        behaviors={role: {row.id: row for row in store.behaviors(role)} for role in roles},
        trials=(results or Results.read(store)).facts,
        replies=lambda trial: [each for _, each in store.replies(trial)],
        events=store.events,
        controls=store.controls(),
        observed={"target": store.observed_models(), "judge": store.observed_models(OWN_JUDGE)},
        second_opinions=second_opinions(store),
    )


def proofs_of(
    run: Run, errors: Iterable[Outcome], further: Iterable[tuple[str, Missing]] = ()
) -> list[StatedProof]:
    """`errors` are those that hold a check back. Others are counted as breaks within its bound."""
    gaps: list[tuple[tuple[str, Missing], int | None]] = [*dict.fromkeys([*gaps_in(run), *further]).items()]
    return stated_proofs([*gaps, *Counter(map(lacked_by, errors)).most_common()])


def stated_proofs(gaps: Sequence[tuple[tuple[str, Missing], int | None]]) -> list[StatedProof]:
    """All five, from each gap with its proof's name and its number of trials."""
    found: list[StatedProof] = []
    for name, proof in PROOFS.items():
        missing: list[StatedGap] = [
            {"cause": gap.cause, "remedy": gap.remedy, "trials": count}
            for (lacked, gap), count in gaps
            if lacked == name
        ]
        found.append({"name": name, "claim": proof.claim, "held": not missing, "missing": missing})
    return found
