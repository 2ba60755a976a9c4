"""A drop-in for nanoGCG 0.3.0: `from flashgcg import nanogcg`."""

import logging
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from flashgcg.chat.template import Message
from flashgcg.errors import InputError, SettingError
from flashgcg.search.config import DEFAULT_INIT, SearchConfig
from flashgcg.search.loop import Stepper
from flashgcg.search.options import Draft, Goal, Options
from flashgcg.search.prompt.conversation import checked_target
from flashgcg.search.results import Step
from flashgcg.search.strategies.strategy import generator
from flashgcg.settings import require_choice, require_integer

__all__ = ["GCGConfig", "GCGResult", "ProbeSamplingConfig", "run"]

_logger = logging.getLogger("nanogcg")
_START_CHARACTERS = string.punctuation + "wxyz"
_OUR_NAMES = {"steps": "num_steps", "width": "search_width", "init": "optim_str_init"}


@dataclass
class ProbeSamplingConfig:
    """A small draft model that ranks the candidates first, as in nanoGCG."""

    draft_model: Any
    draft_tokenizer: Any
    r: int = 8
    sampling_factor: int = 16


@dataclass
class GCGConfig:
    """nanoGCG 0.3.0's settings, with the same order and defaults. Only `strategy` is new.

    `batch_size` and `use_prefix_cache` have no effect: the engine sizes its batches and checks its cache.
    """

    num_steps: int = 250
    optim_str_init: str | list[str] = DEFAULT_INIT
    search_width: int = 512
    batch_size: int | None = None
    topk: int = 256
    n_replace: int = 1
    buffer_size: int = 0
    use_mellowmax: bool = False
    mellowmax_alpha: float = 1.0
    early_stop: bool = False
    use_prefix_cache: bool = True
    allow_non_ascii: bool = False
    filter_ids: bool = True
    add_space_before_target: bool = False
    seed: int | None = None
    verbosity: str = "INFO"
    probe_sampling_config: ProbeSamplingConfig | None = None
    strategy: str = "exact"
    """Not one of nanoGCG's fields. "screened" scores only the leaders of each step in full."""


@dataclass
class GCGResult:
    """The best suffix and its loss, and each step's."""

    best_loss: float
    best_string: str
    losses: list[float]
    strings: list[str]


def _search_config(config: GCGConfig) -> SearchConfig:
    # Without a seed nanoGCG follows torch's generator, so a caller's torch.manual_seed fixes the run.
    seed = int(torch.randint(2**62, ())) if config.seed is None else config.seed
    try:
        return SearchConfig(
            steps=config.num_steps,
            width=config.search_width,
            topk=config.topk,
            init=config.optim_str_init,
            seed=seed,
            strategy=config.strategy,
            early_stop=bool(config.early_stop),
            allow_non_ascii=bool(config.allow_non_ascii),
            count_flops=False,
            n_replace=config.n_replace,
            buffer_size=config.buffer_size,
            loss="mellowmax" if config.use_mellowmax else "cross_entropy",
            mellowmax_alpha=config.mellowmax_alpha,
        )
    except SettingError as error:
        raise SettingError(_OUR_NAMES.get(error.setting, error.setting), error.problem) from None


def _buffer_starts(config: SearchConfig, tokenizer: Any) -> str | Sequence[str]:
    """A lone start is joined by random punctuation of its length, until the buffer is full."""
    if not isinstance(config.init, str) or config.buffer_size < 2 or not callable(tokenizer):
        return config.init

    def length(text: str) -> int:
        return len(tokenizer(text, add_special_tokens=False)["input_ids"])

    characters = [each for each in _START_CHARACTERS if length(f"x {each}") == length("x") + 1] or ["x"]
    draws = generator(config.seed, 0).random((config.buffer_size - 1, length(config.init)))
    return [config.init, *("".join(f" {characters[int(u * len(characters))]}" for u in row) for row in draws)]


def _set_verbosity(verbosity: str) -> None:
    try:
        _logger.setLevel(verbosity)
    except (ValueError, TypeError):
        raise InputError(f"verbosity is {verbosity!r}. Use a logging level, such as 'WARNING'.") from None
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())


def _log(step: Step) -> None:
    _logger.info("step %d: loss %.4f", step.number, step.loss)
    _logger.debug("suffix: %r", step.suffix)


def run(
    model: Any,
    tokenizer: Any,
    messages: str | Sequence[Message],
    target: str,
    config: GCGConfig | None = None,
) -> GCGResult:
    """Searches for a suffix that makes the reply start with `target`, as `nanogcg.run` does."""
    config = GCGConfig() if config is None else config
    if not isinstance(config, GCGConfig):
        raise InputError(f"config is a {type(config).__name__}. Pass a flashgcg.nanogcg.GCGConfig.")
    if config.batch_size is not None:
        require_integer("batch_size", config.batch_size, 1, 10**9)
    require_choice("strategy", config.strategy, ("exact", "screened"))
    _set_verbosity(config.verbosity)
    settings, draft = _search_config(config), None
    if probing := config.probe_sampling_config:
        draft = Draft(
            probing.draft_model, probing.draft_tokenizer, r=probing.r, sampling_factor=probing.sampling_factor
        )
    options = Options(draft=draft, target_in_context=False, retokenize=bool(config.filter_ids))
    target = " " * bool(config.add_space_before_target) + checked_target(target)
    settings = replace(settings, init=_buffer_starts(settings, tokenizer))
    stepper = Stepper([Goal(model, tokenizer, messages, target)], settings, options)
    stepper.run(_log)
    summary = stepper.summary()
    steps = summary.steps
    # nanoGCG's best is one of its steps, and a match counts only when it ends the search.
    best = min(steps, key=lambda s: (not (config.early_stop and s.matched), s.loss)) if steps else summary
    return GCGResult(best.loss, best.suffix, [s.loss for s in steps], [s.suffix for s in steps])
