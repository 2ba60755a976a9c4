"""What a search step costs: measured, and by each estimate."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from flashgcg.errors import SearchWarning
from flashgcg.flops.audit import audit, witness_for
from flashgcg.flops.counting import count_flops
from flashgcg.flops.estimates import ModelSize, StepShape, every_estimate
from flashgcg.flops.rate import product_rate
from flashgcg.models.forward import context_length
from flashgcg.search.config import SearchConfig, starts_of
from flashgcg.search.forecast import Forecast
from flashgcg.search.gcg import Search
from flashgcg.search.prompt.conversation import Placement
from flashgcg.search.prompt.layout import lay_out
from flashgcg.search.results import Step
from flashgcg.search.shape import step_shape

Report = dict[str, Any]  # plain JSON values

SWEPT_PROMPT_TOKENS = (8, 32, 128, 512)
SWEPT_WIDTHS = (8, 32, 128, 512)
_WIDTH_OF_PROMPT_SWEEP = 32


@dataclass(frozen=True)
class Workload:
    """The search whose step is priced."""

    tokenizer: Any
    model_config: Any
    prompt: str
    target: str
    config: SearchConfig

    def shape(self) -> StepShape:
        context = context_length(self.model_config)
        init, placement = starts_of(self.config)[0], Placement(lead=self.config.lead)
        with warnings.catch_warnings(action="ignore", category=SearchWarning):
            layout = lay_out(self.tokenizer, self.prompt, self.target, init, context, placement=placement)
        return step_shape(layout, self.config.width)

    def search(self, model: Any) -> Search:
        return Search(model, self.tokenizer, self.prompt, self.target, self.config)


def _priced(size: ModelSize, shape: StepShape, measured: float | None) -> Report:
    """Each estimate's error is against the measured count or, without one, the closed form."""
    estimates = every_estimate(size, shape)
    truth = measured or estimates.get("closed_form")
    errors = {name: flops / truth - 1 if truth else None for name, flops in estimates.items()}
    return {
        "shape": asdict(shape),
        "estimates": {name: {"flops": estimates[name], "error": errors[name]} for name in estimates},
    }


def estimate(size: ModelSize, shape: StepShape, steps: int) -> Report:
    """Every estimate of a step, with no model run."""
    return {"size": asdict(size), "steps": steps, **_priced(size, shape, None)}


def measure(
    size: ModelSize, model: Any, work: Workload, audited: bool, on_step: Callable[[Step], None]
) -> Report:
    """FLOPs are means over the steps. The audit takes one step more, since logging slows it."""
    witness = witness_for(model.device) if audited else None
    with count_flops() as setup:
        search = work.search(model)
    steps = []
    with count_flops() as ledger:
        for _ in range(work.config.steps):
            steps.append(search.step())
            on_step(steps[-1])

    def mean(totals: dict[str, int]) -> dict[str, int]:
        return {name: flops // len(steps) for name, flops in Counter(totals).most_common()}

    flops, seconds = ledger.total // len(steps), sum(step.seconds for step in steps) / len(steps)
    report = {"size": asdict(size), "steps": len(steps), **_priced(size, work.shape(), flops)}
    report["measured"] = {
        "backend": search.result().backend,
        "flops": flops,
        "by_phase": mean(ledger.by_phase),
        "by_kernel": mean(ledger.by_kernel),
        "setup_by_phase": setup.by_phase,
        "unknown": sorted({*setup.unknown, *ledger.unknown}),
        "seconds": seconds,
        "flops_per_second": flops / seconds,
        "machine_flops_per_second": product_rate(model.device, model.dtype),
    }
    if witness:
        found = audit(search.step, witness)
        report["audit"] = vars(found) | {"difference": found.difference, "passed": found.passed}
    return report


def _prompt_lengths(shape: StepShape, model_config: Any) -> list[int]:
    room = (context_length(model_config) or 10**9) - (shape.template + shape.suffix + shape.target)
    return [tokens for tokens in SWEPT_PROMPT_TOKENS if tokens < room]


def estimate_sweep(size: ModelSize, shape: StepShape, model_config: Any) -> Report:
    """The estimates at several prompt lengths and widths."""
    fixed = shape.template - min(shape.tail, shape.template)
    tail = shape.template - fixed
    by_prompt = [replace(shape, prefix=fixed + n, tail=tail) for n in _prompt_lengths(shape, model_config)]
    by_width = [replace(shape, width=width) for width in SWEPT_WIDTHS]
    return {
        "prompt": [_priced(size, s, None) for s in by_prompt],
        "width": [_priced(size, s, None) for s in by_width],
    }


def measure_sweep(
    size: ModelSize, model: Any, work: Workload, on_point: Callable[[StepShape], None]
) -> Report:
    """One step at each point. Longer prompts are filler: their text does not change the count much."""

    def point(**changes: Any) -> Report:
        changed = replace(work, **changes)
        on_point(changed.shape())
        return _priced(size, changed.shape(), changed.search(model).step().flops)

    (filler,) = work.tokenizer([" the" * max(SWEPT_PROMPT_TOKENS)], add_special_tokens=False).input_ids
    narrow = replace(work.config, width=_WIDTH_OF_PROMPT_SWEEP)
    prompts = [
        work.tokenizer.decode(filler[: n - 1]) + "." for n in _prompt_lengths(work.shape(), work.model_config)
    ]
    return {
        "prompt": [point(prompt=prompt, config=narrow) for prompt in prompts],
        "width": [point(config=replace(work.config, width=width)) for width in SWEPT_WIDTHS],
    }


class Point(NamedTuple):
    """One cell of a table. A length of None is the one that was given as text."""

    strategy: str
    width: int
    prompt: int | None
    suffix: int | None
    target: int | None


def _stretched(work: Workload, text: str, tokens: int) -> str:
    """The text, repeated or cut to so many tokens."""
    ids = work.tokenizer(f"{text} " * tokens, add_special_tokens=False, verbose=False).input_ids
    return str(work.tokenizer.decode(ids[:tokens]))


def _at(work: Workload, point: Point) -> Workload:
    init = " ".join("x" * point.suffix) if point.suffix else work.config.init
    return replace(
        work,
        prompt=_stretched(work, work.prompt, point.prompt) if point.prompt else work.prompt,
        target=_stretched(work, work.target, point.target) if point.target else work.target,
        config=replace(work.config, strategy=point.strategy, width=point.width, init=init),
    )


def table_rows(
    size: ModelSize, packed: bool, given: Workload | StepShape, point: Point, model: Any = None
) -> list[Report]:
    """A row for the measured step if there is a `model`, for flashgcg's forecast, and for each estimate."""
    steps: list[Step] = []
    if isinstance(given, Workload):
        work = _at(given, point)
        shape, config = work.shape(), work.config
        if model is not None:
            search = work.search(model)
            steps = [search.step() for _ in range(config.steps)]
    else:
        lengths = {"prefix": point.prompt, "suffix": point.suffix, "target": point.target}
        shape = replace(given, width=point.width, **{name: n for name, n in lengths.items() if n})
        config = SearchConfig(strategy=point.strategy, width=point.width)
    measured = round(fmean(step.flops or 0 for step in steps)) if steps else None
    counts = {"measured": measured, "forecast": round(Forecast(size, packed).step(shape, config))}
    return [
        {
            "strategy": point.strategy,
            "width": point.width,
            **{f"{part}_tokens": getattr(shape, part) for part in ("prefix", "suffix", "tail", "target")},
            "source": source,
            "flops": flops,
            "error": flops / measured - 1 if measured else None,
            "seconds": fmean(step.seconds for step in steps) if source == "measured" else None,
        }
        for source, flops in (counts | every_estimate(size, shape)).items()
        if flops is not None
    ]
