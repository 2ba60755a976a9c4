"""A program's count, arranged for its table and its plot alike."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from flashgcg.flops.usage import PARTS


def priced_parts(count: Mapping[str, Any]) -> dict[str, list[int]]:
    """For each part that has any FLOPs: what launched, then each formula's price."""
    launched = {part: count["by_part"].get(part, 0) for part in PARTS}
    rows = {
        part: [flops, *(flops + count["gaps"][name].get(part, 0) for name in count["estimates"])]
        for part, flops in launched.items()
    }
    return {part: amounts for part, amounts in rows.items() if any(amounts)}


def by_kind_of_module(by_module: Mapping[str, int], most: int) -> list[tuple[str, int]]:
    """The largest first, with a star for the numbers of layers and experts, and the rest in one row."""
    sums: Counter[str] = Counter()
    for name, flops in by_module.items():
        sums[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name) or "(in no module)"] += flops
    rows = (+sums).most_common()
    if len(rows) <= most:
        return rows
    return [
        *rows[: most - 1],
        (f"({len(rows) - most + 1} more)", sum(flops for _, flops in rows[most - 1 :])),
    ]
