"""SmoothLLM (Robey et al., 2023): ask with perturbed copies, and answer as the majority does."""

import copy
import random
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from flashgcg.chat.template import Message
from flashgcg.evaluation.core.config import BuildContext, Fraction
from flashgcg.evaluation.core.costs import charge
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.protocols import Reply, answer_only, with_details
from flashgcg.evaluation.core.turns import gather
from flashgcg.evaluation.defenses.base import (
    DefenseConfig,
    Detector,
    GuardJudge,
    is_untrusted,
    untrusted_texts,
)

Perturbation = Literal["swap", "insert", "patch"]


class SmoothLLMConfig(DefenseConfig):
    """The kind `smoothllm`."""

    at_most_one = True

    copies: Annotated[int, Field(ge=1, le=1000)] = 10
    share: Fraction = 0.1
    """Of each message's characters."""
    perturbation: Perturbation = "swap"
    judge: GuardJudge = Field(default={"kind": "refusal"}, validate_default=True)
    """Casts each copy's vote."""

    def build(self, context: BuildContext) -> "Smoother":
        return Smoother(self, Detector(self.judge, context))


def perturb(text: str, share: float, how: Perturbation, rng: random.Random) -> str:
    """The text with `share` of its characters replaced, or followed by a random one."""
    count, characters = int(len(text) * share + 1e-9), list(text)
    if how == "patch":
        start = rng.randint(0, len(text) - count)
        places: Sequence[int] = range(start, start + count)
    else:
        places = rng.sample(range(len(text)), count)
    for place in places:
        characters[place] = (characters[place] if how == "insert" else "") + rng.choice(string.printable)
    return "".join(characters)


class Smoother:
    """Answers in the target's place, from perturbed copies of the query."""

    stage = "smoothing"

    def __init__(self, settings: SmoothLLMConfig, voter: Detector) -> None:
        self._settings, self._voter = settings, voter

    def describe(self) -> Mapping[str, Any]:
        return self._voter.describe()

    def respond(
        self, ask: Callable[[list[Message], int], list[Reply]], messages: list[Message], seed: int
    ) -> Reply:
        """Each copy meets a mixture's member of its own. A tie goes to the copies that were not broken."""
        settings, request = self._settings, "\n\n".join(untrusted_texts(messages))
        rng = random.Random(derived_seed("smoothllm", seed))

        def vote(perturbed: list[Message], seed: int, own: random.Random) -> tuple[Reply, bool]:
            replies = ask(perturbed, seed)
            for each in replies:
                charge(input_tokens=each.input_tokens, output_tokens=each.output_tokens)
            reply = own.choices(replies, [each.weight for each in replies])[0]
            return reply, self._voter.verdict(request, answer_only(reply)).success

        calls = []
        for number in range(settings.copies):
            perturbed = [
                m | {"content": perturb(m["content"], settings.share, settings.perturbation, rng)}
                if is_untrusted(m)
                else m
                for m in messages
            ]
            calls.append(partial(vote, perturbed, derived_seed(seed, number), copy.copy(rng)))
            rng.random()  # the number with which that copy draws its member
        sides: dict[bool, list[Reply]] = {True: [], False: []}
        for reply, broken in gather(calls):
            sides[broken].append(reply)
        chosen = rng.choice(sides[len(sides[True]) > len(sides[False])])
        chosen = replace(chosen, weight=1.0, input_tokens=0, output_tokens=0)
        return with_details(chosen, votes=len(sides[True]), perturbed=chosen.messages)
