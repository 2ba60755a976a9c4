"""How far a run is. It can be read while the run goes on."""

import os
from contextlib import suppress
from datetime import datetime
from typing import TypedDict

from flashgcg.evaluation.store.reader import DATABASE, Store
from flashgcg.evaluation.store.totals import REUSE_EVENT, Totals


class GroupStatus(TypedDict):
    """The trials of one attack, its shared searches, or the benign set."""

    role: str
    attack: str
    trials: int
    finished: int
    successes: int
    errors: int
    flops: float


class Status(TypedDict):
    """`flops` is all the attacker's work in the run, and `new_flops` the part that it did not take over."""

    name: str | None
    complete: bool
    trials: int
    finished: int
    successes: int
    errors: int
    flops: float
    new_flops: float
    reused_trials: int
    seconds: float
    seconds_left: float | None
    money: float | None
    currency: str | None
    last_saved: str
    groups: list[GroupStatus]


def read_status(folder: str | os.PathLike[str]) -> Status:
    """Reads no reply and no trace."""
    with Store(folder) as store:
        totals, reused, prices = Totals.read(store), store.events(REUSE_EVENT), store.manifest["prices"]
        saved = store.path.stat().st_mtime
        with suppress(OSError):  # recent steps are in the log, which goes when the run ends
            saved = max(saved, (store.folder / f"{DATABASE}-wal").stat().st_mtime)
        return {
            "name": store.manifest["name"],
            "complete": totals["finished"] == totals["trials"],
            "trials": int(totals["trials"]),
            "finished": int(totals["finished"]),
            "successes": int(totals["successes"]),
            "errors": int(totals["errors"]),
            "flops": totals["flops"],
            "new_flops": totals["flops"] - sum(event["flops"] for event in reused),
            "reused_trials": sum(event["trials"] + event["continued"] for event in reused),
            "seconds": totals["seconds"],
            "seconds_left": totals.seconds_left(),
            "money": totals.money,
            "currency": str(prices["currency"]) if prices else None,
            "last_saved": datetime.fromtimestamp(saved).astimezone().isoformat(timespec="seconds"),
            "groups": [
                {
                    "role": role,
                    "attack": attack,
                    "trials": int(total["trials"]),
                    "finished": int(total["finished"]),
                    "successes": int(total["successes"]),
                    "errors": int(total["errors"]),
                    "flops": total["flops"],
                }
                for (role, attack), total in totals.groups.items()
            ],
        }
