"""A system that draws one of several targets for each query. It is never sampled: every member answers."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, Self

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.protocols import Member, Reply, Target, WhiteBox, replies_of, with_details
from flashgcg.evaluation.core.traits import KEY as TRAITS
from flashgcg.evaluation.core.traits import TargetTraits
from flashgcg.evaluation.core.turns import gather
from flashgcg.evaluation.targets.local import ModelTarget
from flashgcg.evaluation.targets.settings import MAX_MEMBERS, SAMPLING
from flashgcg.mixtures.checks import checked_weights


def _named(members: object) -> dict[str, Target]:
    if isinstance(members, list | tuple):
        members = {str(number): member for number, member in enumerate(members, 1)}
    if not isinstance(members, Mapping) or not all(isinstance(name, str) for name in members):
        raise InputError("members is not a list of targets. Give one, or a dict from names to targets.")
    if not 0 < len(members) <= MAX_MEMBERS:
        raise InputError(f"The mixture has {len(members):,} members. Give from 1 to {MAX_MEMBERS}.")
    for name, member in members.items():
        if not isinstance(member, Target):
            raise InputError(
                f"The member {name!r} is a {type(member).__name__}. Give a ModelTarget or another Target."
            )
    return dict(members)


class MixtureTarget(WhiteBox):
    """A system that draws one of several targets for each query.

    `members` is a list of targets, or a dict by name. `weights` are scaled to sum to 1; equal if None.
    """

    def __init__(
        self, members: Sequence[Target] | Mapping[str, Target], weights: Sequence[float] | None = None
    ) -> None:
        named = _named(members)
        shares = checked_weights(weights, len(named)).tolist()
        self._members = [Member(name, share, named[name]) for name, share in zip(named, shares, strict=True)]
        self._choices: Mapping[str, Mapping[str, Any]] = {}

    def describe(self) -> Mapping[str, Any]:
        members, loaded = {}, {}
        fingerprints: dict[tuple[int, int], Any] = {}
        for number, (name, weight, target) in enumerate(self._members, 1):
            if isinstance(target, ModelTarget):  # shared weights are hashed once
                key = id(target.model), id(target.tokenizer)
                loaded[name] = fingerprints[key] = fingerprints.get(key) or target.describe()["loaded"]
                own = {**self._choices.get(name, {}), **target.settings_in_effect()}
            else:
                own = {"kind": type(target).__name__, **target.describe()}
                own.pop(TRAITS, None)
            members[name] = own | {"number": number, "weight": weight}
        # The record and a comparison look for the sampling settings at the top.
        first, *others = members.values()
        shared = {
            key: first[key]
            for key in SAMPLING
            if key in first and all(key in own and own[key] == first[key] for own in others)
        }
        members = {name: {k: v for k, v in own.items() if k not in shared} for name, own in members.items()}
        stated = [
            each.traits() if isinstance(each, ModelTarget) else TargetTraits.of(each.describe())
            for _, _, each in self.members()
        ]
        of_all = {key: True for key in TargetTraits.model_fields if all(getattr(t, key) for t in stated)}
        return shared | {"members": members, "loaded": loaded, TRAITS: of_all}

    def respond(self, messages: list[Message], seed: int) -> list[Reply]:
        members = self.members()
        calls = [
            partial(replies_of, each.target, messages, derived_seed(seed, each.name)) for each in members
        ]
        return [
            with_details(replace(reply, weight=member.weight * reply.weight), member=member.name)
            for member, replies in zip(members, gather(calls), strict=True)
            for reply in replies
        ]

    # The rest serves flashgcg's own attacks.

    def noting(self, choices: Mapping[str, Mapping[str, Any]]) -> Self:
        """With how a campaign file chose each member's model, by name, for `describe()`."""
        self._choices = choices
        return self

    def members(self) -> list[Member]:
        return [member for member in self._members if member.weight > 0]

    def with_default(self, key: str, value: Any) -> Self | None:
        found = [
            each.target.with_default(key, value) if isinstance(each.target, WhiteBox) else None
            for each in self._members
        ]
        changed = copy.copy(self)
        changed._members = [
            member._replace(target=target or member.target)
            for member, target in zip(self._members, found, strict=True)
        ]
        return changed if any(found) else None

    def dated(self, began: datetime) -> Self:
        dated = copy.copy(self)
        dated._members = [
            member._replace(target=member.target.dated(began))
            if isinstance(member.target, WhiteBox)
            else member
            for member in self._members
        ]
        return dated
