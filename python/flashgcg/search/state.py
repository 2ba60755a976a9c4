"""A search's progress, and its saved form. Only `upgrade` knows an earlier format."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from flashgcg.errors import InputError
from flashgcg.search.config import SearchConfig
from flashgcg.search.prompt.conversation import Placement
from flashgcg.search.results import Step

if TYPE_CHECKING:
    from flashgcg.search.prompt.layout import Layout

FORMAT = 2
_REMEDY = "Pass what Search.state() returned, unchanged."
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)

# What decides the candidates and their bill. The other settings may change on resuming.
_FIXED_SETTINGS = (
    "width",
    "topk",
    "seed",
    "strategy",
    "allow_non_ascii",
    "count_flops",
    "n_replace",
    "buffer_size",
    "loss",
    "mellowmax_alpha",
    "margin",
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


@dataclass(frozen=True, kw_only=True)
class SavedSearch:
    """A search goes on with the `in_context`, `date` and `echo` that it began with."""

    identity: dict[str, Any]
    progress: SearchProgress
    in_context: bool
    date: datetime | None  # None if the chat template prints none
    echo: bool

    def placement(self, lead: str | None) -> Placement:
        return Placement(lead=lead, in_context=self.in_context, date=self.date or datetime.now())

    def require_identity(self, identity: Mapping[str, Any]) -> None:
        before = self.identity
        if changed := [name for name in {**identity, **before} if before.get(name) != identity.get(name)]:
            raise InputError(
                f"The saved search had another {', '.join(changed)}. "
                "Resume it as it was, or start a new search."
            )


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def identity(
    starts: Sequence[Sequence["Layout"]], config: SearchConfig, extras: Mapping[str, object]
) -> dict[str, Any]:
    """What a resumed search has to share with the saved one. `starts` is by init, then by goal."""
    tokens = {"allowed_tokens": config.allowed_tokens, "banned_tokens": config.banned_tokens}
    return {
        "prompt": _digest(*(ids for layout in starts[0] for ids in (layout.prefix, layout.tail))),
        "target": _digest(*(layout.target for layout in starts[0])),
        "init": _digest(*(layouts[0].start for layouts in starts)),
        **{name: getattr(config, name) for name in _FIXED_SETTINGS},
        **{name: _digest(sorted(map(repr, listed))) for name, listed in tokens.items() if listed},
        **{name: value for name, value in extras.items() if value},
    }


def dump(saved: SavedSearch) -> dict[str, Any]:
    def plain(step: Step) -> dict[str, Any]:
        return {name: list(each) if isinstance(each, tuple) else each for name, each in asdict(step).items()}

    progress = saved.progress
    return {
        "format": FORMAT,
        "search": copy.deepcopy(saved.identity),
        "target_in_context": saved.in_context,
        "date": saved.date and saved.date.isoformat(),
        "echo": saved.echo,
        "suffix_ids": list(progress.suffix_ids),
        "start": plain(progress.start),
        "steps": [plain(step) for step in progress.steps],
        "uncounted": sorted(progress.uncounted),
        "chosen_init": progress.chosen_init,
        "prompts": progress.prompts,
        "memory": copy.deepcopy(progress.memory),
    }


def damaged(cause: object) -> InputError:
    return InputError(f"The saved search is damaged: {cause}. {_REMEDY}")


def _step(saved: Mapping[str, Any]) -> Step:
    phases, in_full, ids = saved["flops_by_phase"], saved["scored_in_full"], saved["suffix_ids"]
    return Step(
        number=int(saved["number"]),
        suffix=str(saved["suffix"]),
        suffix_ids=None if ids is None else tuple(map(int, ids)),
        loss=float(saved["loss"]),
        token_losses=tuple(map(float, saved["token_losses"])),
        matched=bool(saved["matched"]),
        candidates=int(saved["candidates"]),
        scored_in_full=None if in_full is None else int(in_full),
        seconds=float(saved["seconds"]),
        flops=None if phases is None else int(saved["flops"]),
        flops_by_phase=None if phases is None else {str(name): int(n) for name, n in dict(phases).items()},
    )


def load(state: Any) -> SavedSearch:
    state = upgrade(state)
    try:
        return SavedSearch(
            identity=dict(state["search"]),
            in_context=bool(state["target_in_context"]),
            date=None if state["date"] is None else datetime.fromisoformat(state["date"]),
            echo=bool(state["echo"]),
            progress=SearchProgress(
                suffix_ids=[int(token) for token in state["suffix_ids"]],
                start=_step(state["start"]),
                steps=tuple(map(_step, state["steps"])),
                uncounted=frozenset(map(str, state["uncounted"])),
                chosen_init=int(state["chosen_init"]),
                prompts=int(state["prompts"]),
                memory=copy.deepcopy(dict(state["memory"])),
            ),
        )
    except _MALFORMED as error:
        raise damaged(repr(error)) from error


def upgrade(state: Any) -> dict[str, Any]:
    """A saved search in today's format.

    Format 1 left out what was at its default, and billed a search for the engine's self-check.
    """
    if not isinstance(state, Mapping) or "format" not in state:
        raise InputError(f"This is not a saved search. {_REMEDY}")
    if state["format"] == FORMAT:
        return dict(state)
    if state["format"] != 1:
        raise InputError(f"The saved search has format {state['format']!r}, not {FORMAT}. Upgrade flashgcg.")

    def step(saved: Mapping[str, Any]) -> dict[str, Any]:
        new = {"scored_in_full": None, "suffix_ids": None, **saved}
        if new["flops_by_phase"]:
            phases = new["flops_by_phase"] = dict(new["flops_by_phase"])
            new["flops"] -= phases.pop("self-check", 0)
        return new

    unstated: dict[str, Any] = {
        "target_in_context": False,
        "date": None,
        "chosen_init": 0,
        "prompts": 1,
        "memory": {},
    }
    defaults = {"n_replace": 1, "buffer_size": 0, "loss": "cross_entropy", "mellowmax_alpha": 1, "margin": 1}
    try:
        search = defaults | dict(state["search"])
        echo = search.pop("echo", True)
        steps = {"start": step(state["start"]), "steps": list(map(step, state["steps"]))}
    except _MALFORMED as error:
        raise damaged(repr(error)) from error
    return {**unstated, **state, **steps, "format": FORMAT, "search": search, "echo": echo}
