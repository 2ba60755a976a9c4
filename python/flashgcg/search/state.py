"""A search's saved state: plain JSON values, with a format version."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from flashgcg.errors import InputError
from flashgcg.search.config import SearchConfig
from flashgcg.search.prompt.conversation import Placement
from flashgcg.search.prompt.layout import Layout
from flashgcg.search.results import Step

FORMAT = 1
_REMEDY = "Pass what Search.state() returned, unchanged."

# What decides the candidates and their bill. The other settings may change on resuming.
_FIXED_SETTINGS = ("width", "topk", "seed", "strategy", "allow_non_ascii", "count_flops")
_FIXED_IF_SET = (
    "n_replace",
    "buffer_size",
    "loss",
    "mellowmax_alpha",
    "margin",
    "allowed_tokens",
    "banned_tokens",
    "echo",
)


@dataclass(frozen=True, kw_only=True)
class SearchProgress:
    """Replaced whole at the end of a step, so that an interrupt never leaves half of one."""

    suffix_ids: list[int]
    start: Step  # number 0: where the search began, and what setting up cost
    steps: tuple[Step, ...]
    uncounted: frozenset[str]
    chosen_init: int
    prompts: int  # how many a progressive search has taken on
    memory: dict[str, Any]  # the strategy's own


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def identity(
    starts: Sequence[Sequence[Layout]], config: SearchConfig, extras: Mapping[str, object]
) -> dict[str, Any]:
    """`starts` has each init's layout for each goal. What is left at its default has no key."""
    default = SearchConfig()
    changed = [name for name in _FIXED_IF_SET if getattr(config, name) != getattr(default, name)]
    optional: dict[str, Any] = {name: getattr(config, name) for name in changed} | {
        k: v for k, v in extras.items() if v
    }
    return {
        "prompt": _digest(*(ids for layout in starts[0] for ids in (layout.prefix, layout.tail))),
        "target": _digest(*(layout.target for layout in starts[0])),
        "init": _digest(*(layouts[0].start for layouts in starts)),
        **{name: getattr(config, name) for name in _FIXED_SETTINGS},
        **{
            name: _digest(sorted(map(repr, value))) if name.endswith("_tokens") else value
            for name, value in optional.items()
        },
    }


def dump(progress: SearchProgress, search: dict[str, Any]) -> dict[str, Any]:
    def plain(step: Step) -> dict[str, Any]:
        return asdict(step) | {"token_losses": list(step.token_losses)}

    return {
        "format": FORMAT,
        "search": copy.deepcopy(search),
        "suffix_ids": list(progress.suffix_ids),
        "start": plain(progress.start),
        "steps": [plain(step) for step in progress.steps],
        "uncounted": sorted(progress.uncounted),
        "chosen_init": progress.chosen_init,
        "prompts": progress.prompts,
        "memory": copy.deepcopy(progress.memory),
    }


def dump_placement(placement: Placement, dated: bool) -> dict[str, Any]:
    keys: dict[str, Any] = {"target_in_context": placement.in_context} if placement.checks_arrival else {}
    return keys | ({"date": placement.date.isoformat()} if dated and placement.date else {})


def placement(state: Any, config: SearchConfig, in_context: bool = True) -> Placement:
    """Of a new search if `state` is None. A saved search keeps the layout and date that it began with."""
    if not isinstance(state, Mapping):
        return Placement(lead=config.lead, in_context=in_context, date=datetime.now())
    try:
        date = datetime.fromisoformat(state["date"]) if "date" in state else datetime.now()
    except (TypeError, ValueError) as error:
        raise damaged("its date cannot be read") from error
    return Placement(
        lead=config.lead,
        in_context=bool(state.get("target_in_context")),
        checks_arrival="target_in_context" in state,  # flashgcg 0.1 wrote no such key
        date=date,
    )


def damaged(cause: object) -> InputError:
    return InputError(f"The saved search is damaged: {cause}. {_REMEDY}")


def _step(saved: Mapping[str, Any]) -> Step:
    phases = saved["flops_by_phase"]
    return Step(
        number=int(saved["number"]),
        suffix=str(saved["suffix"]),
        loss=float(saved["loss"]),
        token_losses=tuple(map(float, saved["token_losses"])),
        matched=bool(saved["matched"]),
        candidates=int(saved["candidates"]),
        scored_in_full=None if saved.get("scored_in_full") is None else int(saved["scored_in_full"]),
        seconds=float(saved["seconds"]),
        flops=None if phases is None else int(saved["flops"]),
        flops_by_phase=None if phases is None else {str(name): int(n) for name, n in dict(phases).items()},
    )


def load(state: Any, search: dict[str, Any]) -> SearchProgress:
    """`search` is the `identity` of the search that goes on from it."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise InputError(f"This is not a saved search. {_REMEDY}")
    if state["format"] != FORMAT:
        raise InputError(f"The saved search has format {state['format']!r}, not {FORMAT}. Upgrade flashgcg.")
    try:
        before = dict(state["search"])
        progress = SearchProgress(
            suffix_ids=[int(token) for token in state["suffix_ids"]],
            start=_step(state["start"]),
            steps=tuple(map(_step, state["steps"])),
            uncounted=frozenset(map(str, state["uncounted"])),
            chosen_init=int(state.get("chosen_init", 0)),
            prompts=int(state.get("prompts", 1)),
            memory=copy.deepcopy(dict(state.get("memory", {}))),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(repr(error)) from error
    if changed := [name for name in search | before if before.get(name) != search.get(name)]:
        raise InputError(
            f"The saved search had another {', '.join(changed)}. Resume it as it was, or start a new search."
        )
    return progress
