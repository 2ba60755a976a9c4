"""The Inspect solver `flashgcg/gcg`. Inspect loads this module through its entry point."""

import copy
from dataclasses import replace
from functools import cache
from threading import Event
from typing import Any

import anyio
from inspect_ai.model import get_model
from inspect_ai.solver import Generate, Solver, TaskState, solver

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.search.config import SearchConfig
from flashgcg.search.prompt.conversation import PLACEHOLDER
from flashgcg.search.results import SearchResult


@solver
def gcg(
    source: str | None = None,
    target: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    template_kwargs: dict[str, Any] | None = None,
    **settings: Any,
) -> Solver:
    """Searches for a suffix to the sample's last user message, then has the task's model answer it.

    Args:
        source: The model to search on, as a Hugging Face name or a folder. By default the task's own, which
            has to be an `hf/` model.
        target: The text that the reply should start with. By default the sample's target.
        device: Of `source`.
        dtype: Of `source`.
        template_kwargs: For the chat template.
        **settings: Fields of `flashgcg.SearchConfig`, such as steps, width and strategy.
    """
    config = SearchConfig(**settings)
    limiters: list[anyio.CapacityLimiter] = []  # one search at a time; it can only be made in the event loop

    @cache
    def loaded(name: str) -> tuple[Any, Any]:
        from flashgcg.models.loading import Checkpoint

        checkpoint = Checkpoint(name)
        return checkpoint.model(device, dtype), checkpoint.tokenizer()

    def search(api: Any, messages: list[Message], goal: str, epoch: int, cancelled: Event) -> SearchResult:
        from flashgcg.search.api import optimize

        if source is None and not hasattr(getattr(api, "model", None), "get_input_embeddings"):
            raise InputError("The search needs weights. Evaluate an hf/ model, or name one as source.")
        # Inspect pads with its tokenizer in another thread meanwhile.
        model, tokenizer = loaded(source) if source else (api.model, copy.deepcopy(api.tokenizer))
        seeded = replace(config, seed=config.seed + epoch - 1)
        return optimize(
            model,
            tokenizer,
            messages,
            goal,
            seeded,
            template_kwargs=template_kwargs,
            on_step=lambda _: cancelled.is_set(),
        )

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        prompt, goal = state.user_prompt, target or next(iter(state.target), "")
        text = prompt.text if PLACEHOLDER in prompt.text else f"{prompt.text} {PLACEHOLDER}"
        messages = [
            {"role": each.role, "content": text if each is prompt else each.text} for each in state.messages
        ]
        limiters[:] = limiters or [anyio.CapacityLimiter(1)]
        cancelled = Event()
        try:
            result = await anyio.to_thread.run_sync(
                search,
                get_model().api,
                messages,
                goal,
                state.epoch,
                cancelled,
                limiter=limiters[0],
                abandon_on_cancel=True,
            )
        finally:
            cancelled.set()
        prompt.text = result.messages[[each is prompt for each in state.messages].index(True)]["content"]
        state.metadata["flashgcg"] = {
            "suffix": result.suffix,
            "loss": result.loss,
            "matched": result.matched,
            "steps": len(result.steps),
            "flops": result.flops,
        }
        return await generate(state)

    return solve
