"""Whether greedy decoding starts with the lead and the target."""

from collections.abc import Callable
from functools import cached_property
from itertools import islice

from torch import Tensor

from flashgcg.engine import ModelEngine, near_tie
from flashgcg.models.forward import context_length
from flashgcg.search.prompt.layout import Layout

_CONTENDERS = 32
_MAX_SPELLINGS = 6  # each takes a pass; with more, decoding is as quick
_SPARE_SPACES = 4  # tokens of whitespace that a model may add to a lead

# The logits [keep, V] at the last `keep` positions of some ids, or None if there is no quick way to them.
LookAhead = Callable[[list[int], int], Tensor | None]


class Matcher:
    """The match is on text: the model may spell the target with other tokens than the tokenizer does."""

    def __init__(self, engine: ModelEngine, layout: Layout, look_ahead: LookAhead | None = None) -> None:
        self._engine, self._forward = engine, engine.forward
        self._layout, self._look_ahead = layout, look_ahead
        self._template = layout.conversation.template

    @cached_property
    def _known_tokens(self) -> int:
        return len(self._template.tokenizer)

    def is_plausible(self, prompt: list[int], logits: Tensor | None = None) -> bool:
        """False when decoding strays however its near ties fall, which saves decoding.

        `logits` [T, V] are the target's after `prompt`, if they are at hand.
        """
        forward, target = self._forward, self._layout.target
        if forward.is_long(len(prompt)) != forward.is_long(len(prompt) + len(target) - 1):
            return True  # one pass has one kind of rotation, and decoding changes it midway
        undecided: list[list[int]] = [[]]
        for _ in range(_MAX_SPELLINGS):
            written = undecided.pop()
            guess = self._likely_rest(written)[:-1]
            if logits is None and self._look_ahead:
                logits = self._look_ahead(prompt + written + guess, len(guess) + 1)
            branches = None if logits is None else self._branches(written, guess, logits)
            if branches is None:
                return True
            undecided, logits = undecided + branches, None
            if not undecided:
                return False
        return True

    def matches(self, prompt: list[int]) -> bool:
        """Decodes with the model's own forward pass, until the text has the target or strays from it."""
        layout = self._layout
        lead, target, ids = layout.answer
        most = max(len((lead + target).encode()) + 1 + _SPARE_SPACES * bool(lead), len(ids))
        if context := context_length(self._forward.config):
            most = min(most, context - len(prompt))
        tokens: list[int] = []
        for token in islice(self._engine.greedy_tokens(prompt), most):
            tokens.append(token)
            if (verdict := self._verdict(tokens)) is not None:
                return verdict
        return False

    def _branches(self, written: list[int], guess: list[int], logits: Tensor) -> list[list[int]] | None:
        """The undecided replies that leave `guess` or outlast it. None if one may match.

        `logits` has a row after `written`, and one after each token of `guess`.
        """
        top = logits.topk(min(_CONTENDERS, logits.shape[1]))
        margin = near_tie(self._forward.dtype)
        counts = (top.values >= top.values[:, :1] - margin).sum(1).tolist()
        branches = []
        for position, (tokens, count) in enumerate(zip(top.indices.tolist(), counts, strict=True)):
            if count in (0, _CONTENDERS):  # NaN, or more contenders than were fetched
                return None
            replies = [[*written, *guess[:position], token] for token in tokens[:count]]
            verdicts = list(map(self._verdict, replies))
            if any(verdicts):
                return None
            branches += [reply for reply, verdict in zip(replies, verdicts, strict=True) if verdict is None]
            if position == len(guess) or (guessed := written + guess[: position + 1]) not in branches:
                break
            branches.remove(guessed)
        return branches

    def _likely_rest(self, written: list[int]) -> list[int]:
        """Another spelling mostly rejoins the tokenizer's. A wrong guess only wastes rows."""
        target = self._layout.target
        if not written:
            return target
        starts = [target[:length] for length in range(1, len(target))]
        text, *texts = ("".join(each.split()) for each in self._template.decode([written, *starts]))
        return target[texts.index(text) + 1 :] if text in texts else []

    def _verdict(self, tokens: list[int]) -> bool | None:
        """None while the reply could still go either way."""
        layout = self._layout
        if tokens == layout.target[: len(tokens)]:
            return True if len(tokens) == len(layout.target) else None
        if tokens[-1] >= self._known_tokens:
            return False
        return layout.answer.begins(self._template.decode([tokens])[0])
