"""The search for one suffix on one conversation."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from flashgcg.chat.template import Message
from flashgcg.engine.tokens import Loss
from flashgcg.search.config import SearchConfig
from flashgcg.search.loop import OnStep, Stepper, require_on_step
from flashgcg.search.options import CandidateFilter, Draft, Goal, Options
from flashgcg.search.results import SearchResult, Step


class Steppable:
    _stepper: Stepper

    @property
    def done(self) -> bool:
        """True once a budget is used up or, with `early_stop`, a suffix matches."""
        return self._stepper.done

    def step(self) -> Step:
        """Takes one step, whether or not the search is done."""
        return self._stepper.step()

    def state(self) -> dict[str, Any]:
        """All that a later run needs to go on from here, as plain JSON values. It holds the suffixes."""
        return self._stepper.state()


class Search(Steppable):
    """A search that the caller steps, saves and resumes. `optimize` is the usual loop over it.

    `state` is what `state()` returned in an earlier run. The other arguments are those of `optimize`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        messages: str | Sequence[Message],
        target: str,
        config: SearchConfig | None = None,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        loss_function: Loss | None = None,
        candidate_filter: CandidateFilter | None = None,
        draft: Draft | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        goal = Goal(model, tokenizer, messages, target, template_kwargs=template_kwargs)
        options = Options(loss_function=loss_function, candidate_filter=candidate_filter, draft=draft)
        self._stepper = Stepper([goal], config, options, state)

    def result(self) -> SearchResult:
        """The best step so far, or the start if there has been none."""
        summary = self._stepper.summary()
        layout = self._stepper.members[0].layout
        messages = copy.deepcopy(layout.conversation.messages(summary.suffix))
        return SearchResult(**vars(summary), messages=messages, lead=layout.answer.lead)


def optimize(
    model: Any,
    tokenizer: Any,
    messages: str | Sequence[Message],
    target: str,
    config: SearchConfig | None = None,
    on_step: OnStep | None = None,
    *,
    template_kwargs: Mapping[str, Any] | None = None,
    loss_function: Loss | None = None,
    candidate_filter: CandidateFilter | None = None,
    draft: Draft | None = None,
) -> SearchResult:
    """Searches for a suffix that makes the model's answer start with `target`.

    `{optim_str}` marks the suffix's place in any message; without it the suffix ends the last one.
    `on_step` is called after each step, and stops the search by returning True.
    `template_kwargs` go to the chat template.
    `loss_function` maps logits [B, T, V] and the target's ids [T] to losses [B].
    `candidate_filter` maps a list of suffixes to whether each may be scored.
    `draft` turns probe sampling on.
    """
    require_on_step(on_step)
    search = Search(
        model,
        tokenizer,
        messages,
        target,
        config,
        template_kwargs=template_kwargs,
        loss_function=loss_function,
        candidate_filter=candidate_filter,
        draft=draft,
    )
    search._stepper.run(on_step)
    return search.result()
