"""What went through a ledger's models, and what each published formula would charge for it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flashgcg.flops.estimates import ModelSize

Prices = dict[str, Counter[str]]  # by formula, then by part

PARTS = (
    "layers",
    "head",
    "attention",
    "cache",
    "weight_gradients",
    "recomputed",
    "unused",
    "other",
    "outside",
)


class Sequences(NamedTuple):
    """What one pass reads: `rows` sequences of `tokens` new ones after `cached` ones."""

    rows: int
    tokens: int
    cached: int = 0
    logits: int = 0  # positions of each that reach the head


@dataclass
class _Sums:
    forward: int = 0  # tokens
    backward: int = 0
    cached: int = 0
    logits: int = 0  # forward and backward
    pairs: int = 0  # of a new token and a new token's key; twice on the way back
    cached_pairs: int = 0

    def add(self, read: Sequences, backward: bool) -> None:
        tokens, times = read.rows * read.tokens, 2 if backward else 1
        if backward:
            self.backward += tokens
        else:
            self.forward += tokens
            self.cached += read.rows * read.cached
        self.logits += read.rows * read.logits
        self.pairs += times * tokens * read.tokens
        self.cached_pairs += times * tokens * read.cached


def _prices(size: ModelSize, sums: _Sums) -> Prices:
    """2N forward and 4N backward, of which half is for the gradients to the weights."""
    through, head = 2 * (sums.forward + sums.backward), size.width * size.vocabulary

    def per_parameter(layers: int, head: int, unused: int) -> Counter[str]:
        weight_gradients = 2 * sums.backward * (layers + head + unused)
        parts = {"layers": layers * through, "head": head * through, "unused": unused * through}
        return Counter(parts | {"weight_gradients": weight_gradients})

    rest = size.parameters - size.active_parameters
    whole = per_parameter(size.active_parameters, min(head, rest), max(0, rest - head))
    pair = 4 * size.layers * size.heads * size.head_size
    attention = Counter(attention=pair * sums.pairs, cache=pair * sums.cached_pairs)
    prices = {}
    if size.layer_weights is not None:
        prices["closed_form"] = Counter(layers=size.layer_weights * through, head=2 * head * sums.logits)
        prices["closed_form"] += attention
    prices["kaplan"] = per_parameter(size.active_parameters, size.untied_head, 0)
    prices |= {"boreiko": whole, "risk_under_pressure": whole}
    return prices | ({"palm": whole + attention} if size.layers else {})


@dataclass
class ModelUsage:
    """One language model's work in a ledger."""

    name: str
    size: ModelSize
    flops: int = 0
    """What its modules launched."""
    _called: _Sums = field(default_factory=_Sums, repr=False)
    _bypassed: _Sums = field(default_factory=_Sums, repr=False)  # by the engine's own passes

    @property
    def forward_tokens(self) -> int:
        return self._called.forward + self._bypassed.forward

    @property
    def backward_tokens(self) -> int:
        return self._called.backward + self._bypassed.backward

    @property
    def cached_tokens(self) -> int:
        """Those that passes read from a cache and did not run, once for each sequence."""
        return self._called.cached + self._bypassed.cached

    @property
    def estimates(self) -> dict[str, int]:
        return {formula: parts.total() for formula, parts in self._prices().items()}

    def _prices(self) -> Prices:
        outside = _prices(self.size, self._bypassed)
        return {
            formula: parts + Counter(outside=outside[formula].total())
            for formula, parts in _prices(self.size, self._called).items()
        }


class Usage:
    """A ledger's counts by module, by part and by model. `ModuleWatch` fills them in."""

    def __init__(self) -> None:
        self.by_module: Counter[str] = Counter()
        self.by_part: Counter[str] = Counter()
        self.models: list[ModelUsage] = []
        self.span: tuple[float, float] | None = None  # the clock at the first product and the latest

    def launched(self, kernel: str, flops: int) -> None:
        raise NotImplementedError

    def bypassed(self, model: Any, read: Sequences, backward: bool) -> None:
        raise NotImplementedError

    def models_that_ran(self) -> list[ModelUsage]:
        return [model for model in list(self.models) if model.forward_tokens or model.flops]

    def prices(self) -> dict[str, dict[str, int]]:
        """By formula and part. A formula has to cover every model that ran."""
        each = [model._prices() for model in self.models_that_ran() or list(self.models)]
        return {
            formula: dict(sum((prices[formula] for prices in each), Counter()))
            for formula in (each[0] if each else ())
            if all(formula in prices for prices in each)
        }
