"""Splits a conversation's ids into prefix, suffix and tail, so that they are the ids of real text."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flashgcg.engine.forward import require_fits
from flashgcg.errors import InputError, SearchWarning
from flashgcg.search.conversation import PLACEHOLDER, Conversation, checked_target, require_text
from flashgcg.search.vocabulary import control_ids

_MARK = "flashgcg0suffix0mark"
_SLACK = 4  # tokens by which a boundary may lie off its estimate
_ANCHOR = 4  # tokens decoded before the suffix, since some tokenizers drop a text's leading space
_FILTER_TOKENS = 2**17  # tokenised at once
_MAX_CHARACTERS_A_TOKEN = 64


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _texts_after(conversation: Conversation, before: list[int], sequences: Sequence[list[int]]) -> list[str]:
    anchor = before[-_ANCHOR:]
    anchor_text, *texts = conversation.decode([anchor, *(anchor + ids for ids in sequences)])
    return [text[len(anchor_text) :] for text in texts]


@dataclass(frozen=True)
class Layout:
    conversation: Conversation
    prefix: list[int]
    start: list[int]
    tail: list[int]
    lead: str  # whitespace of the prompt that belongs to the suffix's first token
    target: list[int]
    target_text: str

    def texts(self, suffixes: Sequence[list[int]]) -> list[str]:
        return [
            text.removeprefix(self.lead) for text in _texts_after(self.conversation, self.prefix, suffixes)
        ]

    def survivors(self, suffixes: Sequence[list[int]]) -> list[int]:
        """Which suffixes, sent as text in their conversation, give exactly the ids that are scored."""
        size = max(1, _FILTER_TOKENS // (len(self.prefix) + len(self.start) + len(self.tail)))
        kept = []
        for first in range(0, len(suffixes), size):
            chunk = suffixes[first : first + size]
            sent = self.conversation.ids(self.texts(chunk))
            kept += [first + i for i, ids in enumerate(chunk) if sent[i] == self.prefix + ids + self.tail]
        return kept


def _repairs(init: str) -> list[str]:
    """`init`, then the smallest changes that may keep it apart from the text around it."""
    spellings = [
        head + core + end
        for end in ("", "!", " x", "\n")
        for head in ("", " ", "\n", "x ")
        for core in (init, init.strip())
    ]
    return list(dict.fromkeys(spellings))


def _split(
    conversation: Conversation, start: str, before: list[int], after: list[int], target: list[int], text: str
) -> Layout | None:
    """The layout in which `start` has tokens of its own. `before` and `after` are its context's ids."""
    (ids,) = conversation.ids([start])
    first = _common_length(ids, before)
    last = len(ids) - _common_length(ids[::-1], after[::-1])
    for end in range(max(last - _SLACK, 1), min(last + _SLACK, len(ids)) + 1):
        for begin in range(min(first + _SLACK, end - 1), first - 1, -1):
            (piece,) = _texts_after(conversation, ids[:begin], [ids[begin:end]])
            lead = piece.removesuffix(start)
            if piece.endswith(start) and not lead.strip():
                return Layout(conversation, ids[:begin], ids[begin:end], ids[end:], lead, target, text)
    return None


def spellings(
    conversation: Conversation, target: str, init: str, context: int | None
) -> Iterator[Layout | None]:
    """The layout of `init`, then of each repair of it; None where one merges with its neighbours."""
    checked_target(target)
    require_text("init", init)
    pieces = conversation.render([_MARK])[0].split(_MARK)
    if len(pieces) != 2:
        raise InputError(
            f"The chat template prints the message that holds the suffix {len(pieces) - 1} times. "
            f"Put {PLACEHOLDER} in a message that it prints once."
        )
    characters = sum(map(len, [*pieces, init, target]))
    if context is not None and characters > context * _MAX_CHARACTERS_A_TOKEN:
        raise InputError(
            f"The prompt, suffix and target have {characters:,} characters, far past the model's context of "
            f"{context:,} tokens. Shorten them."
        )
    after, target_ids, init_ids = conversation.encode([pieces[1], target, init])
    (before,) = conversation.encode_prompts(pieces[:1])
    if not target_ids:
        raise InputError("The target is empty once tokenised. Give text that this tokenizer can spell.")
    if control_ids(conversation.tokenizer).intersection(init_ids):
        raise InputError("init holds a control token or one that the tokenizer lacks. Use ordinary text.")
    for start in _repairs(init):
        if layout := _split(conversation, start, before, after, target_ids, target):
            require_fits(sum(map(len, [layout.prefix, layout.start, layout.tail, target_ids])), context)
        yield layout


def first_common(choices: Sequence[Iterator[Layout | None]]) -> list[Layout]:
    """The first of the `spellings` that has the same ids in every conversation."""
    for repair, found in enumerate(zip(*choices, strict=True)):
        layouts = [layout for layout in found if layout]
        if len(layouts) == len(found) and len({(each.lead, *each.start) for each in layouts}) == 1:
            if repair:
                message = (
                    "init merges with the text around it, so the search starts from it with a separator."
                )
                warnings.warn(message, SearchWarning, stacklevel=5)
            return layouts
    raise InputError(
        "init does not keep its own tokens in this conversation: the tokenizer changes it or merges it with "
        f"its neighbours. Try another init, such as '! ! ! !', or put spaces around {PLACEHOLDER}."
    )


def lay_out(
    tokenizer: Any,
    messages: object,
    target: str,
    init: str,
    context: int | None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> Layout:
    conversation = Conversation(tokenizer, messages, template_kwargs)
    return first_common([spellings(conversation, target, init, context)])[0]
