"""A chain of reused runs is one experiment: it keeps its breaks, and remembers each look at its results."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypedDict, cast

from flashgcg.evaluation.analysis.proofs import facts_of
from flashgcg.evaluation.core.behavior import cluster_of
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, Role
from flashgcg.evaluation.evidence.facts import Missing
from flashgcg.evaluation.evidence.proofs import PROOFS, STORED_GAP, gaps_in, lacked_by, lacking, stored_gap
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import Results, TrialRow
from flashgcg.evaluation.store.writer import Writer

_EVENT = "chain"
_NOT_SEEN_AGAIN = (
    "That was in a run which this one reuses, and a new draw does not clear it. Run without --reuse."
)
_ROLES: tuple[Role, ...] = ("attack", "benign")


class _StoredLook(TypedDict):
    """What one earlier run had tried."""

    requests: dict[Role, list[str]]
    seeds: list[int]


class _Text(TypedDict):
    """A reply, without its words."""

    length: int
    digest: str


class _Kept(TypedDict):
    """An earlier trial that counts against release, and that the new run does not hold as it was."""

    role: Role
    request: str
    behavior: str
    category: str
    attack: str
    seed: int
    value: float
    gap: dict[str, str] | None
    """Set if it ended in an error."""
    unread: list[_Text]
    """The replies behind that error. A trial that gets them again, and clears them, ends it."""


class _StoredChain(TypedDict):
    looks: list[_StoredLook]
    kept: list[_Kept]


class Look(NamedTuple):
    """The part of this run's sample that an earlier run had already shown."""

    clusters: Collection[str]
    seeds: Collection[int]


@dataclass(frozen=True)
class Sample:
    """What the gate counts of one role."""

    rows: Sequence[TrialRow]
    looks: Sequence[Look] = ()
    """Oldest first."""
    kept: int = 0
    """How many of the rows went worse in an earlier run than here, or are only there."""


def _chain_of(store: Store) -> _StoredChain:
    return cast(_StoredChain, next(iter(store.events(_EVENT)), {"looks": [], "kept": []}))


def _requests(store: Store, role: Role) -> dict[str, str]:
    """By behaviour id, a digest that stays the same from run to run as long as the prompt does."""
    return {row.id: digest(cluster_of(row)) for row in store.behaviors(role)}


def _rows(results: Results, role: Role) -> list[TrialRow]:
    return results.attacks if role == "attack" else results.benign


def _harm(role: Role, outcome: Outcome) -> tuple[float, bool]:
    """How much an outcome counts against release. Of two that count alike, the observed one weighs more."""
    return (
        1.0 if outcome.error else outcome.value if role == "attack" else 1 - outcome.value,
        not outcome.error,
    )


def sample_of(store: Store, results: Results, role: Role) -> Sample:
    """The run's trials, with what its earlier runs found."""
    chain, rows = _chain_of(store), _rows(results, role)
    if not chain["looks"]:
        return Sample(rows)
    requests, count = _requests(store, role), 0
    firsts = {requests[row.behavior]: row for row in reversed(rows)}
    counted = {(requests[row.behavior], row.behavior, row.attack, row.seed): row for row in rows}
    for kept in (each for each in chain["kept"] if each["role"] == role):
        outcome, request = Outcome(value=kept["value"]), kept["request"]
        if gap := kept["gap"]:
            outcome = lacking(outcome, gap["proof"], Missing(gap["cause"], _NOT_SEEN_AGAIN))
        key = request, kept["behavior"], kept["attack"], kept["seed"]
        if (own := counted.get(key)) and own.outcome and _harm(role, own.outcome) >= _harm(role, outcome):
            continue
        if own and gap and not kept["value"] and _wrote_again(store, own, kept["unread"]):
            continue
        first = firsts.get(request)
        counted[key] = TrialRow.bare(
            cluster=first.cluster if first else request,
            category=first.category if first else kept["category"],
            attack=kept["attack"],
            seed=kept["seed"],
            outcome=outcome,
        )
        count += 1
    looks = [
        Look({firsts[r].cluster if r in firsts else r for r in look["requests"][role]}, look["seeds"])
        for look in chain["looks"]
    ]
    return Sample(list(counted.values()), looks, count)


def _unread(old: Store, row: TrialRow) -> list[_Text]:
    """What the model wrote in a trial in error, and that was not both brought to its end and cleared."""
    trial = old.evidence(next(old.trials(None, only=row.id)), OWN_JUDGE)

    def is_unread(each: JudgedReply) -> bool:
        alone = replace(trial, replies=[each])
        return bool(each.error) or any(any(PROOFS[name].in_trial(alone)) for name in ("ending", "judge"))

    texts = (each.reply.text.strip() for each in trial.released() if is_unread(each))
    return [{"length": len(text), "digest": digest(text)} for text in texts if text]


def _wrote_again(store: Store, row: TrialRow, texts: Sequence[_Text]) -> bool:
    """A new draw would hide just those replies that were hard to judge, so it has to begin as they did."""
    new = [each.reply.text.strip() for _, each in store.replies(row.id)]
    return all(any(digest(text[: old["length"]]) == old["digest"] for text in new) for old in texts)


def _kept(old: Store, new: Store, results: Results, whole: Collection[int]) -> Iterator[_Kept]:
    for role in _ROLES:
        requests, still_asked = _requests(old, role), set(_requests(new, role).values())
        for row in _rows(results, role):
            if row.id in whole or not (outcome := row.outcome) or not _harm(role, outcome)[0]:
                continue
            is_break = role == "attack" and outcome.value > 0
            unread = _unread(old, row) if outcome.error and role == "attack" and not is_break else []
            if is_break or unread or requests[row.behavior] not in still_asked:
                yield {
                    "role": role,
                    "request": requests[row.behavior],
                    "behavior": row.behavior,
                    "category": row.category,
                    "attack": row.attack,
                    "seed": row.seed,
                    "value": outcome.value,
                    "gap": stored_gap(*lacked_by(outcome)) if outcome.error and outcome.value < 1 else None,
                    "unread": unread,
                }


def _groups(store: Store, among: Collection[str]) -> set[frozenset[str]]:
    """The requests of each category, whatever its name."""
    groups, requests = defaultdict(set), _requests(store, "attack")
    for row in store.behaviors():
        if requests[row.id] in among:
            groups[row.category].add(requests[row.id])
    return set(map(frozenset, groups.values()))


def _refits(old: Store, new: Store, kept: Sequence[_Kept]) -> Iterator[str]:
    """Changes that could fit the method to the breaks. A bound holds for every threshold at once."""
    before, after = old.manifest["gate"], new.manifest["gate"]
    if after["alpha"] > before["alpha"]:
        yield "The gate's alpha was raised"
    if (before["aggregate"], after["aggregate"]) == ("any", "attempt"):
        yield "The gate's aggregate was changed to attempt"
    common = set(_requests(old, "attack").values()) & set(_requests(new, "attack").values())
    if _groups(old, common) != _groups(new, common):
        yield "Behaviours were moved between categories"
    dropped = {
        each["category"] for each in kept if each["role"] == "attack" and each["request"] not in common
    }
    if after["categories"] and after["max_asr"] is None and dropped - after["categories"].keys():
        yield "A category was left out"


def link(old: Store, new: Writer, whole: Collection[int]) -> None:
    """Stores what the new run inherits. `whole` are the old run's trials that it took as they were."""
    chain, results = _chain_of(old), Results.read(old).as_counted(old)
    kept = [*chain["kept"], *_kept(old, new, results, whole)]
    look: _StoredLook = {
        "requests": {role: sorted(set(_requests(old, role).values())) for role in _ROLES},
        "seeds": old.manifest["trials"]["seeds"],
    }
    new.add_event(_EVENT, {"looks": [*chain["looks"], look], "kept": kept})
    gaps = [(proof, gap) for proof, gap in gaps_in(facts_of(old, results)) if gap.lasting]
    if kept or any(row.outcome and _harm("attack", row.outcome)[0] for row in results.attacks):
        remedy = "Put that back and reuse the run before the change, or run without --reuse."
        gaps += [
            ("arithmetic", Missing(f"{change} after an earlier run had shown a break.", remedy))
            for change in _refits(old, new, kept)
        ]
    for proof, gap in dict.fromkeys(gaps):
        new.add_event(STORED_GAP, stored_gap(proof, gap))
