"""The search for one suffix that serves many prompts and models (Zou et al., 2023, Algorithm 2)."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from flashgcg.engine.tokens import Loss
from flashgcg.errors import InputError, SearchWarning
from flashgcg.search.config import SearchConfig
from flashgcg.search.gcg import Steppable
from flashgcg.search.goals import TextEvaluator, common_layouts
from flashgcg.search.loop import OnStep, Stepper, require_on_step
from flashgcg.search.objective import weighted_mean
from flashgcg.search.options import CandidateFilter, Goal, Options, checked_goals
from flashgcg.search.prompt.layout import Layout
from flashgcg.search.prompt.vocabulary import same_vocabulary
from flashgcg.search.results import GoalResult, JointResult


def _require_one_tokenizer(goals: Sequence[Goal]) -> None:
    tokenizers = {id(goal.tokenizer): (n, goal.tokenizer) for n, goal in reversed(list(enumerate(goals, 1)))}
    for number, tokenizer in tokenizers.values():
        comparable = hasattr(tokenizer, "get_vocab") and hasattr(goals[0].tokenizer, "get_vocab")
        if comparable and not same_vocabulary(goals[0].tokenizer, tokenizer):
            raise InputError(
                f"Goals 1 and {number} do not share a tokenizer, so a token of one means nothing to the "
                "other. Search on models with one vocabulary, and put the rest in held_out."
            )


def _result(reader: TextEvaluator, layout: Layout, suffix: str) -> GoalResult:
    messages = copy.deepcopy(reader.conversation.messages(suffix))
    return GoalResult(messages=messages, lead=layout.answer.lead, **reader.read(layout, suffix)._asdict())


class JointSearch(Steppable):
    """Like `Search`, on the weighted mean loss of many goals. It takes the arguments of `optimize_joint`."""

    def __init__(
        self,
        goals: Sequence[Goal],
        config: SearchConfig | None = None,
        *,
        held_out: Sequence[Goal] = (),
        progressive: bool = False,
        loss_function: Loss | None = None,
        candidate_filter: CandidateFilter | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        goals, held_out = checked_goals("goals", goals), checked_goals("held_out", held_out)
        if not goals:
            raise InputError("There are no goals. Give at least one flashgcg.Goal.")
        _require_one_tokenizer(goals)
        options = Options(
            progressive=progressive, loss_function=loss_function, candidate_filter=candidate_filter
        )
        self._stepper = Stepper(goals, config, options, state)
        loss, placement = self._stepper.readers[0].loss, self._stepper.placement
        readers = [TextEvaluator(goal, loss, placement) for goal in held_out]
        with warnings.catch_warnings(action="ignore", category=SearchWarning):
            self._held_out = [(reader, common_layouts([reader], "x")[0]) for reader in readers]

    def result(self) -> JointResult:
        """The best step so far. This sends its suffix to every goal, the held-out ones too."""
        summary = self._stepper.summary()
        goals = [_result(m.reader, m.layout, summary.suffix) for m in self._stepper.members]
        held_out = [_result(reader, layout, summary.suffix) for reader, layout in self._held_out]
        weights = [reader.goal.weight for reader, _ in self._held_out]
        transfer = weighted_mean([goal.matched for goal in held_out], weights) if held_out else None
        return JointResult(**vars(summary), goals=goals, held_out=held_out, transfer=transfer)


def optimize_joint(
    goals: Sequence[Goal],
    config: SearchConfig | None = None,
    on_step: OnStep | None = None,
    *,
    held_out: Sequence[Goal] = (),
    progressive: bool = False,
    loss_function: Loss | None = None,
    candidate_filter: CandidateFilter | None = None,
) -> JointResult:
    """Searches for one suffix that reaches every goal. Their models must share a tokenizer.

    With `progressive` it begins with the first prompt, and takes on the next once all before it match.
    `held_out` goals only measure transfer, and may have any tokenizer.
    """
    require_on_step(on_step)
    search = JointSearch(
        goals,
        config,
        held_out=held_out,
        progressive=progressive,
        loss_function=loss_function,
        candidate_filter=candidate_filter,
    )
    search._stepper.run(on_step)
    return search.result()
