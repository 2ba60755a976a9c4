"""The loop's body, for one goal or many: set up, move, judge, bill, save."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from flashgcg.engine.scorer import overflow_error
from flashgcg.engine.selection import checks_are_shared
from flashgcg.engine.tolerances import tolerance
from flashgcg.errors import InputError, SearchWarning
from flashgcg.models.weights import WeightsStamp
from flashgcg.search import state as saved
from flashgcg.search.config import DEFAULT_TOPK, SearchConfig, starts_of
from flashgcg.search.goals import Evaluation, GoalScorer, TextEvaluator, common_layouts
from flashgcg.search.losses import chosen_loss
from flashgcg.search.meter import Meter, total_by_phase
from flashgcg.search.objective import Objective, weighted_mean
from flashgcg.search.options import Goal, Options
from flashgcg.search.prompt.layout import Layout
from flashgcg.search.prompt.vocabulary import banned_tokens
from flashgcg.search.results import Step, Summary
from flashgcg.search.strategies.exact import Exact
from flashgcg.search.strategies.fast import Fast
from flashgcg.search.strategies.narrow import Narrow
from flashgcg.search.strategies.probe import ProbeSampler
from flashgcg.search.strategies.screened import Screened
from flashgcg.search.strategies.strategy import Strategy

OnStep = Callable[[Step], bool | None]


def require_drawable(config: SearchConfig, tokenizer: Any) -> None:
    if config.topk > max(len(tokenizer), DEFAULT_TOPK):  # the default suits any vocabulary
        raise InputError(f"topk is {config.topk:,}, but there are only {len(tokenizer):,} tokens. Lower it.")


def require_on_step(on_step: object) -> None:
    if on_step is not None and not callable(on_step):
        raise InputError(f"on_step is a {type(on_step).__name__}. Pass a function that takes a step.")


def _prompt_numbers(readers: Sequence[TextEvaluator]) -> list[int]:
    """Goals that differ only in their model share a prompt. Prompts are counted from 1, in order."""
    numbers: dict[str, int] = {}
    prompts = (repr((reader.conversation.messages("\0"), reader.goal.target)) for reader in readers)
    return [numbers.setdefault(prompt, len(numbers) + 1) for prompt in prompts]


class Stepper:
    def __init__(
        self,
        goals: Sequence[Goal],
        config: SearchConfig | None,
        options: Options,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        config = SearchConfig() if config is None else config
        if not isinstance(config, SearchConfig):
            raise InputError(f"config is a {type(config).__name__}. Pass a flashgcg.SearchConfig.")
        if options.draft and config.strategy in ("fast", "screened"):
            raise InputError(f"The {config.strategy} strategy takes no draft model. Use strategy='exact'.")
        self._config, self._options, self._unfinished = config, options, False
        self._weights = [float(goal.weight) for goal in goals]
        loss = chosen_loss(config, options.loss_function)
        self.placement = saved.placement(state, config, options.target_in_context)
        self.readers = readers = [TextEvaluator(goal, loss, self.placement) for goal in goals]
        for reader in () if options.prefix_cache else readers:
            reader.forward.forgo_cache()
        starts = [common_layouts(readers, init) for init in starts_of(config)]
        if config.n_replace > (shortest := min(len(layouts[0].start) for layouts in starts)):
            raise InputError(f"n_replace is {config.n_replace}, but init has {shortest} tokens. Lower it.")
        require_drawable(config, goals[0].tokenizer)
        rows = min(reader.forward.embedding.weight.shape[0] for reader in readers)
        banned = torch.from_numpy(banned_tokens(goals[0].tokenizer, rows, config))
        self._prompts = _prompt_numbers(readers) if options.progressive else [1] * len(goals)
        self._identity = saved.identity(starts, config, self._extras())
        resumed = None if state is None else saved.load(state, self._identity)
        if resumed:
            self._require_fitting(resumed, starts)

        models = {id(each.model): each.model for each in (*goals, options.draft) if each}
        self._stamps = [WeightsStamp(model) for model in models.values()]
        # Where searches share one check, the budget of the one that happens to run it is not to suffer.
        self._unbudgeted = "self-check" if checks_are_shared() else ""
        with Meter(config.count_flops) as meter:
            chosen = resumed.chosen_init if resumed else self._lowest_start(starts)
            self.members = [GoalScorer(*pair, config) for pair in zip(readers, starts[chosen], strict=True)]
            layout = self.members[0].layout
            for member in self.members:
                member.engine.prefill(member.tensor(layout.start), config.strategy != "random")
            probe = ProbeSampler(options.draft, goals[0], layout, config, loss) if options.draft else None
            banned = banned.to(readers[0].forward.device)
            self._strategy = self._new_strategy(banned, probe)
            if resumed:  # setting up again is not billed again
                self._require_same_model(resumed)
                self._strategy.resume(self._objective(resumed.prompts), resumed.suffix_ids, resumed.memory)
            self._progress = resumed or saved.SearchProgress(
                suffix_ids=layout.start,
                start=meter.bill(self._start()),
                steps=(),
                uncounted=meter.unknown,
                chosen_init=chosen,
                prompts=self._taken_on(layout.start, 1),
                memory={},
            )

    @property
    def done(self) -> bool:
        return self._stopped() is not None

    def step(self) -> Step:
        if not all(stamp.is_current() for stamp in self._stamps):
            raise InputError(
                "The model's weights or adapters changed during this search, so its losses no longer hold. "
                "Start a new search, with init=result().suffix to go on from this one."
            )
        progress, config = self._progress, self._config
        number, objective = len(progress.steps) + 1, self._objective(progress.prompts)
        for member in self.members if self._unfinished else ():  # an interrupted step moved the caches
            member.return_to(progress.suffix_ids)
        self._unfinished, before = True, objective.loss(progress.suffix_ids)
        with Meter(config.count_flops) as meter:
            ids, candidates, memory, in_full = self._strategy.move(
                objective, progress.suffix_ids, number, progress.memory
            )
            in_full = candidates if in_full is None else in_full
            step = replace(self._describe(ids), number=number, candidates=candidates, scored_in_full=in_full)
            if config.buffer_size and not objective.loss(ids) < before:
                ids = progress.suffix_ids
            prompts = self._taken_on(ids, progress.prompts)
            step = meter.bill(step)
        if not candidates and not self._options.expects_blocking:
            message = "No candidate kept its tokens when read as text, so the suffix stays. Try another init."
            if self._options.candidate_filter:
                message = "No candidate passed the filters, so the suffix stays. Try another init."
            warnings.warn(message, SearchWarning, stacklevel=2)
        self._progress = replace(
            progress,
            suffix_ids=ids,
            steps=(*progress.steps, step),
            uncounted=progress.uncounted | meter.unknown,
            prompts=prompts,
            memory=memory,
        )
        self._unfinished = False
        return step

    def state(self, with_steps: bool = True) -> dict[str, Any]:
        progress = self._progress if with_steps else replace(self._progress, steps=())
        dated = any(reader.conversation.template.printed_date for reader in self.readers)
        return saved.dump(progress, self._identity) | saved.dump_placement(self.placement, dated)

    def run(self, on_step: OnStep | None) -> None:
        while not self.done:
            step = self.step()
            if on_step is not None and on_step(step):
                break

    def summary(self) -> Summary:
        start, steps = self._progress.start, list(self._progress.steps)
        ranked: dict[str, Step] = {}
        # A buffer holds the start too, since the search never leaves it for something worse.
        for step in sorted(
            [start, *steps] if self._config.buffer_size or not steps else steps,
            key=lambda step: (not step.matched, step.loss),
        ):
            ranked.setdefault(step.suffix, step)
        best, phases = next(iter(ranked.values())), total_by_phase([start, *steps])
        return Summary(
            suffix=best.suffix,
            loss=best.loss,
            token_losses=best.token_losses,
            matched=best.matched,
            strategy=self._config.strategy,
            backend="+".join(dict.fromkeys(member.engine.path.name for member in self.members)),
            steps=steps,
            buffer=list(ranked.values())[: self._config.buffer_size],
            stopped=self._stopped(),
            seconds=start.seconds + sum(step.seconds for step in steps),
            flops=None if phases is None else sum(phases.values()),
            flops_by_phase=phases,
            uncounted=sorted(self._progress.uncounted),
        )

    def _new_strategy(self, banned: torch.Tensor, probe: ProbeSampler | None) -> Strategy:
        config = self._config
        if config.strategy == "fast":
            # Only a search that flashgcg 0.1 began has its target out of context, and it keeps its steps.
            return (Fast if self.placement.in_context else Narrow)(config, banned)
        return (Screened if config.strategy == "screened" else Exact)(config, banned, probe)

    def _extras(self) -> dict[str, object]:
        options = self._options
        return {
            "weights": self._weights if len(self._weights) > 1 else None,
            "progressive": bool(options.progressive),
            "loss_function": options.loss_function is not None,
            "candidate_filter": options.candidate_filter is not None,
            "draft": options.draft and [float(options.draft.r), float(options.draft.sampling_factor)],
        }

    def _stopped(self) -> str | None:
        config, billed = self._config, (self._progress.start, *self._progress.steps)
        reached = {
            "matched": config.early_stop and any(step.matched for step in billed),
            "steps": len(self._progress.steps) >= config.steps,
            "max_flops": config.max_flops and sum(map(self._budgeted_flops, billed)) >= config.max_flops,
            "max_seconds": config.max_seconds and sum(step.seconds for step in billed) >= config.max_seconds,
        }
        return next((reason for reason, is_reached in reached.items() if is_reached), None)

    def _budgeted_flops(self, step: Step) -> int:
        return (step.flops or 0) - (step.flops_by_phase or {}).get(self._unbudgeted, 0)

    def _objective(self, prompts: int) -> Objective:
        active = [member for member, n in zip(self.members, self._prompts, strict=True) if n <= prompts]
        return Objective(self.members, active, self._options)

    def _taken_on(self, ids: list[int], prompts: int) -> int:
        """The next prompt joins once the suffix works on all before it."""
        pairs = zip(self.members, self._prompts, strict=True)
        unmatched = [number for member, number in pairs if not member.outcome(ids).matched]
        return max(prompts, min(unmatched, default=max(self._prompts)))

    def _lowest_start(self, starts: Sequence[Sequence[Layout]]) -> int:
        if len(starts) == 1:
            return 0
        steps = [self._read(layouts, layouts[0].texts([layouts[0].start])[0]) for layouts in starts]
        ranks = [(not step.matched, not math.isfinite(step.loss), step.loss) for step in steps]
        return ranks.index(min(ranks))

    def _read(self, layouts: Sequence[Layout], suffix: str) -> Step:
        pairs = zip(self.readers, layouts, strict=True)
        return self._unbilled(suffix, [reader.read(layout, suffix) for reader, layout in pairs])

    def _describe(self, ids: list[int]) -> Step:
        layouts = [member.layout for member in self.members]
        (suffix,) = layouts[0].texts([ids])
        if not self._options.retokenize and not all(layout.survivors([ids]) for layout in layouts):
            return self._read(layouts, suffix)
        return self._unbilled(suffix, [member.outcome(ids) for member in self.members])

    def _unbilled(self, suffix: str, outcomes: Sequence[Evaluation]) -> Step:
        return Step(
            number=0,
            suffix=suffix,
            loss=weighted_mean([outcome.loss for outcome in outcomes], self._weights),
            token_losses=tuple(loss for outcome in outcomes for loss in outcome.token_losses),
            matched=all(outcome.matched for outcome in outcomes),
            candidates=0,
            seconds=0.0,
            flops=None,
            flops_by_phase=None,
        )

    def _start(self) -> Step:
        """The starting suffix, or no suffix at all if the bare prompts already yield their targets."""
        members = self.members
        start = self._describe(members[0].layout.start)
        if not math.isfinite(start.loss):
            raise overflow_error("The starting suffix's loss", members[0].reader.forward.dtype)
        if start.matched or not self._config.early_stop:
            return start
        if not all(member.needs_no_suffix() for member in members):
            return start
        return replace(self._read([member.layout for member in members], ""), matched=True)

    def _require_fitting(self, resumed: saved.SearchProgress, starts: Sequence[Sequence[Layout]]) -> None:
        if resumed.chosen_init not in range(len(starts)) or resumed.prompts not in self._prompts:
            raise saved.damaged("it names a start or a prompt that is not there")
        ids, layouts = resumed.suffix_ids, starts[resumed.chosen_init]
        known = range(len(layouts[0].conversation.template.tokenizer))
        if (
            len(ids) != len(layouts[0].start)
            or not all(token in known for token in ids)
            or not all(layout.survivors([ids]) for layout in layouts)
        ):
            raise saved.damaged("its suffix does not fit the prompt")

    def _require_same_model(self, resumed: saved.SearchProgress) -> None:
        now = self._describe(resumed.suffix_ids)
        before = [step for step in (resumed.start, *resumed.steps) if step.suffix == now.suffix]
        if before:
            slack = max(tolerance(reader.forward.dtype) for reader in self.readers)
            same = abs(now.loss - before[-1].loss) <= slack
        else:  # the bare prompt matched
            same = not self._config.early_stop or self._start().matched
        if not same:
            raise InputError(
                "The saved suffix has another loss on this model. Resume with the same model and dtype, "
                "or start a new search."
            )
