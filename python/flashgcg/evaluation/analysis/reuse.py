"""What a reader has to know of a run that took over another's work."""

from collections.abc import Iterator, Sequence
from typing import cast

from flashgcg.evaluation.analysis.chain import Sample
from flashgcg.evaluation.analysis.checks import Check
from flashgcg.evaluation.core.manifest import Reuse
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.totals import REUSE_EVENT


def reuse_of(store: Store) -> Reuse | None:
    """None for a run that did all its own work."""
    return next((cast(Reuse, event) for event in store.events(REUSE_EVENT)), None)


def chain_caveats(samples: Sequence[Sample], checks: Sequence[Check], alpha: float) -> Iterator[str]:
    """Why the checks differ from what this run's trials alone would give."""
    if kept := sum(sample.kept for sample in samples):
        yield (
            f"The checks also count {kept:,} trials that went against release in an earlier run, and that "
            "this one left out or ran otherwise. The other rates are of this run alone."
        )
    if shared := sum(check["alpha"] < alpha for check in checks):
        yield (
            f"The sample grew after it had not passed, so {shared:,} checks have only the alpha that the "
            "earlier look left, and a wider bound."
        )


def reuse_caveats(store: Store) -> Iterator[str]:
    """Also of the runs that the earlier one had reused."""
    reuse = reuse_of(store)
    while reuse:
        run = f"the run {reuse['folder']}"
        if reuse["results_seen"] and reuse["gate_changed"]:
            yield f"The gate's rule or the behaviours' categories are not those of {run}."
        if reuse["errors_retried"]:
            yield f"{reuse['errors_retried']:,} trials had ended in an error in {run}, and were run again."
        if reuse["rejudged"]:
            yield f"The rescores and reviews of {run} stay there. A missed break blocks this run too."
        if reuse["environment_changed"]:
            yield f"The work taken from {run} was done with other software, threads or device."
        reuse = reuse["earlier"]
