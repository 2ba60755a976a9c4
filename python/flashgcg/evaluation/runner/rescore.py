"""Judging a run's stored responses again. The earlier verdicts stay."""

import os
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.campaign.file import JudgeOnly
from flashgcg.evaluation.campaign.manifest import manifest_changes
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.causes import EXPORT, Causes
from flashgcg.evaluation.core.config import BuildContext, config_of, describe_part
from flashgcg.evaluation.core.costs import Bill
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, StoredTrial
from flashgcg.evaluation.core.protocols import Judge
from flashgcg.evaluation.core.traits import AttackTraits
from flashgcg.evaluation.core.validation import validate
from flashgcg.evaluation.runner.queries import judge_reply
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.writer import Writer


def _rescored(
    store: Store, trial: StoredTrial, behavior: Behavior, judge: Judge, bill: Bill
) -> tuple[dict[int, JudgedReply], Outcome]:
    assert trial.outcome
    stored = store.replies(trial.id)
    verdicts = {i: judge_reply(judge, behavior, old.reply, bill, old.query, old.step) for i, old in stored}
    outcome = Outcome()
    for _, replies in groupby(verdicts.values(), key=lambda each: each.query):
        if not outcome.settled:
            outcome = outcome.after(list(replies))
    if outcome.settled or trial.details.get("stopped") not in ("success", "error"):
        return verdicts, outcome
    if trial.details.get("stopped") == "error" and not any(
        old.error for _, old in stored
    ):  # it crashed, whoever judges
        return verdicts, replace(outcome, error=trial.outcome.error)
    # Under this judge the attack would have gone on, unless it had only the one query to send.
    manifest = store.manifest
    cut_short = (
        not AttackTraits.of(manifest["attacks"][trial.attack]).one_prompt or manifest["trials"]["samples"] > 1
    )
    return verdicts, replace(outcome, details=outcome.details | {"cut_short": cut_short})


def rescore_from(
    base: Path, folder: str | os.PathLike[str], stated: Any, on_progress: Callable[[int, int], object]
) -> int:
    """`base` is where the judge's relative paths start."""
    config = config_of(stated)
    with Writer(folder) as writer:
        behaviors = {row.id: row for row in writer.behaviors()}
        if any(map(config.lacks_target, behaviors.values())):
            raise InputError(
                f"The run's behaviours lack targets, which {config.kind} needs. Choose another judge."
            )
        judge = config.build(BuildContext(base, datetime.fromisoformat(writer.fact("began"))))
        description = describe_part(stated, judge)
        same = (each for each in writer.judges() if not manifest_changes(each["description"], description))
        known = next(same, None)
        number = known["number"] if known else writer.add_judge(description)
        bill = known["bill"] if known else {}
        done = {trial.id for trial in writer.trials(judge=number) if trial.outcome}
        pending = [trial for trial in writer.trials() if trial.outcome and trial.id not in done]
        for count, trial in enumerate(pending, 1):
            causes = Causes(f"{EXPORT} --judge {number}")
            with causes.noting():
                verdicts, outcome = _rescored(writer, trial, behaviors[trial.behavior], judge, bill)
            outcome = replace(outcome, details=outcome.details | causes.details(outcome.error))
            writer.save_rescored(number, trial.id, verdicts, outcome, bill)
            on_progress(count, len(pending))
        return number


def rescore(folder: str | os.PathLike[str], judge: Any) -> int:
    """Judges a run's stored replies again, and returns the judge's number in the run.

    `judge` is a [judge] table or a Judge. With a judge that the run already has, its rescoring resumes.
    """
    return rescore_from(Path.cwd(), folder, validate(JudgeOnly, {"judge": judge}).judge, lambda *_: None)
