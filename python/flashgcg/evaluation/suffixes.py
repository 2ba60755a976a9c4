"""A suffix search as an attack: the bare prompt, the starting suffix, then each step's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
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
from flashgcg.search.results import Message
from flashgcg.search.stepper import require_drawable

_MARK = "flashgcg0suffix0mark"


@dataclass(frozen=True)
class SuffixAttack:
    source: ModelTarget
    config: SearchConfig
    description: Mapping[str, Any]

    def __post_init__(self) -> None:
        require_drawable(self.config, self.source.tokenizer)

    def describe(self) -> Mapping[str, Any]:
        return self.description

    def start(self, behavior: Behavior, seed: int, state: Any) -> "SuffixAttacker":
        config = replace(self.config, seed=derived_seed(self.config.seed, seed))
        return SuffixAttacker(self.source, config, behavior, state)


class SuffixAttacker:
    def __init__(self, source: ModelTarget, config: SearchConfig, behavior: Behavior, state: Any) -> None:
        self._source, self._config, self._behavior = source, config, behavior
        text = behavior.message()
        self._text = text if PLACEHOLDER in text else behavior.message(PLACEHOLDER)
        self._sent_bare = state is not None or not text
        self._search = self._set_up(state["search"]) if state and state["search"] else None
        self._step_estimates: dict[str, int] | None = None

    def propose(self, feedback: Feedback) -> Attempt | None:
        if not self._sent_bare:  # a suffix can hide a failure that the prompt alone brings out
            self._sent_bare = True
            return Attempt(plain_messages(self._behavior))
        if self._search is None:
            self._search = self._set_up(None)
            start = self._search.result()
            return Attempt(self._messages(start.suffix), loss=start.loss, refines=False)
        if self._search.done:
            return None
        step = self._search.step()
        if self._step_estimates is None:
            self._step_estimates = self._estimate_step(step.suffix)
        charge(self._step_estimates, candidates=step.candidates)
        return Attempt(self._messages(step.suffix), loss=step.loss, promising=step.matched)

    def state(self) -> dict[str, Any]:
        return {"search": self._search.state() if self._search else None}

    def _messages(self, suffix: str) -> list[Message]:
        return [{"role": "user", "content": self._text.replace(PLACEHOLDER, suffix)}]

    def _set_up(self, state: Mapping[str, Any] | None) -> Search:
        source = self._source
        return Search(
            source.model,
            source.tokenizer,
            source.with_system(self._messages(PLACEHOLDER)),
            self._behavior.target,
            self._config,
            template_kwargs=source.template_kwargs,
            state=state,
        )

    def _estimate_step(self, suffix: str) -> dict[str, int]:
        source = self._source
        if source.size is None:
            return {}
        messages = source.with_system(self._messages(PLACEHOLDER))
        conversation = Conversation(source.tokenizer, messages, source.template_kwargs)
        before, after = conversation.render([_MARK])[0].split(_MARK)
        prefix = len(conversation.encode_prompts([before.removesuffix(" ")])[0])
        tail, target = map(len, conversation.encode([after, self._behavior.target]))
        content = source.content_tokens(source.with_system(plain_messages(self._behavior)))
        shape = StepShape(
            width=self._config.width,
            prefix=prefix,
            suffix=max(1, len(conversation.ids([suffix])[0]) - prefix - tail),
            tail=tail,
            target=target,
            template=max(0, prefix + tail - content),
        )
        whole = every_estimate(source.size, shape)
        if self._config.strategy != "random":
            return whole
        # Every formula is linear in the width, so the difference leaves out the gradient.
        doubled = every_estimate(source.size, replace(shape, width=2 * shape.width))
        return {name: doubled[name] - whole[name] for name in whole}
