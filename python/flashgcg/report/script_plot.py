"""The figure of `flashgcg flops --script`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flashgcg.flops.usage import PARTS
from flashgcg.report.formatting import estimate_name, with_prefix
from flashgcg.report.parts import by_kind_of_module, priced_parts
from flashgcg.report.plots import drawing

# Okabe and Ito's, which colour-blind readers tell apart, and a grey.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#56b4e9", "#d55e00", "#cc79a7", "#bbbbbb", "#f0e442", "#000000")
_MOST_MODULES = 9


def plot_script(count: Mapping[str, Any], path: Path) -> None:
    """What launched beside each formula's price, part by part, and the modules that launched most."""
    total, estimates = count["total"], count["estimates"]
    largest = max(1, total, *estimates.values())
    scaled, prefix = with_prefix(largest)
    unit, sources = largest / scaled, ["launched", *map(estimate_name, estimates)]
    with drawing(path, 8, 6, dpi=150) as figure:
        by_part, by_module = (each.subplots() for each in figure.subfigures(2, 1, squeeze=False).flat)
        left = np.zeros(len(sources))
        for part, amounts in priced_parts(count).items():
            widths, colour = np.array(amounts, float) / unit, _COLOURS[PARTS.index(part)]
            by_part.barh(sources, widths, left=left, color=colour, label=part.replace("_", " "))
            left += widths
        if total:
            by_part.axvline(total / unit, color="black", linewidth=0.8, linestyle="--")
            by_part.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
            for at, flops in enumerate(estimates.values(), 1):
                by_part.text(max(flops, total) / unit, at, f" {flops / total - 1:+.0%}", va="center")
        by_part.set_xlim(0, 1.15 * scaled)
        modules = by_kind_of_module(count["by_module"], _MOST_MODULES)
        by_module.barh(range(len(modules)), [flops / unit for _, flops in modules], color="0.45")
        by_module.set_yticks(range(len(modules)), [name for name, _ in modules], fontsize=8, parse_math=False)
        for axes in (by_part, by_module):
            axes.invert_yaxis()
            axes.set_xlabel(f"{prefix}FLOP")
            axes.spines[["top", "right"]].set_visible(False)
        notes = [count["ended"]] * (count["ended"] != "finished") + ["some work is unknown"] * bool(
            count["unknown"]
        )
        title = f"FLOPs of {Path(count['program']).name}" + (f" ({', '.join(notes)})" if notes else "")
        by_part.set_title(title, parse_math=False)
