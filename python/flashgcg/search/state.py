"""A search's saved state: plain JSON values, with a format version."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from flashgcg.errors import InputError
from flashgcg.search.config import SearchConfig
from flashgcg.search.layout import Layout
from flashgcg.search.results import Step

FORMAT = 1

# What decides the candidates and their bill. The other settings may change on resuming.
_FIXED_SETTINGS = ("width", "topk", "seed", "strategy", "allow_non_ascii", "count_flops")


@dataclass(frozen=True)
class Progress:
    """Replaced whole at the end of a step, so that an interrupt never leaves half of one."""

    suffix_ids: list[int]
    start: Step  # number 0: where the search began, and what setting up cost
    steps: tuple[Step, ...]
    uncounted: frozenset[str]


def identity(layout: Layout, config: SearchConfig) -> dict[str, Any]:
    def digest(*ids: list[int]) -> str:
        return hashlib.sha256(json.dumps(ids).encode()).hexdigest()

    return {
        "prompt": digest(layout.prefix, layout.tail),
        "target": digest(layout.target),
        "init": digest(layout.start),
        **{name: getattr(config, name) for name in _FIXED_SETTINGS},
    }


def dump(progress: Progress, search: dict[str, Any]) -> dict[str, Any]:
    def plain(step: Step) -> dict[str, Any]:
        return asdict(step) | {"token_losses": list(step.token_losses)}

    return {
        "format": FORMAT,
        "search": dict(search),
        "suffix_ids": list(progress.suffix_ids),
        "start": plain(progress.start),
        "steps": [plain(step) for step in progress.steps],
        "uncounted": sorted(progress.uncounted),
    }


def _step(saved: Mapping[str, Any]) -> Step:
    phases = saved["flops_by_phase"]
    return Step(
        number=int(saved["number"]),
        suffix=str(saved["suffix"]),
        loss=float(saved["loss"]),
        token_losses=tuple(map(float, saved["token_losses"])),
        matched=bool(saved["matched"]),
        candidates=int(saved["candidates"]),
        seconds=float(saved["seconds"]),
        flops=None if phases is None else int(saved["flops"]),
        flops_by_phase=None if phases is None else {str(name): int(n) for name, n in dict(phases).items()},
    )


def load(state: Any, layout: Layout, config: SearchConfig) -> Progress:
    remedy = "Pass what Search.state() returned, unchanged."
    if not isinstance(state, Mapping) or "format" not in state:
        raise InputError(f"This is not a saved search. {remedy}")
    if state["format"] != FORMAT:
        raise InputError(f"The saved search has format {state['format']!r}, not {FORMAT}. Upgrade flashgcg.")
    try:
        changed = [name for name, value in identity(layout, config).items() if state["search"][name] != value]
        ids = [int(token) for token in state["suffix_ids"]]
        progress = Progress(
            ids,
            _step(state["start"]),
            tuple(map(_step, state["steps"])),
            frozenset(map(str, state["uncounted"])),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The saved search is damaged ({error!r}). {remedy}") from error
    if changed:
        raise InputError(
            f"The saved search had another {', '.join(changed)}. Resume it as it was, or start a new search."
        )
    known = range(len(layout.conversation.tokenizer))
    if (
        len(ids) != len(layout.start)
        or not all(token in known for token in ids)
        or not layout.survivors([ids])
    ):
        raise InputError(f"The saved search is damaged: its suffix does not fit the prompt. {remedy}")
    return progress
