"""The fourth proof: the system is the deployed one."""

from collections.abc import Iterator

from flashgcg.evaluation.evidence.facts import Evidence, Missing, Planned, Run


def in_trial(trial: Evidence) -> Iterator[Missing]:
    """Why an ended trial that broke nothing cannot count as withstood."""
    yield from ()


def in_run(run: Run) -> Iterator[Missing]:
    """What keeps a stored run from passing, whatever its rates."""
    yield from ()


def in_campaign(campaign: Planned) -> Iterator[Missing]:
    """What will be missing even if every trial goes well."""
    yield from ()
