"""The report of `flashgcg flops --script`, on the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from flashgcg.report.formatting import estimate_name, flop_count, printable
from flashgcg.report.parts import by_kind_of_module, priced_parts
from flashgcg.report.terminal.base import show_table

_MOST_MODULES = 12
_LEAST_GAP = 0.001  # of the total; a smaller one is not explained
_WHY = {
    "layers": "The formulas' N includes norms and biases, and they take each pass through every layer.",
    "head": "Kaplan style leaves out a tied head. Per-token formulas run the head at every position.",
    "attention": "New tokens' attention to each other. Of the published formulas only PaLM's has it.",
    "cache": "New tokens' attention to cached keys. The cached tokens themselves are priced when they ran.",
    "recomputed": "Checkpoints ran these forward passes again. No formula has them.",
    "unused": "Parameters that multiply nothing: embeddings, and experts that a token does not visit.",
    "other": "Products in modules that have no weights of their own.",
    "outside": "Products outside any module, such as a one-hot times the embeddings, and flashgcg's passes.",
}


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    show_table(header, rows, right=range(1, len(header)))


def _shares(title: str, parts: Sequence[tuple[str, int]], total: int) -> None:
    _table((title, "launched", "share"), [(name, flop_count(n), f"{n / total:.1%}") for name, n in parts])


def _why(part: str, launched: int) -> str | None:
    if part != "weight_gradients":
        return _WHY.get(part)
    if launched:
        return "Only training needs them. Otherwise freeze the weights, and they are not launched."
    return "The formulas charge for them in every backward pass, and none was launched."


def _show_estimates(count: Mapping[str, Any]) -> None:
    parts, total, estimates = priced_parts(count), count["total"], count["estimates"].values()
    rows = [[part.replace("_", " "), *map(flop_count, amounts)] for part, amounts in parts.items()]
    rows.append(["total", *map(flop_count, (total, *estimates))])
    if estimates and total:
        rows.append(["error", "", *(f"{each / total - 1:+.1%}" for each in estimates)])
    _table(("part", "launched", *map(estimate_name, count["estimates"])), rows)
    print()
    for part, (launched, *prices) in parts.items():
        if any(abs(price - launched) > _LEAST_GAP * total for price in prices) and (
            why := _why(part, launched)
        ):
            print(f"{part.replace('_', ' ')}: {why}")


def show_script(count: Mapping[str, Any]) -> None:
    total, ended = count["total"], count["ended"]
    how = {"finished": "finished", "failed": "failed", "stopped": "was stopped"}[ended]
    status = f" (exit status {count['status']})" if ended != "finished" else ""
    print(f"\n{printable(count['program'])} {how}{status}.")
    print(f"It launched {flop_count(total)} in {count['seconds']:.1f} s.")
    if total:
        rate, seconds = flop_count(count["flops_per_second"]), count["computing_seconds"]
        span = f" over the {seconds:.3g} s from its first product to its last"
        print(f"That is {rate}/s{span if seconds < count['seconds'] else ''}.")
    if count["models"]:
        tokens = ("parameters", "forward_tokens", "backward_tokens", "cached_tokens")
        _table(
            ("model", *(name.replace("_", " ") for name in tokens), "launched"),
            [
                [m["name"], *(f"{m[name]:,}" for name in tokens), flop_count(m["flops"])]
                for m in count["models"]
            ],
        )
    if total:
        _shares("module", by_kind_of_module(count["by_module"], _MOST_MODULES), total)
    if set(count["by_phase"]) - {"other"}:
        _shares("phase", sorted(count["by_nested_phase"].items()), total)
    if count["models"]:
        _show_estimates(count)
    else:
        print("\nNo language model ran, so there are no estimates.")
    if count["unknown"]:
        print(f"\nThe count leaves out any work of: {printable('; '.join(count['unknown']))}")
    if not count["counted_to_the_end"]:
        print("\nThe program was killed, so the count lacks its last seconds.")
