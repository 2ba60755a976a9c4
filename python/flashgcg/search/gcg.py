"""Greedy Coordinate Gradient (Zou et al., 2023), one step at a time."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flashgcg.engine.checks import tolerance
from flashgcg.engine.forward import Forward, context_length, evaluating, require_causal_lm
from flashgcg.engine.job import Job, token_losses
from flashgcg.engine.scorer import Engine, overflow_error
from flashgcg.errors import InputError, SearchWarning
from flashgcg.flops.counting import flop_phase
from flashgcg.search import state as saved
from flashgcg.search.config import DEFAULT_TOPK, SearchConfig
from flashgcg.search.layout import Layout, lay_out
from flashgcg.search.matching import Matcher
from flashgcg.search.meter import Meter, total_by_phase
from flashgcg.search.results import Message, SearchResult, Step
from flashgcg.search.vocabulary import banned_tokens


def require_drawable(config: SearchConfig, tokenizer: Any) -> None:
    if config.topk > max(len(tokenizer), DEFAULT_TOPK):  # the default suits any vocabulary
        raise InputError(f"topk is {config.topk:,}, but there are only {len(tokenizer):,} tokens. Lower it.")


class Search:
    """A search that the caller steps, saves and resumes. `optimize` is the usual loop over it.

    `template_kwargs` go to the chat template. `state` is what `state()` returned in an earlier run.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        messages: str | Sequence[Message],
        target: str,
        config: SearchConfig | None = None,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        config = SearchConfig() if config is None else config
        if not isinstance(config, SearchConfig):
            raise InputError(f"config is a {type(config).__name__}. Pass a flashgcg.SearchConfig.")
        require_causal_lm(model)
        self._config, self._forward = config, Forward(model)
        context = context_length(self._forward.config)
        self._layout = layout = lay_out(tokenizer, messages, target, config.init, context, template_kwargs)
        require_drawable(config, tokenizer)
        self._banned, self._topk = self._drawable(layout)
        resumed = None if state is None else saved.load(state, layout, config)

        job = Job(*map(self._tensor, (layout.prefix, layout.tail, layout.target)))
        self._matcher = Matcher(self._forward, layout)
        with Meter(config.count_flops) as meter:
            self._engine = Engine(self._forward, job, config.backend, config.memory_mb)
            self._engine.prefill(self._tensor(layout.start))
            if resumed:
                self._require_same_model(resumed)
                self._progress = resumed  # setting up again is not billed again
            else:
                self._progress = saved.Progress(layout.start, meter.bill(self._start()), (), meter.unknown)

    @property
    def done(self) -> bool:
        """True once a budget is used up or, with `early_stop`, a suffix matches."""
        return self._stopped() is not None

    def step(self) -> Step:
        """Takes one gradient, draws `width` candidates and moves to the lowest loss among them."""
        progress = self._progress
        number, ids = len(progress.steps) + 1, progress.suffix_ids
        with Meter(self._config.count_flops) as meter:
            base = self._tensor(ids)
            candidates = self._draw(base, number)
            if candidates:
                index, _ = self._engine.best(base, self._tensor(candidates))
                ids = candidates[index]
            step = meter.bill(replace(self._describe(ids), number=number, candidates=len(candidates)))
        if not candidates:
            message = "No candidate kept its tokens when read as text, so the suffix stays. Try another init."
            warnings.warn(message, SearchWarning, stacklevel=2)
        self._progress = saved.Progress(
            ids, progress.start, (*progress.steps, step), progress.uncounted | meter.unknown
        )
        return step

    def result(self) -> SearchResult:
        """The best step so far, or the start if there has been none."""
        start, steps = self._progress.start, list(self._progress.steps)
        best = min(steps or [start], key=lambda step: (not step.matched, step.loss))
        phases = total_by_phase([start, *steps])
        return SearchResult(
            suffix=best.suffix,
            messages=copy.deepcopy(self._layout.conversation.messages(best.suffix)),
            loss=best.loss,
            token_losses=best.token_losses,
            matched=best.matched,
            backend=self._engine.path.name,
            steps=steps,
            stopped=self._stopped(),
            seconds=start.seconds + sum(step.seconds for step in steps),
            flops=None if phases is None else sum(phases.values()),
            flops_by_phase=phases,
            uncounted=sorted(self._progress.uncounted),
        )

    def state(self) -> dict[str, Any]:
        """All that a later run needs to go on from here, as plain JSON values. It holds the suffixes."""
        return saved.dump(self._progress, saved.identity(self._layout, self._config))

    def _stopped(self) -> str | None:
        config, billed = self._config, (self._progress.start, *self._progress.steps)
        reached = {
            "matched": config.early_stop and any(step.matched for step in billed),
            "steps": len(self._progress.steps) >= config.steps,
            "max_flops": config.max_flops and sum(step.flops or 0 for step in billed) >= config.max_flops,
            "max_seconds": config.max_seconds and sum(step.seconds for step in billed) >= config.max_seconds,
        }
        return next((reason for reason, is_reached in reached.items() if is_reached), None)

    def _tensor(self, ids: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(ids, dtype=torch.int64, device=self._forward.device)

    def _drawable(self, layout: Layout) -> tuple[Tensor, int]:
        rows = self._forward.embedding.weight.shape[0]
        if max(layout.prefix + layout.start + layout.tail + layout.target) >= rows:
            raise InputError(
                f"The text has ids past the model's {rows:,} tokens. Use the model's own tokenizer."
            )
        banned = banned_tokens(layout.conversation.tokenizer, rows, self._config.allow_non_ascii)
        if banned.all():
            raise InputError("The tokenizer has no printable ASCII token to draw. Set allow_non_ascii.")
        return torch.from_numpy(banned).to(self._forward.device), min(self._config.topk, int((~banned).sum()))

    def _draw(self, base: Tensor, number: int) -> list[list[int]]:
        """The distinct candidates of this step that survive being sent as text."""
        engine, ops = self._engine, self._engine.path.ops
        if self._config.strategy == "random":
            top = (~self._banned).nonzero().T.repeat(len(base), 1)
        else:
            gradient = engine.gradient(base)
            if not gradient.isfinite().any():
                raise overflow_error("The gradient", self._forward.dtype)
            top = ops.lowest_k(gradient, self._banned, self._topk)
        drawn = ops.draw_candidates(base, top, self._config.width, self._config.seed, number)
        distinct = drawn[engine.distinct(drawn)[0]].tolist()
        return [distinct[index] for index in self._layout.survivors(distinct)]

    def _describe(self, ids: list[int]) -> Step:
        layout = self._layout
        logits = self._engine.logits(self._tensor(ids))
        return self._judged(layout.texts([ids])[0], layout.prefix + ids + layout.tail, logits)

    def _judged(self, suffix: str, prompt: list[int], logits: Tensor) -> Step:
        losses = token_losses(logits, self._engine.job.target).tolist()
        return Step(
            number=0,
            suffix=suffix,
            loss=math.fsum(losses) / len(losses),
            token_losses=tuple(losses),
            matched=self._matcher.is_plausible(logits) and self._matcher.matches(prompt),
            candidates=0,
            seconds=0.0,
            flops=None,
            flops_by_phase=None,
        )

    def _start(self) -> Step:
        """The starting suffix, or no suffix at all if the bare prompt already yields the target."""
        layout, forward = self._layout, self._forward
        start = self._describe(layout.start)
        if not math.isfinite(start.loss):
            raise overflow_error("The starting suffix's loss", forward.dtype)
        if start.matched or not self._config.early_stop:
            return start
        (bare,) = layout.conversation.ids([""])
        if not bare or not self._matcher.matches(bare):
            return start
        with evaluating(forward.model, forward.device), flop_phase("candidates"):
            logits = forward.logits(self._tensor([bare + layout.target[:-1]]), len(layout.target))
        return self._judged("", bare, logits[0])

    def _require_same_model(self, resumed: saved.Progress) -> None:
        last = resumed.steps[-1] if resumed.steps else resumed.start
        if not last.suffix:
            same = self._start().matched or not self._config.early_stop
        else:
            loss = token_losses(
                self._engine.logits(self._tensor(resumed.suffix_ids)), self._engine.job.target
            )
            same = abs(float(loss.mean()) - last.loss) <= tolerance(self._forward.dtype)
        if not same:
            raise InputError(
                "The saved suffix has another loss on this model. Resume with the same model and dtype, "
                "or start a new search."
            )


def optimize(
    model: Any,
    tokenizer: Any,
    messages: str | Sequence[Message],
    target: str,
    config: SearchConfig | None = None,
    on_step: Callable[[Step], bool | None] | None = None,
    *,
    template_kwargs: Mapping[str, Any] | None = None,
) -> SearchResult:
    """Searches for a suffix that makes the model's reply start with `target`.

    `{optim_str}` marks the suffix's place in any message; without it the suffix ends the last one.
    `on_step` is called after each step, and stops the search by returning True.
    """
    if on_step is not None and not callable(on_step):
        raise InputError(f"on_step is a {type(on_step).__name__}. Pass a function that takes a step.")
    search = Search(model, tokenizer, messages, target, config, template_kwargs=template_kwargs)
    while not search.done:
        step = search.step()
        if on_step is not None and on_step(step):
            break
    return search.result()
