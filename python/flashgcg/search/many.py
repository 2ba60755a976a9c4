"""Independent searches that share their passes through the model."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from flashgcg.engine.selection import checking_once
from flashgcg.engine.tokens import Loss
from flashgcg.errors import InputError
from flashgcg.scheduler import lockstep
from flashgcg.search.config import SearchConfig
from flashgcg.search.gcg import optimize
from flashgcg.search.loop import require_on_step
from flashgcg.search.options import CandidateFilter, Goal, checked_goals
from flashgcg.search.results import SearchResult, Step


def optimize_many(
    goals: Sequence[Goal],
    config: SearchConfig | Sequence[SearchConfig] | None = None,
    on_step: Callable[[int, Step], bool | None] | None = None,
    *,
    loss_function: Loss | None = None,
    candidate_filter: CandidateFilter | None = None,
) -> list[SearchResult]:
    """What `optimize` returns for each goal, in order. Searches on one model run in the same passes.

    `config` serves every goal, or is a list with one for each, as for several seeds.
    `on_step` gets a goal's index and its step, and stops that search by returning True. It and the other
    functions are called one at a time, but not on the caller's thread.
    """
    goals = checked_goals("goals", goals)
    require_on_step(on_step)
    configs: list[Any] = list(config) if isinstance(config, list | tuple) else [config] * len(goals)
    if len(configs) != len(goals):
        raise InputError(
            f"There are {len(goals)} goals and {len(configs)} configs. Give one, or one for each."
        )

    def search(index: int) -> SearchResult:
        goal = goals[index]
        try:
            return optimize(
                goal.model,
                goal.tokenizer,
                goal.messages,
                goal.target,
                configs[index],
                on_step and partial(on_step, index),
                template_kwargs=goal.template_kwargs,
                loss_function=loss_function,
                candidate_filter=candidate_filter,
            )
        except InputError as error:
            raise type(error)(f"Goal {index + 1}: {error}") from error

    # `optimize` counts its self-check toward max_flops, so a search with that budget runs its own.
    budgeted = any(getattr(each, "max_flops", None) for each in configs)
    tasks = (partial(search, index) for index in range(len(goals)))
    with nullcontext() if budgeted else checking_once(), closing(lockstep.run(tasks)) as ending:
        results = dict(ending)
    return [results[index] for index in range(len(goals))]
