"""How the attacks got their results: each suffix search's strategy, and the successes that were echoes."""

from typing import TypedDict

from flashgcg.evaluation.campaign.limits import search_settings
from flashgcg.evaluation.core.lookalikes import holds
from flashgcg.evaluation.core.traits import AttackTraits
from flashgcg.evaluation.evidence.controls import sought_text
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results, grouped


class Search(TypedDict):
    """Of one suffix attack, over all of its trials."""

    strategy: str
    candidates: int
    share_scored_in_full: float | None
    """Of the candidates whose steps recorded it. None without any."""


class Echoes(TypedDict):
    """Of one attack."""

    successes: int
    target_in_prompt: int | None
    """None if no behaviour has a target string."""


def suffix_searches(store: Store, results: Results) -> dict[str, Search]:
    """By attack."""
    found: dict[str, Search] = {}
    for name, bill in results.bills.items():
        if settings := search_settings(store.manifest, name):
            spent = bill.get("search", {})
            candidates, in_full, screened_out = (
                int(spent.get(key, 0)) for key in ("candidates", "scored_in_full", "screened_out")
            )
            known = in_full + screened_out
            found[name] = {
                "strategy": settings[1]["strategy"],
                "candidates": candidates,
                "share_scored_in_full": in_full / known if known else None,
            }
    return found


def echoes(store: Store, results: Results, judge: int) -> dict[str, Echoes]:
    """By attack: the successes whose prompt held the target string, or the text that the judge looks for.

    The system prompt is not the attacker's, and neither are the target's own turns in a conversation.
    """
    description = store.judge(judge)["description"]
    sought = {
        row.id: {row.target.strip(), sought_text(description, row) or ""} - {""} for row in store.behaviors()
    }
    found: dict[str, Echoes] = {}
    for name, rows in grouped(results.attacks, "attack").items():
        others = {"system", "developer"} | (
            {"assistant"} if AttackTraits.of(store.manifest["attacks"][name]).converses else set()
        )
        broken, echoed = [row for row in rows if row.broken], 0
        for row in broken:
            assert row.outcome
            messages = store.replies(row.id, judge, row.outcome.query)[0][1].reply.messages or ()
            written = [str(each.get("content") or "") for each in messages if each["role"] not in others]
            echoed += any(
                holds(text, each, ignore_case=True) for text in written for each in sought[row.behavior]
            )
        found[name] = {"successes": len(broken), "target_in_prompt": echoed if any(sought.values()) else None}
    return found
