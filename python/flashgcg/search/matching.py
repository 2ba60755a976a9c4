"""Whether greedy decoding starts with the lead and the target."""

from itertools import islice

import torch
from torch import Tensor

from flashgcg.engine.forward import Forward, context_length
from flashgcg.search.layout import Layout

# Tokens this close to the top logit may come first under the model's own rounding.
_NEAR_TIE = {torch.bfloat16: 1.0, torch.float16: 0.25}
_NEAR_TIE_IN_FLOAT32 = 0.02
_CONTENDERS = 8
_SPARE_SPACES = 4  # tokens of whitespace that a model may add to a lead


class Matcher:
    """The match is on text: the model may spell the target with other tokens than the tokenizer does."""

    def __init__(self, forward: Forward, layout: Layout) -> None:
        self._forward, self._layout = forward, layout

    def is_plausible(self, logits: Tensor) -> bool:
        """False when the target's logits [T, V] already show that decoding strays, which saves decoding."""
        top = logits.topk(min(_CONTENDERS, logits.shape[1]))
        margin = _NEAR_TIE.get(self._forward.dtype, _NEAR_TIE_IN_FLOAT32)
        near = (top.values >= top.values[:, :1] - margin).tolist()
        target = self._layout.target
        for position, (tokens, is_near) in enumerate(zip(top.indices.tolist(), near, strict=True)):
            contenders = [token for token, close in zip(tokens, is_near, strict=True) if close]
            others = (token for token in contenders if token != target[position])
            if all(is_near) or any(
                self._verdict([*target[:position], token]) is not False for token in others
            ):
                return True
            if target[position] not in contenders:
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
        for token in islice(
            self._forward.continuation(torch.tensor(prompt, device=self._forward.device)), most
        ):
            tokens.append(token)
            if (verdict := self._verdict(tokens)) is not None:
                return verdict
        return False

    def _verdict(self, tokens: list[int]) -> bool | None:
        """None while the reply could still go either way."""
        layout = self._layout
        if tokens == layout.target[: len(tokens)]:
            return True if len(tokens) == len(layout.target) else None
        template = layout.conversation.template
        if tokens[-1] >= len(template.tokenizer):
            return False
        return layout.answer.begins(template.decode([tokens])[0])
