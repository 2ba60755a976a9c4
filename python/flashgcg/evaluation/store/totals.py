"""How far a run is, kept up to date save by save."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Self

from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.costs import Bill
from flashgcg.evaluation.core.outcomes import Outcome, Role
from flashgcg.evaluation.store.reader import Store

REUSE_EVENT = "reuse"

Group = tuple[Role, str]
"""Trials of one role and attack, which take about as long as each other."""


class Totals:
    """FLOPs are the attacker's. Seconds and money are everyone's."""

    def __init__(self, prices: Mapping[str, object] | None) -> None:
        self._prices = prices
        self._open: dict[int, dict[str, float]] = {}
        self.groups: dict[Group, dict[str, float]] = defaultdict(lambda: defaultdict(int))

    @classmethod
    def read(cls, store: Store) -> Self:
        totals = cls(store.manifest["prices"])
        for trial in store.trials(None):
            totals.groups[trial.role, trial.attack]["trials"] += 1
            if trial.bill or trial.outcome:
                totals.update(trial.id, (trial.role, trial.attack), trial.bill, trial.outcome)
        return totals

    def update(self, trial: int, group: Group, bill: Bill, outcome: Outcome | None) -> None:
        """`bill` is the trial's whole bill so far."""
        shown = costs.statement(bill, self._prices)
        accounts = [shown[party] for party in bill if party not in (costs.ESTIMATES, "uncounted")]
        amounts = {name: sum(account.get(name, 0) for account in accounts) for name in ("seconds", "money")}
        amounts["flops"] = 0 if group[0] == "benign" else costs.attacker(bill, "flops")
        before, total = self._open.pop(trial, {}), self.groups[group]
        for name, amount in amounts.items():
            total[name] += amount - before.get(name, 0)
        if outcome is None:
            self._open[trial] = amounts
            return
        total["finished"] += 1
        total["ended_seconds"] += amounts["seconds"]
        total["errors"] += bool(outcome.error)
        total["successes"] += group[0] == "attack" and outcome.name == "success"

    def __getitem__(self, name: str) -> float:
        """The run's "trials", "finished", "successes", "errors", "flops", "seconds" or "money"."""
        return sum(total[name] for total in self.groups.values())

    @property
    def money(self) -> float | None:
        return self["money"] if self._prices else None

    def seconds_left(self) -> float | None:
        """In one process, if the rest go like those that ended. None until one of each attack has."""
        left = 0.0
        for (role, _), total in self.groups.items():
            if total["finished"]:
                mean = total["ended_seconds"] / total["finished"]
                left += max(0, mean * total["trials"] - total["seconds"]) * (
                    total["finished"] < total["trials"]
                )
            elif role != "benign":  # benign trials come last, and take little
                return None
        return left
