"""What a search will launch, from sizes alone. benches/plan_accuracy.py holds it against the ledger."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from flashgcg.engine import Tuning, family_of
from flashgcg.flops.estimates import ModelSize, StepShape
from flashgcg.search.config import SearchConfig
from flashgcg.search.prompt.layout import Layout
from flashgcg.search.prompt.vocabulary import banned_tokens
from flashgcg.search.strategies import fast
from flashgcg.search.strategies.screened import CASCADE, LEADERS

# What only the weights can tell, as measured on trained models.
_TARGET_SHARE = 0.8  # of a candidate's target tokens that are scored before it drops out of the race
_FINALISTS = 4  # candidates that get the whole head
_SCREENED_FULL_SCORES = 32  # on average, as some steps double their leaders
_FAST_MERGES = 3  # that a step scores; a short suffix has fewer helpful changes
# Below this a model is a toy with near-flat logits, which no bound on the head can rank.
_MIN_TRAINED_WEIGHTS = 5_000_000
_LAST_LAYER_SAVED = 0.9  # all but the keys and values
_PROBE_ROUNDS, _PROBE_WIDTH = 12, 24
_FAST_RECOVERY = 2  # narrow steps after a stall, until the next begins
_DESCENT = 2  # steps for each token of the suffix, before the first stall


class Luck(Enum):
    """How all that only the weights can tell turns out."""

    CHEAP = 0
    USUAL = 1
    DEAR = 2

    def pick(self, cheap: float, usual: float, dear: float) -> float:
        return (cheap, usual, dear)[self.value]


def _fast_width(shape: StepShape, least: int, steps: int, luck: Luck) -> float:
    """The mean over so many steps. A stalled search doubles its width, up to twice the widest in all."""
    narrow, widths = min(shape.width, least), [0]
    while sum(widths) <= 2 * shape.width:
        widths.append(min(shape.width, max(narrow, sum(widths))))
    recovery, descent = luck.pick(0, _FAST_RECOVERY, 0), luck.pick(steps, _DESCENT * shape.suffix, 1)
    stalled = (sum(widths) + recovery * narrow) / (len(widths) - 1 + recovery)
    return narrow + (stalled - narrow) * max(0, 1 - descent / max(1, steps))


def step_shape(layout: Layout, width: int) -> StepShape:
    """Of a step from the layout's starting suffix."""
    texts = [message.get("content") or "" for message in layout.conversation.messages("")]
    content = sum(map(len, layout.conversation.template.encode(texts)))
    prefix, tail = len(layout.prefix), len(layout.tail)
    return StepShape(
        width=width,
        prefix=prefix,
        suffix=len(layout.start),
        tail=tail,
        target=len(layout.target),
        template=max(0, prefix + tail - content),
    )


def kept_share(layout: Layout, config: SearchConfig) -> float:
    """Of the candidates drawn, the distinct ones that keep their tokens as text, as the suffix drifts."""
    tokenizer, random = layout.conversation.template.tokenizer, np.random.default_rng(0)
    allowed = np.flatnonzero(~banned_tokens(tokenizer, len(tokenizer), config))
    base, kept = np.array(layout.start), 0
    for _ in range(_PROBE_ROUNDS):
        drawn = np.tile(base, (_PROBE_WIDTH, 1))
        for candidate in drawn:
            positions = random.permutation(len(base))[: config.n_replace]
            candidate[positions] = random.choice(allowed, len(positions))
        survivors = layout.survivors(drawn.tolist())
        base, kept = drawn[survivors[0]] if survivors else base, kept + len(survivors)
    choices = min(len(allowed), len(allowed) if config.strategy == "random" else config.topk)
    ways = float(len(base) * choices) ** min(config.n_replace, 2)
    distinct = ways * -np.expm1(-config.width / ways) / config.width
    return float(distinct) * kept / (_PROBE_ROUNDS * _PROBE_WIDTH)


def takes_packed_decoder(model_config: Any, backend: str) -> bool:
    """As far as the config tells."""
    return backend != "generic" and family_of(model_config) is not None


@dataclass(frozen=True)
class Forecast:
    """FLOPs on one model. `packed` says that it takes the packed decoder, not its own forward pass."""

    size: ModelSize
    packed: bool
    luck: Luck = Luck.USUAL

    def reply(self, read: float, written: float) -> float:
        """Of generating `written` tokens after a prompt."""
        flops = self._prompt(read) + self._layers(written - 1, read + written / 2) + self._head(written)
        return flops * self._margin

    def score(self, shape: StepShape) -> float:
        """Of one suffix's full loss."""
        keys = (shape.prefix + shape.length) / 2 if self.packed else shape.length
        return self._layers(shape.length - shape.prefix - 1, keys) + self._head(shape.target)

    def setup(self, shape: StepShape) -> float:
        """Of caching the prefix and scoring the start."""
        return (self._prompt(shape.prefix) + self.score(shape)) * self._margin

    def step(self, shape: StepShape, config: SearchConfig, kept: float = 1.0, steps: int = 1) -> float:
        """The mean of the first `steps`. `kept` is the share of the candidates drawn that are scored."""
        pick = self.luck.pick
        kept = pick(0.6 * kept, kept, min(1, 1.5 * kept))  # the gradient's tokens are not the sample's
        return self._step(shape, config, kept, steps) * self._margin

    def _step(self, shape: StepShape, config: SearchConfig, kept: float, steps: int) -> float:
        is_fast, score, pick = config.strategy == "fast", self.score(shape), self.luck.pick
        # The packed decoder's backward pass starts from the forward pass that scored the suffix.
        gradient = 0 if config.strategy == "random" else (2 - self.packed) * score + self._head(shape.suffix)
        has_screen = self.packed and not self.size.recurrent_layers
        if is_fast and has_screen:
            # With a damped gradient and the winner. A stalled step has them already.
            return pick(0.2, 1, 1) * (gradient + 2 * score) + self._fast_candidates(shape, steps)
        width = _fast_width(shape, fast.MIN_UNSCREENED_WIDTH, steps, self.luck) if is_fast else shape.width
        count, rest = kept * width, gradient + score * (1 + is_fast * self._merges(shape))
        if not self.packed:
            return rest + count * score
        # A candidate is computed from its first changed token on.
        changed = (shape.suffix + 1) * config.n_replace / (config.n_replace + 1)
        is_screened = config.strategy == "screened" and has_screen
        if is_screened and count > LEADERS:
            leaders: float = _SCREENED_FULL_SCORES if self._weights >= _MIN_TRAINED_WEIGHTS else LEADERS
            leaders = pick(LEADERS, leaders, max(4 * LEADERS, count / 2))
            drawn, count = count / kept, min(count, leaders)  # only the leaders meet the filter
            windows = sum(window * min(drawn, max(2 * LEADERS, share * drawn)) for window, share in CASCADE)
            rest += self._screen(windows * config.n_replace, shape)
        if is_screened or is_fast:  # they favour some positions
            changed = pick(changed / 2, changed, (changed + shape.suffix) / 2)
        unscored = changed + shape.tail - 1
        if config.loss != "cross_entropy" or is_screened or is_fast:
            return rest + count * (self._candidate(shape, unscored, shape.target) + self._head(shape.target))
        tuning = Tuning()
        is_flat = self._weights < _MIN_TRAINED_WEIGHTS and self.size.vocabulary > tuning.head_tokens
        pilot, few = min(count, tuning.pilot), min(count, _FINALISTS)
        whole, share = pick(pilot, count if is_flat else pilot, count), pick(0.4, _TARGET_SHARE, 1)
        scored = shape.target * (whole + (count - whole) * share) / max(count, 1e-9)
        bounds = self._head(scored) * min(1, tuning.head_tokens / self.size.vocabulary)
        finalists = pick(min(count, 1), count if is_flat else few, count)
        return (
            rest
            + count * (self._candidate(shape, unscored, scored) + bounds)
            + self._head(finalists * shape.target)
        )

    def _merges(self, shape: StepShape) -> float:
        return self.luck.pick(0, min(_FAST_MERGES, shape.suffix / 6), _FAST_MERGES + 1)

    def _fast_candidates(self, shape: StepShape, steps: int) -> float:
        """Its screens, its leaders, and their merges, which begin at the earliest of their changes."""
        drawn = _fast_width(shape, fast.MIN_WIDTH, steps, self.luck)
        screens = self._screen(drawn, shape)

        def in_full(changed: float) -> float:
            return self._candidate(shape, changed + shape.tail - 1, shape.target) + self._head(shape.target)

        leaders = min(drawn, fast.LEADERS) * in_full((shape.suffix + 1) * self.luck.pick(0.25, 0.5, 0.75))
        return screens + leaders + min(drawn - 1, self._merges(shape)) * in_full(0.8 * shape.suffix)

    def _prompt(self, rows: float) -> float:
        """On the packed decoder, causal attention sees half of the keys, and the last layer needs one row."""
        if not self.packed:
            return self._layers(rows, rows)
        return self._layers(rows - max(0, rows - 1) * self._saved_share, rows / 2)

    def _screen(self, rows: float, shape: StepShape) -> float:
        """Repeated draws are screened once."""
        distinct = rows * self.luck.pick(0.6, 1, 1)
        return self._layers(distinct * (1 - self._saved_share), shape.length)

    def _candidate(self, shape: StepShape, unscored: float, scored: float) -> float:
        """On the packed decoder. In the last layer, a row that predicts no target token is cut short."""
        rows = unscored * (1 - self._saved_share) + scored
        return self._layers(rows, shape.length - (unscored + shape.target) / 2)

    @property
    def _margin(self) -> float:
        """The formulas know plain attention exactly, and other layers only by their weights."""
        margin = 1.1 if self.size.layer_weights else 1.3
        return self.luck.pick(1 / margin, 1, margin)

    @property
    def _saved_share(self) -> float:
        """Of the work on a row that only gives keys and values to later ones."""
        return _LAST_LAYER_SAVED / self.size.layers + self.size.keyless_share

    @property
    def _weights(self) -> int:
        return self.size.layer_weights or self.size.active_parameters

    def _layers(self, rows: float, context: float) -> float:
        size = self.size
        return rows * (2 * self._weights + 4 * size.layers * size.heads * size.head_size * context)

    def _head(self, rows: float) -> float:
        return 2 * rows * self.size.width * self.size.vocabulary
