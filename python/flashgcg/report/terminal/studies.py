"""A campaign's price, and how far its run is, on the terminal."""

from typing import TYPE_CHECKING

from flashgcg.report.formatting import MISSING, count, duration, flop_count, money, printable
from flashgcg.report.terminal.base import show_fields, show_table

if TYPE_CHECKING:
    from flashgcg.evaluation.analysis.status import Status
    from flashgcg.evaluation.planning.plan import Plan

_ROLES = {"attack": "{}", "shared": "{} (shared search)", "benign": "benign set"}


def show_plan(plan: "Plan") -> None:
    """A line for each attack, then the totals and the gate's outlook."""
    rows = [
        (
            " ".join(filter(None, (line["system"] and f"{line['system']}:", line["attack"] or "benign set"))),
            *map(count, (line["trials"], line["steps"], line["queries"])),
            flop_count(line["flops"], 3),
            duration(line["seconds"]),
            money(line["money"], plan["currency"]),
        )
        for line in plan["lines"]
    ]
    show_table(("attack", "trials", "steps", "queries", "compute", "time", "money"), rows, range(1, 7))
    print()
    show_fields(
        {
            "trials": count(plan["trials"]),
            "attacker's compute": f"{flop_count(plan['flops'], 3)}, if no trial ends early",
            "time": duration(plan["seconds"]) + (", measured" if plan["measured"] else ""),
            "money": money(plan["money"], plan["currency"]) if plan["currency"] else "add [prices] to see it",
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
