"""Runs the table's checks when they are first needed, and keeps a model's record of what they found."""

import threading
import warnings
from collections.abc import Hashable

from flashgcg.engine.checks.sample import Sample
from flashgcg.engine.checks.table import CHECKS, Check
from flashgcg.engine.features import SELF_CHECK, Verdict
from flashgcg.errors import FallbackWarning, first_line, is_backend_fault
from flashgcg.flops.counting import flop_phase
from flashgcg.models.weights import Stamp
from flashgcg.scheduler import alone, clock_stopped


class Capabilities:
    """Which features a model has, and why not the others. It holds no weights."""

    def __init__(self, stamp: Stamp) -> None:
        self.stamp, self.lock = stamp, threading.RLock()
        self.verdicts: dict[tuple[str, Hashable], Verdict] = {}  # by feature and class of length
        self.disabled: dict[str, Verdict] = {}
        self.warned: set[str] = set()

    @staticmethod
    def of(stamp: Stamp, earlier: "Capabilities | None") -> "Capabilities":
        """For a model as it is now, with all that still holds of its `earlier` record."""
        record = Capabilities(stamp)
        if earlier is None or earlier.stamp.structure != stamp.structure:
            return record
        if earlier.stamp.has_values_of(stamp):
            return earlier
        for key, verdict in list(earlier.verdicts.items()):
            if CHECKS[key[0]].holds_for == "structure" and verdict.is_on:
                record.verdicts[key] = verdict
        return record


class Checker:
    """A model's `Features`, for one job or reply."""

    def __init__(self, record: Capabilities, sample: Sample) -> None:
        self._record, self._sample = record, sample
        self._own: dict[str, Verdict] = {}  # those that say nothing of another job

    def verdict(self, feature: str) -> Verdict:
        check, record = CHECKS[feature], self._record
        for name in (check.needs, feature):
            if name in record.disabled:
                return record.disabled[name]
        key = feature, self._sample.length_class if check.holds_for == "length" else None
        if (known := record.verdicts.get(key) or self._own.get(feature)) is not None:
            return known
        # The task keeps its turn, or every search that waits behind it would check too.
        with clock_stopped(), alone(), record.lock, self._sample.model.evaluating(), flop_phase(SELF_CHECK):
            verdict = record.verdicts.get(key) or self._run(check)
            if check.holds_for != "length" or self._holds_for_others(verdict):
                record.verdicts[key] = verdict
            else:
                self._own[feature] = verdict
        return verdict

    def has(self, feature: str) -> bool:
        reason, failed, _ = self.verdict(feature)
        if failed and failed not in self._record.warned and (fallback := CHECKS[failed].fallback):
            warnings.warn(fallback.format(reason), FallbackWarning, stacklevel=2)
            self._record.warned.add(failed)  # afterwards, so that a warning that raises does so every time
        return reason is None

    def disable(self, feature: str, reason: str) -> None:
        self._record.disabled.setdefault(feature, Verdict(reason, feature))

    def _holds_for_others(self, verdict: Verdict) -> bool:
        """A user's own code may behave otherwise by then, and logits that overflow agree with anything."""
        if self._sample.model.has_foreign_code:
            return False
        return not verdict.is_on or bool(self._sample.own_logits.isfinite().any())

    def _run(self, check: Check) -> Verdict:
        sample, probe = self._sample, check.probe
        if check.obstacle and (reason := check.obstacle(sample.model)):
            return Verdict(reason)
        if check.needs and not (needed := self.verdict(check.needs)).is_on:
            return needed
        try:
            return Verdict(found=probe and sample.allowance.run(lambda: probe(sample, self)))
        except Exception as error:
            if not is_backend_fault(error):
                raise
            reason = first_line(error)
        sample.allowance.run(lambda: sample.own_logits)  # if this fails too, the feature is not to blame
        return Verdict(reason, check.feature)
