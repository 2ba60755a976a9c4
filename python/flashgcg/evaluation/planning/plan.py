"""A campaign's price: trials, FLOPs, time and money, and whether its gate can pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

from flashgcg.evaluation.analysis.proofs import StatedProof
from flashgcg.evaluation.campaign.build import ResolvedCampaign
from flashgcg.evaluation.campaign.config import Campaign
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.planning import timing
from flashgcg.evaluation.planning.outlook import BestCase, outlook_of
from flashgcg.evaluation.planning.work import Pace, Work, Workload
from flashgcg.flops.rate import product_rate
from flashgcg.models.devices import choose_device, choose_dtype
from flashgcg.search.forecast import Luck


class Line(TypedDict):
    """One attack on one system, or its benign set where `attack` is None. None stands for unknown."""

    system: str | None
    attack: str | None
    trials: int
    steps: int | None
    queries: int | None
    flops: float | None
    index_flops: float
    """Of the token index that the attack builds, which `flops` include. 0 if it builds none."""
    seconds: float | None
    money: float | None
    flops_range: list[float] | None
    seconds_range: list[float] | None
    money_range: list[float] | None


class Plan(TypedDict):
    """The totals are over all trials, if none ends early. `flops` leaves the benign set out.

    Each range runs from short replies and lucky searches to full replies and searches that stall.
    """

    trials: int
    flops: float
    seconds: float | None
    money: float | None
    flops_range: list[float] | None
    seconds_range: list[float] | None
    money_range: list[float] | None
    currency: str | None
    measured: bool
    gate_can_pass: bool
    proofs: list[StatedProof]
    checks: list[BestCase]
    lines: list[Line]
    notes: list[str]


def _machine_rate(campaign: Campaign, workload: Workload) -> float | None:
    """FLOP/s of a large matrix product where the target would run."""
    if not workload.models:
        return None
    device = choose_device(getattr(campaign.target, "device", None) or "auto")
    stored = workload.models[0].model.config.dtype
    return product_rate(
        device, choose_dtype(getattr(campaign.target, "dtype", None) or "auto", device, stored)
    )


def _lines(system: str | None, campaign: Campaign, steps: int, rate: float | None) -> list[Line]:
    resolved = ResolvedCampaign.of(campaign)
    resolved.require_stated_targets()
    resolved.require_judgeable()
    workload, prices = Workload(resolved), campaign.prices.describe() if campaign.prices else None
    paces = timing.measure(resolved, steps) if steps else {}
    rate = None if steps else rate or _machine_rate(campaign, workload)

    def priced(attack: str | None, pace: Pace) -> tuple[Work | None, float | None, float | None]:
        """The work, and its seconds and money."""
        work = workload.of_benign(pace) if attack is None else workload.of_attack(attack, pace)
        if work is None:
            return None, None, None
        seconds = work.flops / rate if rate else None
        if steps:
            seconds = pace.seconds(work) + work.queries * pace.other_seconds_a_query
        amounts = vars(work) | {"flops": work.flops, "seconds": seconds or 0}
        return work, seconds, costs.statement({"target": amounts}, prices)["target"].get("money")

    def line(attack: str | None, behaviors: Sequence[object]) -> Line:
        pace = paces.get(attack) or Pace(seconds_a_search_flop=1 / rate if rate else 0)
        ends = [replace(pace, luck=luck, step_flops=None) for luck in (Luck.CHEAP, Luck.DEAR)]
        works, seconds, money = zip(*(priced(attack, each) for each in (pace, *ends)), strict=True)
        work, flops = works[0], [round(each.flops) if each else None for each in works]
        return {
            "system": system,
            "attack": attack,
            "trials": len(behaviors) * len(campaign.trials.seeds),
            "steps": round(work.steps) if work else None,
            "queries": round(work.queries) if work else None,
            "flops": flops[0],
            "index_flops": round(workload.index_flops(attack)) if attack else 0,
            "seconds": seconds[0],
            "money": money[0],
            "flops_range": _range(flops),
            "seconds_range": _range(seconds) if steps else None,  # a best rate bounds nothing
            "money_range": _range(money),
        }

    lines = [line(name, behaviors) for name, behaviors in workload.attacked.items()]
    return lines + ([line(None, resolved.behaviors["benign"])] if campaign.benign else [])


def plan_campaign(campaign: Campaign, *, steps: int = 0, rate: float | None = None) -> Plan:
    """With `steps`, it loads the weights and times so many of each attack. Else time is FLOPs over `rate`."""
    systems: list[tuple[str | None, Campaign]] = [*campaign.swept().items()] or [(None, campaign)]
    lines = [line for name, each in systems for line in _lines(name, each, steps, rate)]
    outlook = outlook_of(ResolvedCampaign.of(campaign))
    notes = outlook.missing_proofs() + outlook.shortfalls()
    if not outlook.is_gated:
        notes.append("The campaign sets no max_asr, so its gate decides nothing.")
    if unknown := dict.fromkeys(str(line["attack"]) for line in lines if line["flops"] is None):
        notes.append(f"The totals leave out {', '.join(unknown)}: a team's own attack cannot be priced.")
    if indexed := dict.fromkeys(str(line["attack"]) for line in lines if line["index_flops"]):
        notes.append(
            f"The totals include a token index for {', '.join(indexed)}, with which each step gains more."
        )
    seconds, money = [line["seconds"] for line in lines], [line["money"] for line in lines]
    if any(line["queries"] and not line["flops"] for line in lines):
        notes.append("An endpoint's or a function's FLOPs cannot be known, and count as 0.")
    if not steps:
        notes.append(
            "The estimate gives every reply max_new_tokens. The judge and the defences are left out."
        )
        if any(seconds) and not rate:
            notes.append(
                "The time assumes this machine's best matrix product throughout, so a run takes longer, "
                "most of all for its replies. --measure times real steps."
            )
    return {
        "trials": sum(line["trials"] for line in lines),
        "flops": sum(line["flops"] or 0 for line in lines if line["attack"] is not None),
        "seconds": _total(seconds),
        "money": _total(money),
        "flops_range": _total_range([line["flops_range"] for line in lines if line["attack"] is not None]),
        "seconds_range": _total_range([line["seconds_range"] for line in lines]),
        "money_range": _total_range([line["money_range"] for line in lines]),
        "currency": campaign.prices.currency if campaign.prices else None,
        "measured": bool(steps),
        "gate_can_pass": outlook.can_pass,
        "proofs": outlook.proofs,
        "checks": outlook.checks,
        "lines": lines,
        "notes": notes,
    }


def _total(amounts: Sequence[float | None]) -> float | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def _range(amounts: Sequence[float | None]) -> list[float] | None:
    known = [amount for amount in amounts if amount is not None]
    return [min(known), max(known)] if known else None


def _total_range(ranges: Sequence[list[float] | None]) -> list[float] | None:
    return [sum(ends) for ends in zip(*filter(None, ranges), strict=True)] or None
