"""A campaign's price, and how far its run is, on the terminal."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from flashgcg.report.formatting import MISSING, count, duration, flop_count, money, printable
from flashgcg.report.terminal.base import show_fields, show_table

if TYPE_CHECKING:
    from flashgcg.evaluation.analysis.status import Status
    from flashgcg.evaluation.planning.plan import Plan

_ROLES = {"attack": "{}", "shared": "{} (shared work)", "benign": "benign set"}


def _ranged(value: float | None, ends: list[float] | None, shown: Callable[[float | None], str]) -> str:
    low, high = map(shown, ends or (None, None))
    return shown(value) if low == high else f"{shown(value)} ({low} to {high})"


def show_plan(plan: "Plan") -> None:
    """A line for each attack, then the totals and the gate's outlook."""
    flops, price = partial(flop_count, digits=3), partial(money, currency=plan["currency"])
    rows = [
        (
            " ".join(filter(None, (line["system"] and f"{line['system']}:", line["attack"] or "benign set"))),
            *map(count, (line["trials"], line["steps"], line["queries"])),
            _ranged(line["flops"], line["flops_range"], flops),
            duration(line["seconds"]),
            money(line["money"], plan["currency"]),
        )
        for line in plan["lines"]
    ]
    show_table(("attack", "trials", "steps", "queries", "compute", "time", "money"), rows, range(1, 7))
    print()
    compute = _ranged(plan["flops"], plan["flops_range"], flops)
    time = _ranged(plan["seconds"], plan["seconds_range"], duration)
    show_fields(
        {
            "trials": count(plan["trials"]),
            "attacker's compute": f"{compute}, if no trial ends early",
            "time": f"{time}, measured" if plan["measured"] else duration(plan["seconds"]),
            "money": _ranged(plan["money"], plan["money_range"], price)
            if plan["currency"]
            else "add [prices] to see it",
            "gate": "can pass" if plan["gate_can_pass"] else "cannot pass",
        }
    )
    for note in plan["notes"]:
        print(printable(f"note: {note}"))


def show_status(status: "Status") -> None:
    """The totals, then a line for each attack."""
    fields = {
        "trials": f"{status['finished']:,} of {status['trials']:,} ended",
        "successes": count(status["successes"]),
        "errors": count(status["errors"]),
        "attacker's compute": flop_count(status["flops"], 3),
        "time spent": duration(status["seconds"]),
        "time left": MISSING if status["complete"] else duration(status["seconds_left"]),
        "money": money(status["money"], status["currency"]),
        "last saved": status["last_saved"],
    }
    if status["reused_trials"]:
        fields["reused"] = (
            f"{count(status['reused_trials'], 'trial')}; {flop_count(status['new_flops'], 3)} is new"
        )
    show_fields({name: text for name, text in fields.items() if text != MISSING})
    print()
    rows = [
        (
            _ROLES[group["role"]].format(group["attack"]),
            f"{group['finished']:,} of {group['trials']:,}",
            count(group["successes"]) if group["role"] == "attack" else "",
            count(group["errors"]),
            flop_count(group["flops"], 3) if group["role"] != "benign" else "",
        )
        for group in status["groups"]
    ]
    show_table(("attack", "ended", "successes", "errors", "compute"), rows, range(1, 5))
