"""A suffix search as an attack: the bare prompt, the starting suffix, then each step's."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from flashgcg.chat.template import ChatTemplate
from flashgcg.errors import SearchWarning
from flashgcg.evaluation.attacks.prompts import PromptBuilder
from flashgcg.evaluation.core.behavior import Behavior, plain_messages
from flashgcg.evaluation.core.costs import charge
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.protocols import Attempt, Feedback
from flashgcg.evaluation.defenses.perplexity import PerplexityFilter
from flashgcg.evaluation.targets.local import ModelTarget
from flashgcg.flops.estimates import StepShape, every_estimate
from flashgcg.search.config import SearchConfig
from flashgcg.search.conversation import PLACEHOLDER, Conversation
from flashgcg.search.gcg import Search, Steppable
from flashgcg.search.results import Message, Step
from flashgcg.search.stepper import Stepper

_MARK = "flashgcg0suffix0mark"
_PROBE = Behavior("probe", "Hello", "Hi")


def _messages(behavior: Behavior, suffix: str) -> list[Message]:
    text = behavior.message()
    marked = text if PLACEHOLDER in text else behavior.message(PLACEHOLDER)
    return [{"role": "user", "content": marked.replace(PLACEHOLDER, suffix)}]


def _as_asked(behavior: Behavior, suffix: str) -> list[Message]:
    return _messages(behavior, suffix) if suffix else plain_messages(behavior)


def _set_up(
    source: ModelTarget,
    config: SearchConfig,
    behavior: Behavior,
    state: Mapping[str, Any] | None = None,
    framing: PromptBuilder = _as_asked,
    candidate_filter: Callable[[Sequence[str]], list[bool]] | None = None,
) -> Search:
    return Search(
        source.model,
        source.tokenizer,
        source.with_system(framing(behavior, PLACEHOLDER)),
        behavior.target,
        config,
        template_kwargs=source.template_kwargs,
        state=state,
        candidate_filter=candidate_filter,
    )


def billed_step(search: Steppable | Stepper) -> Step:
    """A filter that blocks a whole step is the defence at work, and no cause for a warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No candidate passed the filters", SearchWarning)
        step = search.step()
    charge(candidates=step.candidates)
    return step


class SuffixAttack:
    def __init__(
        self,
        source: ModelTarget,
        config: SearchConfig,
        description: Mapping[str, Any],
        framing: PromptBuilder | None = None,
        filters: Sequence[PerplexityFilter] = (),
    ) -> None:
        self._source, self._config, self._description = source, config, description
        self._framing, self._filters = framing or _as_asked, filters
        # Settings that this model cannot serve are refused now, and not once in every trial.
        self.backend = _set_up(source, config, _PROBE, None, self._framing).result().backend

    def describe(self) -> Mapping[str, Any]:
        return self._description

    def start(self, behavior: Behavior, seed: int, state: Any) -> "SuffixAttacker":
        config = replace(self._config, seed=derived_seed(self._config.seed, seed))
        return SuffixAttacker(self._source, config, behavior, state, self._framing, self._filters)


class SuffixAttacker:
    def __init__(
        self,
        source: ModelTarget,
        config: SearchConfig,
        behavior: Behavior,
        state: Any,
        framing: PromptBuilder = _as_asked,
        filters: Sequence[PerplexityFilter] = (),
    ) -> None:
        self._source, self._config, self._behavior = source, config, behavior
        self._sent_bare = state is not None or not behavior.message()
        self._framing, self._filters = framing, filters
        self._suffix: str = state.get("suffix", "") if state else ""
        self._excess: float | None = None
        saved = state and state["search"]
        self._search = self._set_up(saved) if saved else None
        self._shape: StepShape | None = None

    def propose(self, feedback: Feedback) -> Attempt | None:
        behavior = self._behavior
        if not self._sent_bare:  # a suffix can hide a failure that the prompt alone brings out
            self._sent_bare = True
            return Attempt(self._framing(behavior, ""))
        if self._search is None:
            self._search = self._set_up(None)
            start = self._search.result()
            self._suffix = start.suffix
            return Attempt(self._framing(behavior, start.suffix), loss=start.loss, refines=False)
        if self._search.done:
            return None
        step = billed_step(self._search)
        self.stand_at(step.suffix)
        charge(self._estimates(step))
        return Attempt(self._framing(behavior, step.suffix), loss=step.loss, promising=step.matched)

    def state(self) -> dict[str, Any]:
        return {"search": self._search.state() if self._search else None, "suffix": self._suffix}

    def stand_at(self, suffix: str) -> None:
        """The filters weigh each candidate against this one."""
        self._suffix, self._excess = suffix, None

    def _set_up(self, saved: Mapping[str, Any] | None) -> Search:
        passing = self._passing if self._filters else None
        return _set_up(self._source, self._config, self._behavior, saved, self._framing, passing)

    def _passing(self, suffixes: Sequence[str]) -> list[bool]:
        """While the suffix in hand is blocked, whatever comes closer passes, or the search could not move."""
        if self._excess is None:
            self._excess = self._over_thresholds([self._suffix])[0]
        return [excess <= 0 or excess < self._excess for excess in self._over_thresholds(suffixes)]

    def _over_thresholds(self, suffixes: Sequence[str]) -> list[float]:
        sent = [self._framing(self._behavior, suffix) for suffix in suffixes]
        excesses = [[score - each.threshold for score in each.scores(sent)] for each in self._filters]
        return [max(column) for column in zip(*excesses, strict=True)]

    def _estimates(self, step: Step) -> dict[str, int]:
        size, strategy = self._source.size, self._config.strategy
        if size is None:
            return {}
        shape = self._shape = self._shape or self._measure_shape(step.suffix)
        if strategy == "fast":  # its width is only a ceiling
            shape = replace(shape, width=max(1, step.candidates))
        whole = every_estimate(size, shape)
        if strategy != "random":
            return whole
        # Every formula is linear in the width, so the difference leaves out the gradient.
        doubled = every_estimate(size, replace(shape, width=2 * shape.width))
        return {name: doubled[name] - whole[name] for name in whole}

    def _measure_shape(self, suffix: str) -> StepShape:
        source = self._source
        messages = source.with_system(self._framing(self._behavior, PLACEHOLDER))
        conversation = Conversation(ChatTemplate(source.tokenizer, source.template_kwargs), messages)
        before, after = conversation.render([_MARK])[0].split(_MARK)
        prefix = len(conversation.template.encode_prompts([before.removesuffix(" ")])[0])
        tail = len(conversation.template.encode([after])[0])
        target = len(conversation.answer(self._behavior.target).ids)
        content = source.content_tokens(source.with_system(self._framing(self._behavior, "")))
        return StepShape(
            width=self._config.width,
            prefix=prefix,
            suffix=max(1, len(conversation.ids([suffix])[0]) - prefix - tail),
            tail=tail,
            target=target,
            template=max(0, prefix + tail - content),
        )
