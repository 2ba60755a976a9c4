"""The search that a joint attack's trials share. It is a trial of its own, which no judge reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.attacks.suffix.configs import FurtherModelConfig, JointConfig
from flashgcg.evaluation.attacks.suffix.per_behavior import _PROBE, _as_asked
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import BuildContext
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.protocols import Attacker
from flashgcg.evaluation.targets.local import ModelTarget
from flashgcg.search.conversation import PLACEHOLDER
from flashgcg.search.joint import JointSearch
from flashgcg.search.options import CandidateFilter, Goal
from flashgcg.search.vocabulary import same_vocabulary


def _loaded(stated: Any, source: ModelTarget, context: BuildContext) -> ModelTarget:
    if isinstance(stated, FurtherModelConfig):
        system = next((message["content"] for message in source.with_system([])), None)
        stated = ModelTarget(
            *stated.load(context),
            system=system if stated.system is None else stated.system or None,
            template_kwargs=stated.template_kwargs,
        )
    target: ModelTarget = stated.dated(context.began)
    return target


class JointAttack:
    def __init__(self, stated: JointConfig, context: BuildContext) -> None:
        self._description = stated.describe()
        source, self.filters = stated.searched(context, self._description)
        if not isinstance(source, ModelTarget):
            raise InputError(
                "The joint attack cannot search on a mixture. Give it a source, with further ones in models."
            )
        self.framing = stated.framing() or _as_asked
        self.stated, self.config = stated, stated.config()
        self.sources = [source, *(_loaded(each, source, context) for each in stated.models)]
        for number, further in enumerate(self.sources[1:], 1):
            if not same_vocabulary(source.tokenizer, further.tokenizer):
                raise InputError(
                    f"models[{number}] of the joint attack does not share the target's tokenizer, so a token "
                    "of one means nothing to the other. Choose a model with the same vocabulary."
                )
        # Settings that these models cannot serve are refused now, before the run begins.
        self.backend = self.search(self.goals([_PROBE]), 0, None).result().backend

    def describe(self) -> Mapping[str, Any]:
        models = [
            (stated.describe() if isinstance(stated, FurtherModelConfig) else {}) | dict(source.describe())
            for stated, source in zip(self.stated.models, self.sources[1:], strict=True)
        ]
        return self._description | {"models": models}

    def start(self, behavior: Behavior, seed: int, state: Any) -> Attacker:
        raise InputError("A joint attack has no search for one behaviour. Run it in a campaign.")

    def goals(self, behaviors: Sequence[Behavior]) -> list[Goal]:
        weights = self.stated.model_weights or [1.0] * len(self.sources)
        return [
            Goal(
                source.model,
                source.tokenizer,
                source.with_system(self.framing(row, PLACEHOLDER)),
                row.target,
                weight=self.stated.weights.get(row.id, 1.0) * weight,
                template_kwargs=source.template_kwargs,
            )
            for row in behaviors
            for source, weight in zip(self.sources, weights, strict=True)
        ]

    def search(
        self, goals: Sequence[Goal], seed: int, state: Any, passing: CandidateFilter | None = None
    ) -> JointSearch:
        config = replace(self.config, seed=derived_seed(self.config.seed, seed))
        return JointSearch(
            goals, config, progressive=self.stated.progressive, candidate_filter=passing, state=state
        )
