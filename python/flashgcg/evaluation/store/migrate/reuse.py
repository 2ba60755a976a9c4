"""A run that reused another stored only counts of what changed, so its chain cannot be rebuilt."""

from collections.abc import Iterator

from flashgcg.evaluation.core.digests import Json
from flashgcg.evaluation.core.outcomes import StoredTrial
from flashgcg.evaluation.evidence.facts import Missing
from flashgcg.evaluation.evidence.proofs import stored_gap
from flashgcg.evaluation.store.migrate.run import Run

_AFRESH = "Run the campaign into a new folder, without --reuse."
_LOST = Missing("A run that this one reuses had breaks which this one does not count.", _AFRESH)
_GROWN = Missing("The sample or the gate was changed after a reused run had gone against release.", _AFRESH)
_REJUDGED = Missing(
    "A run that this one reuses was rescored or reviewed, with a result unknown here.", _AFRESH
)
_CHANGES = ("behaviors_added", "benign_added", "seeds_added", "gate_changed")


def _is_against_release(trial: StoredTrial) -> bool:
    if not trial.outcome or trial.role == "shared":
        return False
    return bool(trial.outcome.error) or trial.outcome.value != (trial.role == "benign")


def chain_gaps(run: Run) -> Iterator[Json]:
    """As stored gaps. A clean look that was too small to pass costs nothing, as today."""
    trials = list(run.trials(None))
    broken = {trial.id for trial in trials if trial.outcome and trial.outcome.value > 0}
    reuse = next(iter(run.events("reuse")), None)
    while reuse:
        if reuse["left_out_successes"] or not broken.issuperset(reuse["reopened_successes"]):
            yield stored_gap("arithmetic", _LOST)
        was_clean = not reuse["errors_retried"] and not any(map(_is_against_release, trials))
        if reuse["results_seen"] and any(reuse[change] for change in _CHANGES) and not was_clean:
            yield stored_gap("arithmetic", _GROWN)
        if reuse["rejudged"]:
            yield stored_gap("judge", _REJUDGED)
        reuse, broken = reuse["earlier"], set()  # an earlier run numbered its trials otherwise
