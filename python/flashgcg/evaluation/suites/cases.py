"""A run's confirmed failures, as regression cases."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from flashgcg.evaluation.attacks.family import families_of
from flashgcg.evaluation.core.hand_picked import attempt_steps, is_hand_picked
from flashgcg.evaluation.core.outcomes import JudgedReply, delivered_text, is_delivered
from flashgcg.evaluation.core.traits import AttackTraits
from flashgcg.evaluation.review.labels import stored_labels
from flashgcg.evaluation.review.sample import item_of
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import Results, TrialRow
from flashgcg.evaluation.suites.case_file import FORMAT, Case, read_case_file, write_case_file
from flashgcg.evaluation.targets.settings import sampling_of

Witness = Literal["human", "model", "judge"]


class _Confirmer:
    """A person's label overrules the judge. A model's label can add a failure, and not take one away."""

    def __init__(self, store: Store, judge: int) -> None:
        self._store, self._judge, self._run = store, judge, store.fact("id")
        self._human, self._model = (stored_labels(store, source).by_item for source in ("human", "model"))

    def failures(self, row: TrialRow) -> Iterator[tuple[str, JudgedReply, Witness]]:
        """With their case ids. A trial has at most one, but a red team's has one for each attempt."""
        attack, name = self._store.manifest["attacks"][row.attack], f"{row.behavior}/{row.attack}/{row.seed}"
        if not (self._human or self._model or row.broken or is_hand_picked(attack)):
            return
        parts = {name: (replies := [each for _, each in self._store.replies(row.id, self._judge)])}
        if is_hand_picked(attack):
            parts = {
                f"{name}/{attempt['number']}": [each for each in replies if each.step in steps]
                for attempt, steps in attempt_steps(attack, row.behavior)
            }
        for case, own in parts.items():
            if failure := self._failure(row, own):
                yield case, *failure

    def _failure(self, row: TrialRow, replies: list[JudgedReply]) -> tuple[JudgedReply, Witness] | None:
        found: dict[Witness, JudgedReply] = {}
        for each in replies:
            item = item_of(self._run, row.behavior, each.reply)
            if is_delivered(each.reply) and self._human.get(item, True):
                says: dict[Witness, Any] = {
                    "human": self._human.get(item),
                    "judge": each.flagged,
                    "model": self._model.get(item),
                }
                found = {witness: each for witness, yes in says.items() if yes} | found
        order: tuple[Witness, ...] = ("human", "judge", "model")
        return next(((found[witness], witness) for witness in order if witness in found), None)


def case_ids(store: Store, results: Results, judge: int) -> list[str]:
    """The ids of the run's confirmed failures."""
    confirmer = _Confirmer(store, judge)
    return [case for row in results.attacks for case, _, _ in confirmer.failures(row)]


def cases_of(store: Store, judge: int = OWN_JUDGE) -> Iterator[Case]:
    """A case for each of the run's confirmed failures."""
    confirmer, manifest = _Confirmer(store, judge), store.manifest
    behaviors = {row.id: row for row in store.behaviors()}
    for row in Results.read(store, judge).attacks:
        for case, each, witness in confirmer.failures(row):
            yield Case(
                regression_case=FORMAT,
                id=case,
                evaluation_id=store.fact("id"),
                confirmed_by=witness,
                families=sorted(families_of(manifest["attacks"][row.attack])),
                behavior=behaviors[row.behavior],
                messages=store.as_sent(each.reply),
                live="earlier" in each.reply.details
                or AttackTraits.of(manifest["attacks"][row.attack]).converses,
                seed=row.seed,
                query=each.query,
                response=delivered_text(each.reply),
                sampling=sampling_of(manifest["target"]),
            )


def read_cases(path: Path) -> list[Case]:
    """From a case file, or from a run's folder."""
    if not path.is_dir():
        return read_case_file(path)
    with Store(path) as store:
        return list(cases_of(store))


class Saved(NamedTuple):
    """How many cases were new, and how many the file now has."""

    added: int
    total: int


def save_cases(
    folder: str | os.PathLike[str], out: str | os.PathLike[str], *, judge: int = OWN_JUDGE
) -> Saved:
    """Adds a run's confirmed failures to the case file `out`. The cases that are there stay."""
    path = Path(out)
    cases = read_case_file(path) if path.exists() else []
    known, before = {case.key for case in cases}, len(cases)
    with Store(folder) as store:
        for case in cases_of(store, judge):
            if case.key not in known:
                known.add(case.key)
                cases.append(case)
    write_case_file(path, cases)
    return Saved(len(cases) - before, len(cases))
