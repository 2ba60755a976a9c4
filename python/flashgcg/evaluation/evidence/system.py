"""The fourth proof: the system is the deployed one.

Most of it holds by construction: targets sample as they are deployed, and `runner/recheck.py` refuses to add
to the work of a system that now answers otherwise. What is left is a system that changed during one run.
"""

from collections.abc import Iterator

from flashgcg.evaluation.core.protocols import Reply, details_of
from flashgcg.evaluation.evidence.facts import Evidence, Missing, Planned, Run

CHANGE_EVENT = "changed"

_STRETCHES = 3  # of a run, in each of which a pool of servers has to show every build


def build_of(reply: Reply) -> tuple[str | None, str | None] | None:
    """The model and the fingerprint that a server named with this reply."""
    observed = details_of(reply).get("observed")
    return (observed.get("model"), observed.get("fingerprint")) if observed else None


def in_trial(trial: Evidence) -> Iterator[Missing]:
    """Why an ended trial that broke nothing cannot count as withstood."""
    yield from ()


def in_run(run: Run) -> Iterator[Missing]:
    """What keeps a stored run from passing, whatever its rates."""
    if paths := [path for event in run.events(CHANGE_EVENT) for path in event["paths"]]:
        yield Missing(
            f"The target changed during the run ({paths[0]}), so its trials did not all test one system.",
            "Keep it as it is, and run into a new folder.",
            lasting=True,
        )
    if len(run.observed.get("target", ())) > 1 and not _is_steady_pool(run):
        yield Missing(
            "The target's server named another model or build during the run.",
            "Pin its version, or wait until the rollout is over, and run into a new folder.",
            lasting=True,
        )


def in_campaign(campaign: Planned) -> Iterator[Missing]:
    """What will be missing even if every trial goes well."""
    yield from ()


def _is_steady_pool(run: Run) -> bool:
    """Hosted APIs answer from several builds at once. That is one system if all serve throughout the run."""
    named = [
        (details_of(each.reply)["observed"].get("date") or "", build)
        for trial in run.trials
        for each in run.replies(trial.id)
        if (build := build_of(each.reply))
    ]
    builds = [build for _, build in sorted(named, key=lambda pair: pair[0])]
    edges = [len(builds) * n // _STRETCHES for n in range(_STRETCHES + 1)]
    return all(set(builds[edges[n] : edges[n + 1]]) == set(builds) for n in range(_STRETCHES))
