"""Whether two manifests agree, when one may come from a release that has more keys.

A run stores which places of its manifest nobody chose: settings at their defaults, and facts that flashgcg
works out. Such a key is no difference from a manifest that lacks it. So a new key's default has to mean what
earlier releases did.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from flashgcg.evaluation.campaign.config import Campaign
from flashgcg.evaluation.campaign.privacy import without_private
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.digests import differences
from flashgcg.evaluation.core.protocols import WhiteBox
from flashgcg.evaluation.core.validation import KeyPath
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.search.config import SearchConfig

DEFAULTS_EVENT = "implied"

_BEHAVIOR_SETS = {"attack": "behaviors", "benign": "benign"}


def _chosen(table: BaseModel) -> dict[str, Any]:
    """The settings that are away from their defaults."""
    defaults = vars(SearchConfig()) if table.model_extra else {}  # only searches take extra keys
    for key, known in type(table).model_fields.items():
        defaults[key] = known.get_default(call_default_factory=True)
    return {key: value for key, value in table if key not in defaults or value != defaults[key]}


def defaulted_paths(stated: Any, described: Any, place: KeyPath) -> Iterator[KeyPath]:
    """`described` is what the manifest says at `place` of the part or table `stated`."""
    if isinstance(stated, list) and isinstance(described, list):
        for index, pair in enumerate(zip(stated, described, strict=False)):
            yield from defaulted_paths(*pair, (*place, index))
    if not isinstance(described, dict):
        return
    settings = stated.stated_settings() if isinstance(stated, WhiteBox) else stated
    if isinstance(settings, BaseModel):
        yield from _unchosen(_chosen(settings), described, place)
    elif hasattr(stated, "describe"):  # a team's own object answers for every key that it gives
        chosen = dict(stated.describe())
        if isinstance(stated, WhiteBox):
            chosen.pop("loaded", None)
        yield from _unchosen(chosen, described, place)


def _unchosen(chosen: Mapping[str, Any], described: Mapping[str, Any], place: KeyPath) -> Iterator[KeyPath]:
    for key, value in described.items():
        if key in chosen:
            yield from defaulted_paths(chosen[key], value, (*place, key))
        else:
            yield (*place, key)


@dataclass(frozen=True)
class ComparableManifest:
    """A manifest, with the paths of the keys that nobody chose."""

    manifest: Mapping[str, Any]
    defaulted: frozenset[KeyPath] = frozenset()
    behaviors: Mapping[str, Sequence[Behavior]] = field(default_factory=dict)
    """By role. Their digest changes once a release gives behaviours another field, and they do not."""

    @classmethod
    def of(cls, campaign: Campaign, manifest: Mapping[str, Any], behaviors: Any) -> "ComparableManifest":
        chosen = _chosen(campaign) | {"usefulness_judge": campaign.benign and campaign.benign.judge}
        defaulted = set(_unchosen(chosen, manifest, ()))
        for name, attack in zip(campaign.attack_names(), campaign.attacks, strict=True):
            defaulted.update(
                defaulted_paths(attack, manifest.get("attacks", {}).get(name), ("attacks", name))
            )
        return cls(manifest, frozenset(defaulted), behaviors)

    @classmethod
    def stored(cls, store: Store, judge: int = OWN_JUDGE) -> "ComparableManifest":
        defaulted = {
            tuple(place)
            for event in store.events(DEFAULTS_EVENT)
            for place in event["places"]
            if event["judge"] == (judge if place[0] == "judge" else OWN_JUDGE)
        }
        manifest = {**store.manifest, "judge": store.judge(judge)["description"]}
        behaviors = {"attack": store.behaviors("attack"), "benign": store.behaviors("benign")}
        return cls(manifest, frozenset(defaulted), behaviors)

    def with_environment(self, store: Store) -> "ComparableManifest":
        return replace(self, manifest={**self.manifest, "environment": store.fact("environment")})

    def event(self, judge: int) -> dict[str, Any]:
        return {"judge": judge, "places": sorted(self.defaulted, key=repr)}

    def shared_with(self, other: "ComparableManifest") -> dict[str, Any]:
        """The manifest without the defaulted keys that the other lacks."""

        def kept(mine: Any, theirs: Any, place: KeyPath, defaulted: bool) -> Any:
            if isinstance(mine, list) and isinstance(theirs, list) and len(mine) == len(theirs):
                return [
                    kept(a, b, (*place, i), defaulted)
                    for i, (a, b) in enumerate(zip(mine, theirs, strict=True))
                ]
            if not (isinstance(mine, Mapping) and isinstance(theirs, Mapping)):
                return mine
            unchosen = {key: defaulted or (*place, key) in self.defaulted for key in mine}
            return {
                key: kept(value, theirs.get(key), (*place, key), unchosen[key])
                for key, value in mine.items()
                if key in theirs or not unchosen[key]
            }

        manifest: dict[str, Any] = kept(self.manifest, other.manifest, (), False)
        for role, section in _BEHAVIOR_SETS.items():
            if (
                manifest.get(section)
                and (rows := self.behaviors.get(role))
                and rows == other.behaviors.get(role)
            ):
                manifest[section] = manifest[section] | {"revision": None}
        return manifest


def manifest_changes(
    first: ComparableManifest, second: ComparableManifest, reveal: bool = False
) -> list[tuple[str, Any, Any]]:
    """Each place where the two really differ, with what each has there."""
    before, after = first.shared_with(second), second.shared_with(first)
    return list(
        differences(before, after) if reveal else differences(without_private(before), without_private(after))
    )
