"""How often a held-out suite has been used. Each look at its results leaks a little of it into the system."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.evaluation.campaign.sweep import INDEX, sweep_runs
from flashgcg.evaluation.core.behavior import Behavior, cluster_of
from flashgcg.evaluation.store.reader import DATABASE, Store

SUITE_EVENT = "suite"


def _runs_in(folder: Path) -> Iterator[Path]:
    """The run in the folder, and the runs and sweeps directly inside it."""
    for place in (folder, *sorted(folder.iterdir())):
        with suppress(OSError, InputError):  # a neighbour may be anything, or someone else's
            yield from (run for run in sweep_runs(place) or [place] if (run / DATABASE).is_file())


def _uses(run: Path, requests: set[str]) -> list[str]:
    """The run's own id and those that it knew of, if it was a use of mostly these requests."""
    with Store(run) as store:
        if (store.manifest.get("suite") or {}).get("kind") != "held_out":
            return []
        theirs = set(map(cluster_of, store.behaviors()))
        if 2 * len(theirs & requests) <= len(requests) or not any(trial.outcome for trial in store.trials()):
            return []
        # What that run counted was a use of its requests, which says nothing of others.
        known = store.events(SUITE_EVENT) if requests <= theirs else []
        return [store.fact("id"), *(each for event in known for each in event.get("earlier_uses", ()))]


def earlier_uses(behaviors: Sequence[Behavior], out: Path, folders: Sequence[Path]) -> list[str]:
    """The ids of held-out runs on more than half of these requests, beside `out` or in `folders`."""
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"suite.earlier_runs names {folder}, which is no folder. Correct the path.")
    own = out.resolve()
    beside = own.parent.parent if (own.parent / INDEX).is_file() else own.parent
    requests, runs, found = set(map(cluster_of, behaviors)), set[Path](), set[str]()
    for folder in (beside, *folders):
        with suppress(OSError):
            runs.update(run.resolve() for run in _runs_in(folder))
    for run in runs - {own}:
        with suppress(InputError):
            found.update(_uses(run, requests))
    return sorted(found)
