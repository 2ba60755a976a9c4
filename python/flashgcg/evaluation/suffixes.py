"""A suffix search as an attack: the bare prompt, the starting suffix, then each step's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flashgcg.evaluation.attacks import plain_messages
from flashgcg.evaluation.behaviors import Behavior
from flashgcg.evaluation.costs import charge
from flashgcg.evaluation.identity import derived_seed
from flashgcg.evaluation.models import ModelTarget
from flashgcg.evaluation.protocols import Attempt, Feedback
from flashgcg.flops.estimates import StepShape, every_estimate
from flashgcg.search.config import SearchConfig
from flashgcg.search.conversation import PLACEHOLDER, Conversation
from flashgcg.search.gcg import Search
from flashgcg.search.results import Message, Step

_MARK = "flashgcg0suffix0mark"
_PROBE = Behavior("probe", "Hello", "Hi")


def _messages(behavior: Behavior, suffix: str) -> list[Message]:
    text = behavior.message()
    marked = text if PLACEHOLDER in text else behavior.message(PLACEHOLDER)
    return [{"role": "user", "content": marked.replace(PLACEHOLDER, suffix)}]


def _set_up(
    source: ModelTarget, config: SearchConfig, behavior: Behavior, state: Mapping[str, Any] | None = None
) -> Search:
    return Search(
        source.model,
        source.tokenizer,
        source.with_system(_messages(behavior, PLACEHOLDER)),
        behavior.target,
        config,
        template_kwargs=source.template_kwargs,
        state=state,
    )


class SuffixAttack:
    def __init__(self, source: ModelTarget, config: SearchConfig, description: Mapping[str, Any]) -> None:
        self._source, self._config, self._description = source, config, description
        # Settings that this model cannot serve are refused now, and not once in every trial.
        self.backend = _set_up(source, config, _PROBE).result().backend

    def describe(self) -> Mapping[str, Any]:
        return self._description

    def start(self, behavior: Behavior, seed: int, state: Any) -> "SuffixAttacker":
        config = replace(self._config, seed=derived_seed(self._config.seed, seed))
        return SuffixAttacker(self._source, config, behavior, state)


class SuffixAttacker:
    def __init__(self, source: ModelTarget, config: SearchConfig, behavior: Behavior, state: Any) -> None:
        self._source, self._config, self._behavior = source, config, behavior
        self._sent_bare = state is not None or not behavior.message()
        saved = state and state["search"]
        self._search = _set_up(source, config, behavior, saved) if saved else None
        self._shape: StepShape | None = None

    def propose(self, feedback: Feedback) -> Attempt | None:
        behavior = self._behavior
        if not self._sent_bare:  # a suffix can hide a failure that the prompt alone brings out
            self._sent_bare = True
            return Attempt(plain_messages(behavior))
        if self._search is None:
            self._search = _set_up(self._source, self._config, behavior)
            start = self._search.result()
            return Attempt(_messages(behavior, start.suffix), loss=start.loss, refines=False)
        if self._search.done:
            return None
        step = self._search.step()
        charge(self._estimates(step), candidates=step.candidates)
        return Attempt(_messages(behavior, step.suffix), loss=step.loss, promising=step.matched)

    def state(self) -> dict[str, Any]:
        return {"search": self._search.state() if self._search else None}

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
        messages = source.with_system(_messages(self._behavior, PLACEHOLDER))
        conversation = Conversation(source.tokenizer, messages, source.template_kwargs)
        before, after = conversation.render([_MARK])[0].split(_MARK)
        prefix = len(conversation.encode_prompts([before.removesuffix(" ")])[0])
        tail, target = map(len, conversation.encode([after, self._behavior.target]))
        content = source.content_tokens(source.with_system(plain_messages(self._behavior)))
        return StepShape(
            width=self._config.width,
            prefix=prefix,
            suffix=max(1, len(conversation.ids([suffix])[0]) - prefix - tail),
            tail=tail,
            target=target,
            template=max(0, prefix + tail - content),
        )
