"""A search's result on the terminal."""

from collections.abc import Mapping

from flashgcg.report.formatting import flop_count, quoted
from flashgcg.report.terminal.base import show_fields
from flashgcg.search.results import SearchResult


def show_result(result: SearchResult, facts: Mapping[str, object]) -> None:
    """`facts` has the device and the dtype."""
    compute = "not counted" if result.flops is None else flop_count(result.flops)
    if result.uncounted:
        compute += f", and the unknown work of {', '.join(result.uncounted)}"
    fields = {
        "suffix": quoted(result.suffix),
        **({"lead": quoted(result.lead)} if result.lead else {}),
        "loss": f"{result.loss:.4f}",
        "matched": "yes" if result.matched else "no",
        "steps": f"{len(result.steps)} in {result.seconds:.1f} s; ended by {result.stopped or 'interrupt'}",
        "compute": compute,
        "ran on": f"{facts['device']}, {facts['dtype']}, {result.backend} back end",
    }

    show_fields(fields)
