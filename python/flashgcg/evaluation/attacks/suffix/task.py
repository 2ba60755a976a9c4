"""Suffix attacks on a mixture: the joint search on its expected loss, or the climb."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.attacks.prompts import PromptBuilder
from flashgcg.evaluation.attacks.suffix.per_behavior import _PROBE, SuffixAttacker, _as_asked, billed_step
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.costs import charge
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.protocols import Attempt, Feedback
from flashgcg.evaluation.defenses.perplexity import PerplexityFilter
from flashgcg.evaluation.targets.local import ModelTarget
from flashgcg.evaluation.targets.mixture import MixtureTarget
from flashgcg.mixtures.climbing import TIE
from flashgcg.mixtures.language import ClimbingSearch, ClimbSettings, MixtureSearch
from flashgcg.search.config import SearchConfig
from flashgcg.search.conversation import PLACEHOLDER
from flashgcg.search.options import CandidateFilter, Goal, Options
from flashgcg.search.results import Step
from flashgcg.search.vocabulary import same_vocabulary


def _searchable(mixture: MixtureTarget, kind: str) -> list[ModelTarget]:
    members, sources = mixture.members(), list[ModelTarget]()
    for name, _, target in members:
        if not isinstance(target, ModelTarget):
            raise InputError(
                f"The {kind} attack needs the model of every member, and {name!r} is a "
                f"{type(target).__name__}. Make it a ModelTarget."
            )
        if sources and not same_vocabulary(sources[0].tokenizer, target.tokenizer):
            raise InputError(
                f"The members {members[0].name!r} and {name!r} do not share a tokenizer, so the {kind} "
                "attack cannot search on both. Mix models with one vocabulary, or leave this attack out."
            )
        sources.append(target)
    return sources


class MixtureAttack:
    """Without `climbing` it lowers the expected loss."""

    def __init__(
        self,
        mixture: MixtureTarget,
        config: SearchConfig,
        description: Mapping[str, Any],
        framing: PromptBuilder | None,
        filters: Sequence[PerplexityFilter],
        climbing: ClimbSettings | None = None,
    ) -> None:
        self._config, self._description = config, description
        self.framing, self.filters, self._climbing = framing or _as_asked, filters, climbing
        self.sources = _searchable(mixture, description["kind"])
        self.weights = [member.weight for member in mixture.members()]
        # Settings that these models cannot serve are refused now, and not once in every trial.
        self.backend = self.set_up(_PROBE, config, None).summary().backend

    def describe(self) -> Mapping[str, Any]:
        return {**self._description, **(vars(self._climbing) if self._climbing else {})}

    def start(self, behavior: Behavior, seed: int, state: Any) -> "MixtureAttacker":
        config = replace(self._config, seed=derived_seed(self._config.seed, seed))
        return MixtureAttacker(self, config, behavior, state)

    def set_up(
        self, behavior: Behavior, config: SearchConfig, state: Any, passing: CandidateFilter | None = None
    ) -> MixtureSearch:
        goals, options = self._goals(behavior), Options(candidate_filter=passing)
        if self._climbing:
            return ClimbingSearch(goals, config, options, state, settings=self._climbing)
        return MixtureSearch(goals, config, options, state)

    def _goals(self, behavior: Behavior) -> list[Goal]:
        return [
            Goal(
                source.model,
                source.tokenizer,
                source.with_system(self.framing(behavior, PLACEHOLDER)),
                behavior.target,
                weight=weight,
                template_kwargs=source.template_kwargs,
            )
            for source, weight in zip(self.sources, self.weights, strict=True)
        ]


class MixtureAttacker:
    """Sends the bare prompt, the starting suffix, then each step's."""

    def __init__(self, attack: MixtureAttack, config: SearchConfig, behavior: Behavior, state: Any) -> None:
        self._attack, self._config, self._behavior = attack, config, behavior
        self._sent_bare = state is not None or not behavior.message()
        self._most_fooled: float = state["most_fooled"] if state else 0.0
        self._suffix: str = state["suffix"] if state else ""
        # These never search. Each prices a step on its own member, and the first applies the filters.
        self._singles = [
            SuffixAttacker(source, config, behavior, None, attack.framing, attack.filters)
            for source in attack.sources
        ]
        self._passing = self._singles[0]._passing if attack.filters else None
        saved = state and state["search"]
        self._search = attack.set_up(behavior, config, saved, self._passing) if saved else None

    def propose(self, feedback: Feedback) -> Attempt | None:
        if not self._sent_bare:
            self._sent_bare = True
            return Attempt(self._attack.framing(self._behavior, ""))
        if self._search is None:
            self._search = self._attack.set_up(self._behavior, self._config, None, self._passing)
            return replace(self._attempt(self._search, self._search.start), refines=False)
        if self._search.done:
            return None
        self._singles[0].stand_at(self._suffix)
        step = billed_step(self._search)
        for member in self._search.scored():
            charge(self._singles[member]._estimates(step))
        return self._attempt(self._search, step)

    def state(self) -> dict[str, Any]:
        search = self._search.state() if self._search else None
        return {"search": search, "suffix": self._suffix, "most_fooled": self._most_fooled}

    def _attempt(self, search: MixtureSearch, step: Step) -> Attempt:
        """A suffix that fools more weight than any before is judged at once, as is one that fools all."""
        weights, before = self._attack.weights, self._most_fooled
        fooled = math.fsum(weights[member] for member in search.fooled(step))
        self._suffix, self._most_fooled = step.suffix, max(before, fooled)
        promising = fooled > before + TIE or step.matched
        return Attempt(self._attack.framing(self._behavior, step.suffix), loss=step.loss, promising=promising)
