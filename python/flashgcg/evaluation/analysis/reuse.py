"""What a reader has to know of a run that took over another's work."""

from collections.abc import Iterator
from typing import cast

from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results
from flashgcg.evaluation.store.totals import REUSE_EVENT, Reuse


def reuse_of(store: Store) -> Reuse | None:
    """None for a run that did all its own work."""
    return next((cast(Reuse, event) for event in store.events(REUSE_EVENT)), None)


def reuse_caveats(store: Store, results: Results) -> Iterator[str]:
    """Also of the runs that the earlier one had reused."""
    reuse = reuse_of(store)
    reopened = set(reuse["reopened_successes"]) if reuse else set()
    if lost := sum(row.id in reopened and bool(row.outcome) and not row.broken for row in results.attacks):
        yield (
            f"{lost:,} trials broke the system in the run that was reused, with a prompt that this run's "
            "budget does not send. They count as they went here, though the system can be broken."
        )
    while reuse:
        yield from _changes(reuse)
        reuse = reuse["earlier"]


def _changes(reuse: Reuse) -> Iterator[str]:
    run = f"the run {reuse['folder']}"
    seen = f"after the results of {run} were seen"
    if reuse["results_seen"] and (added := reuse["behaviors_added"] + reuse["benign_added"]):
        yield (
            f"{added:,} behaviours were added {seen}. The bounds assume a set that was fixed beforehand, so "
            "adding behaviours until the gate passes makes a wrong pass likelier than alpha."
        )
    if reuse["results_seen"] and reuse["seeds_added"]:
        yield f"{reuse['seeds_added']:,} seeds were added {seen}."
    if reuse["results_seen"] and reuse["gate_changed"]:
        yield f"The gate's rule or the behaviours' categories were changed {seen}."
    if reuse["left_out"]:
        broken = reuse["left_out_successes"]
        yield f"{reuse['left_out']:,} trials were left out {seen}. {broken:,} of them had broken the system."
    if reuse["errors_retried"]:
        yield f"{reuse['errors_retried']:,} trials had ended in an error in {run}, and were run again."
    if reuse["rejudged"]:
        yield f"The rescores and reviews of {run} were not taken over. Read what they say of the judge there."
    if reuse["environment_changed"]:
        yield f"The work taken from {run} was done with other software, threads or device."
