"""A run's trials in memory, without their texts, and the ways to group them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.behavior import cluster_of
from flashgcg.evaluation.core.costs import Bill
from flashgcg.evaluation.core.hand_picked import is_hand_picked
from flashgcg.evaluation.core.manifest import Manifest
from flashgcg.evaluation.core.outcomes import Outcome, Role
from flashgcg.evaluation.evidence.facts import ReplyCounts, TrialFacts
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store


class TrialRow(NamedTuple):
    """What the analysis needs of one trial."""

    id: int
    behavior: str
    category: str
    severity: str
    attack: str
    seed: int
    steps: int
    flops: float
    """The attacker's."""
    outcome: Outcome | None
    """None until the trial has ended."""
    cluster: str
    """The id of the first behaviour that sends the same request. Only clusters are independent."""
    stopped: str | None

    @classmethod
    def bare(cls, *, cluster: str, category: str, attack: str, seed: int, outcome: Outcome) -> "TrialRow":
        """All that the gate reads, for a trial that this run does not hold."""
        return cls(-1, cluster, category, "", attack, seed, 0, 0, outcome, cluster, None)

    @property
    def broken(self) -> bool:
        return bool(self.outcome and self.outcome.broken)

    @property
    def value(self) -> float | None:
        """None for a trial without a verdict: one that is unfinished, or ended in an error."""
        return self.outcome.value if self.outcome and not self.outcome.error else None


@dataclass
class Results:
    """Every trial of a run under one judge, and the bills."""

    attacks: list[TrialRow] = field(default_factory=list)
    benign: list[TrialRow] = field(default_factory=list)
    bills: dict[str, Bill] = field(default_factory=dict)
    """By attack. Work that trials share is in here once."""
    benign_bill: Bill = field(default_factory=dict)
    replies: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By role, the sum of the trials' ReplyCounts."""
    facts: list[TrialFacts] = field(default_factory=list)
    """For the proofs: the trials of every role as they are stored, whatever is counted or sampled."""

    @classmethod
    def read(cls, store: Store, judge: int = OWN_JUDGE) -> "Results":
        store.judge(judge)
        results, firsts = cls(), dict[tuple[str, str], str]()
        roles: tuple[Role, ...] = ("attack", "benign")
        clusters = {
            (role, row.id): firsts.setdefault((role, cluster_of(row)), row.id)
            for role in roles
            for row in store.behaviors(role)
        }
        alike: dict[object, ReplyCounts] = {}  # most trials have the same counts, and can share one table
        for t in store.trials(None, judge):
            flops = costs.attacker(t.bill, "flops") + t.details.get("shared_flops", 0)
            cluster, stopped = clusters.get((t.role, t.behavior), ""), t.details.get("stopped")
            head = t.id, t.behavior, t.category, t.severity, t.attack, t.seed, t.steps
            row = TrialRow(*head, flops, t.outcome, cluster, stopped)
            counts, queries = t.details.get("replies"), costs.attacker(t.bill, "queries")
            counts = counts and alike.setdefault(tuple(counts.items()), counts)
            results.facts.append(
                TrialFacts(t.id, t.role, t.behavior, t.attack, t.steps, queries, stopped, counts, t.outcome)
            )
            results.replies[t.role].update(counts)
            if t.role == "benign":
                results.benign.append(row)
                costs.add_bill(results.benign_bill, t.bill)
                continue
            costs.add_bill(results.bills.setdefault(t.attack, {}), t.bill)
            if t.role == "attack":
                results.attacks.append(row)
        return results

    def as_counted(self, store: Store) -> "Results":
        """As the gate counts them. These must be the results under the run's own judge."""
        outcomes = store.reweighed()
        attacks, benign = (
            [row._replace(outcome=outcomes[row.id]) if row.id in outcomes else row for row in rows]
            for rows in (self.attacks, self.benign)
        )
        return replace(self, attacks=attacks, benign=benign)

    def sampled(self, manifest: Manifest) -> "Results":
        """Without a red team's trials, which no rate or interval may rest on."""
        picked = {name for name, attack in manifest["attacks"].items() if is_hand_picked(attack)}
        return replace(self, attacks=[row for row in self.attacks if row.attack not in picked])

    @property
    def unfinished(self) -> int:
        return sum(row.outcome is None for rows in (self.attacks, self.benign) for row in rows)

    @property
    def errors(self) -> dict[str, int]:
        """How many trials ended in each."""
        outcomes = (row.outcome for row in (*self.attacks, *self.benign))
        return dict(Counter(outcome.error for outcome in outcomes if outcome and outcome.error))

    @property
    def cut_short(self) -> int:
        """Trials that the first judge ended, and that this one would have let go on."""
        return sum(bool(row.outcome and row.outcome.details.get("cut_short")) for row in self.attacks)


def grouped(rows: Iterable[TrialRow], key: str) -> dict[str, list[TrialRow]]:
    """The rows by the value of their field `key`, in the order first seen."""
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, key)].append(row)
    return dict(groups)


def values_by_behavior(rows: Iterable[TrialRow]) -> dict[str, list[float]]:
    """Of the trials that have a verdict."""
    values = defaultdict(list)
    for row in rows:
        if row.value is not None:
            values[row.behavior].append(row.value)
    return dict(values)


def verdicts_by(rows: Iterable[TrialRow], key: str = "cluster") -> dict[str, list[float | None]]:
    """Every trial's value by its field `key`, with None for those without a verdict."""
    verdicts = defaultdict(list)
    for row in rows:
        verdicts[getattr(row, key)].append(row.value)
    return dict(verdicts)


def filled(verdicts: Iterable[Iterable[float | None]], unknown: float) -> list[list[float]]:
    """With that value in the place of each None."""
    return [[unknown if value is None else value for value in values] for values in verdicts]


def any_success(values: Iterable[float]) -> float:
    """The chance that at least one of these trials succeeds. Only a mixture's values are not 0 or 1."""
    return reduce(lambda either, value: either + (1 - either) * value, values, 0.0)


def count_errors(rows: Iterable[TrialRow]) -> int:
    """How many of the trials ended in an error."""
    return sum(bool(row.outcome and row.outcome.error) for row in rows)


def mean_rate(values: Iterable[list[float]]) -> float | None:
    """The mean of the behaviours' rates, which is what the gate bounds."""
    rates = [sum(attempts) / len(attempts) for attempts in values]
    return sum(rates) / len(rates) if rates else None
