"""What a trial has spent so far: its bill, and its running totals by step."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.costs import Bill, billed, charge
from flashgcg.evaluation.core.digests import as_json
from flashgcg.evaluation.core.history import History, HistoryWriter
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, TrialCheckpoint


@dataclass
class Tally:
    """It is saved with the trial's state, and makes the trial's checkpoints."""

    trial: int
    bill: Bill
    traces: dict[str, list[float]]
    resumed: bool
    """True from a resume until the end of its first step."""
    _histories: HistoryWriter = field(default_factory=HistoryWriter)

    @classmethod
    def of(cls, trial: int, state: str | None) -> tuple[Self, dict[str, Any]]:
        """From a saved state, with the rest of that state."""
        saved = json.loads(state) if state else {}
        return cls(trial, saved.pop("bill", {}), saved.pop("traces", {}), state is not None), saved

    @property
    def steps(self) -> int:
        return max(0, len(self.traces.get("flops", ())) - 1)

    @contextmanager
    def setting_up(self, by_passes: bool = False) -> Iterator[None]:
        """The attacker pays for setting up once. After a resume it is work redone."""
        with billed("redone" if self.resumed else "search", self.bill, by_passes=by_passes):
            if self.resumed:
                charge(resumes=1)
            yield

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Some of the first step after a resume may have run before the kill, and left no count."""
        before = costs.attacker(self.bill, "flops")
        yield
        if self.resumed:
            self.resumed, lost = False, costs.attacker(self.bill, "flops") - before
            costs.add(self.bill, "redone", {"lost_flops_at_most": lost})

    def trace(self, step: int, loss: float | None = None) -> None:
        values = {name: costs.attacker(self.bill, name) for name in ("flops", "seconds", "queries")}
        values |= self.bill.get(costs.ESTIMATES, {}) | ({} if loss is None else {"loss": float(loss)})
        for name, value in values.items():
            trace = self.traces.setdefault(name, [])
            trace += [math.nan if name == "loss" else 0] * (step + 1 - len(trace))
            trace[step] = value

    def saved(self, state: Mapping[str, Any], replies: Sequence[JudgedReply] = ()) -> TrialCheckpoint:
        """The checkpoint of a trial that goes on from `state`."""
        traces = {name: History(trace) for name, trace in self.traces.items()}
        rest, patches = self._histories.split({**state, "bill": self.bill, "traces": traces})
        return self._checkpoint(
            replies, state=as_json(rest, "The attack's state"), patches=json.dumps(patches)
        )

    def ended(
        self,
        outcome: Outcome,
        details: dict[str, Any],
        replies: Sequence[JudgedReply] = (),
        last: TrialCheckpoint | None = None,
    ) -> TrialCheckpoint:
        """`last` has the state from which the trial could go on under a larger budget."""
        state = {"state": last.state, "patches": last.patches} if last else {}
        return self._checkpoint(replies, outcome=outcome, traces=self.traces, details=details, **state)

    def _checkpoint(self, replies: Sequence[JudgedReply], **fields: Any) -> TrialCheckpoint:
        bill = {party: dict(amounts) for party, amounts in self.bill.items()}
        loss = self.traces.get("loss", [None])[-1]
        return TrialCheckpoint(
            trial=self.trial, steps=self.steps, bill=bill, replies=replies, loss=loss, **fields
        )
