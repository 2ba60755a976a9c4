"""Who spent what. A bill maps each party to its amounts, and "estimates" to the attacker's estimated FLOPs.

The parties are "search" and "target" (together the attacker), "defense", "judge", "redone",
"baseline", which is the reply to unmarked data, "finishing", which brings cut-off replies to their ends,
and "self_check", the engine's test of its own kernels.
Each defence has an account of its own, "defense:NAME", and a statement has their sum.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from flashgcg.evaluation.core.protocols import Outage
from flashgcg.flops.phases import SELF_CHECK

Bill = dict[str, dict[str, float]]

ESTIMATES = "estimates"
DEFENSE = "defense:"
_ATTACKER = ("search", "target")
_UNITS_OF_PRICES = {
    "per_hour": ("seconds", 3600),
    "per_petaflop": ("flops", 1e15),
    "per_query": ("queries", 1),
    "per_million_input_tokens": ("input_tokens", 1e6),
    "per_million_output_tokens": ("output_tokens", 1e6),
}


def add(bill: Bill, party: str, amounts: Mapping[str, float]) -> None:
    """Adds `amounts` to one party's account."""
    account = bill.setdefault(party, {})
    for name, amount in amounts.items():
        account[name] = account.get(name, 0) + amount


def add_bill(total: Bill, bill: Bill) -> None:
    """Adds every account of `bill` to `total`."""
    for party, amounts in bill.items():
        add(total, party, amounts)


def attacker(bill: Bill, name: str) -> float:
    """The attacker's amount of `name`, such as "flops"."""
    return sum(bill.get(party, {}).get(name, 0) for party in _ATTACKER)


def statement(bill: Bill, prices: Mapping[str, object] | None) -> Bill:
    """The bill with the attacker's sum and, given prices, each party's money."""
    shown: Bill = {"attacker": dict.fromkeys(("flops", "seconds", "queries"), 0)}
    for party in _ATTACKER:
        add(shown, "attacker", bill.get(party, {}))
    add_bill(shown, bill)
    for party in bill:
        if party.startswith(DEFENSE):
            add(shown, "defense", bill[party])
    for party, amounts in shown.items():
        if prices and party not in (ESTIMATES, "uncounted"):
            amounts["money"] = sum(
                amounts.get(name, 0) / unit * price
                for key, (name, unit) in _UNITS_OF_PRICES.items()
                if isinstance(price := prices.get(key), int | float)
            )
    return shown


@dataclass
class _Frame:
    bill: Bill
    party: str
    by_passes: bool  # its estimates come from the passes that run, and not from `charge`
    inner: dict[str, float] = field(default_factory=lambda: {"flops": 0, "seconds": 0, SELF_CHECK: 0})
    inner_estimates: Counter[str] = field(default_factory=Counter)


_frame: ContextVar[_Frame | None] = ContextVar("frame", default=None)


@contextmanager
def billed(party: str, bill: Bill | None = None, *, by_passes: bool = False) -> Iterator[None]:
    """Measures the block. Inside another such block it shares that one's bill, and is left out of its part.

    Work that cannot be counted is tallied by name under "uncounted". With `by_passes`, which is for code
    that charges no estimates, the formulas price the tokens that go through any model inside.
    """
    from flashgcg.flops.counting import count_every_model, metered
    from flashgcg.scheduler import clock

    around = _frame.get()
    outer = around if around and (bill is None or bill is around.bill) else None
    by_passes |= outer is not None and outer.by_passes
    frame = _Frame(outer.bill if outer else {} if bill is None else bill, party, by_passes)
    token, began = _frame.set(frame), clock()
    with count_every_model() if by_passes else metered() as ledger:
        try:
            yield
        except SystemExit as error:  # a team's own part runs in here, and an exit of 0 would read as a pass
            raise Outage(
                f"The code that ran for the {party} called sys.exit, so the run is not finished. Have it "
                "return or raise instead. Every saved step is kept."
            ) from error
        finally:
            _frame.reset(token)
            checks = ledger._by_innermost_phase.get(SELF_CHECK, 0)
            whole = {
                "flops": ledger.total - checks,
                "seconds": clock() - began,
                SELF_CHECK: checks,
            }
            own = {name: whole[name] - frame.inner[name] for name in whole}
            if checked := own.pop(SELF_CHECK):
                add(frame.bill, "self_check", {"flops": checked})
            add(frame.bill, party, own)
            estimates = Counter(ledger.estimates)
            if party in _ATTACKER and (own_estimates := estimates - frame.inner_estimates):
                add(frame.bill, ESTIMATES, own_estimates)
            if outer:
                outer.inner_estimates += estimates
                outer.inner = {name: outer.inner[name] + whole[name] for name in whole}
            elif unknown := ledger.unknown:
                add(frame.bill, "uncounted", dict.fromkeys(unknown, 1))


def charge(estimates: Mapping[str, float] | None = None, **amounts: float) -> None:
    """Adds to the party being measured, if there is one. Only the attacker's work is estimated."""
    if frame := _frame.get():
        add(frame.bill, frame.party, amounts)
        if estimates and frame.party in _ATTACKER and not frame.by_passes:
            add(frame.bill, ESTIMATES, estimates)
