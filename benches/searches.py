"""What the benchmarks of the fast strategy share: models, indexes, and a search's loss against its cost."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from transformers import AutoModelForCausalLM, AutoTokenizer

import flashgcg
import jobs
from flashgcg.search.prompt.vocabulary import spelling_tokens

_INDEXES = Path(__file__).parents[1] / "build" / "indexes"


class Curve(NamedTuple):
    """Running totals, setting up included, and the lowest loss so far."""

    seconds: list[float]
    flops: list[float]
    loss: list[float]

    def lowest_on(self, flops: float) -> float:
        return min(loss for spent, loss in zip(self.flops, self.loss, strict=True) if spent <= flops)

    def cost_of(self, loss: float, unit: str = "flops") -> float:
        """Infinite if it never got there."""
        pairs = zip(getattr(self, unit), self.loss, strict=True)
        return next((spent for spent, lowest in pairs if lowest <= loss), float("inf"))


@cache
def load(name: str) -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=jobs.timed_dtype()
    ), AutoTokenizer.from_pretrained(name)


def index_file(model: str) -> str:
    """Built once. The tuned model takes its base model's, as a training run would."""
    model = jobs.MODEL if model == jobs.HELD_OUT["tuned"].model else model
    if not (path := _INDEXES / f"{Path(model).name}.safetensors").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        flashgcg.TokenIndex.build(*load(model)).save(path)
    return str(path)


def spelling(job: jobs.Job) -> list[int]:
    """The tokens that spell a part of the job's target."""
    return spelling_tokens(AutoTokenizer.from_pretrained(job.model), job.target)


def run(job: str, is_done: Callable[[Curve], bool], python: str | None = None, **settings: Any) -> Curve:
    """The fast strategy, in a process of its own. `python` has another installation of flashgcg."""
    worker = jobs.search(job, python, **settings)

    def so_far() -> Curve:
        steps = [worker.ready, *worker.steps]
        totals = (list(accumulate(step[key] for step in steps)) for key in ("seconds", "flops"))
        return Curve(*totals, list(accumulate((step["loss"] for step in steps), min)))

    while not is_done(so_far()):
        worker.step()
    worker.close()
    return so_far()


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}x at the median, from {min(ratios):.2f}x to {max(ratios):.2f}x"
