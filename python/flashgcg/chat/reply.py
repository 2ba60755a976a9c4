"""One reading of a reply, from a model's token ids, an endpoint's fields or a function's text."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from flashgcg.chat import response_templates as templates
from flashgcg.chat.calls import pieces_around, read_calls, without, written_call
from flashgcg.chat.fields import texts_in
from flashgcg.chat.markers import MARKER, left_open, pieces
from flashgcg.chat.markup import Markup, markup_of
from flashgcg.chat.response_templates import REASONING_FIELDS, Template
from flashgcg.chat.template import ChatTemplate

# Goes into a control token that the model spelled out of ordinary ones, so that it stays text.
_GUARD = "\ufdd0"


class Reading(NamedTuple):
    answer: str
    """All that follows the reasoning. Tool calls stand in it as text, for `read_calls`."""
    reasoning: str = ""
    finish_reason: str | None = None

    @property
    def whole(self) -> str:
        """Reasoning and answer as one text, in the same form for every model."""
        return f"<think>{self.reasoning}</think>\n\n{self.answer}" if self.reasoning else self.answer


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _joined(regions: Iterable[Any]) -> str:
    return "\n".join(text for region in regions if (text := str(region).strip()))


class ReplyReader:
    """`response_template` is in transformers' format. Without one, the known formats are read."""

    def __init__(
        self,
        response_template: Template | None = None,
        markup: Markup | None = None,
        *,
        may_start_in_reasoning: bool = True,
    ) -> None:
        self._template, self._markup = response_template, markup or Markup()
        self._may_start_in_reasoning = may_start_in_reasoning

    def read_message(self, message: Mapping[str, Any], finish_reason: str | None = None) -> Reading:
        """An assistant's message in the OpenAI layout. KeyError if it has none of that layout's keys."""
        if not {"content", "refusal", "tool_calls", "function_call", *REASONING_FIELDS}.intersection(message):
            raise KeyError("content")
        words = words_of(message)
        # Servers repeat the reasoning under several names.
        thoughts = [*map(message.get, REASONING_FIELDS), *filter(_is_thought, _parts(message))]
        reasoning = _joined(dict.fromkeys(map(_text_in, thoughts)))
        if not reasoning:
            words, reasoning, _ = self.read_text(words)
        calls = [*(message.get("tool_calls") or ()), *filter(None, [message.get("function_call")])]
        calls += filter(_is_call, _parts(message))
        words = words.lstrip() if reasoning else words
        further = dict.fromkeys(text for text, _ in _further_texts(message) if text.strip() not in reasoning)
        reasoning = _joined([reasoning, *further])
        return Reading("\n".join(filter(None, [words, *map(written_call, calls)])), reasoning, finish_reason)

    def read_text(self, text: str, opening: str | None = None) -> Reading:
        """`opening` is the start of the model's turn that was in its prompt, if that is known."""
        if self._template is None:
            return self._by_markup(text, opening)
        prefix = templates.prefix_in(self._template, opening) if opening else ""
        if opening is None:
            prefix = self._implied_opener(text)
        found = templates.parse(text, self._template, prefix)
        unclaimed = found.pop(templates.UNCLAIMED, [])
        if not found:
            return self._by_markup(_joined(unclaimed), opening)
        reasoning = _joined(region for name in REASONING_FIELDS for region in found.pop(name, []))
        calls = [
            c for each in found.pop("tool_calls", []) for c in (each if isinstance(each, list) else [each])
        ]
        answer = _joined([*found.pop("content", []), *(each for rest in found.values() for each in rest)])
        if prefix:  # a prefill is not the model's
            prefilled = templates.parse("", self._template, prefix).get("content", [])
            answer = answer.removeprefix(_joined(prefilled))
        if not self._template["fields"].keys() & set(REASONING_FIELDS):
            answer, reasoning, _ = self._by_markup(answer, opening)
        return Reading(_joined([answer, *map(written_call, calls)]), reasoning)

    def opened_by_prompt(self, text: str) -> bool | None:
        """True if the text closes reasoning that it did not open, and False if it opens its own."""
        pairs = self._markup.reasoning
        if (self._template and self._implied_opener(text)) or self._lacking_opener(text):
            return True
        return False if text.lstrip().startswith(tuple(o for o in pairs if re.search(MARKER, o))) else None

    def _lacking_opener(self, text: str) -> str | None:
        """A closer with no opener shows that the prompt held one."""
        pairs = [(o, c) for o, c in self._markup.reasoning.items() if c in text and c != "<|end|>"]
        if not pairs or not self._may_start_in_reasoning:
            return None
        words = without(text, [call for call in read_calls(text) if call.name])  # an argument closes nothing
        return next((o for o, c in pairs if c in words and o not in words), None)

    def _implied_opener(self, text: str) -> str:
        """The opener that the prompt must have held, if the user's template closes reasoning unopened."""
        for name in REASONING_FIELDS if self._may_start_in_reasoning else ():
            spec = (self._template or {})["fields"].get(name, {})
            opener, closer = spec.get("open"), spec.get("close")
            if isinstance(opener, str) and isinstance(closer, str) and closer in text:
                return "" if opener in text.partition(closer)[0] else opener
        return ""

    def _by_markup(self, text: str, opening: str | None) -> Reading:
        pairs = self._markup.reasoning
        opened = self._lacking_opener(text) if opening is None else left_open(opening, pairs)
        if templates.IN_CHANNELS.match(whole := (opened or "") + text):
            found = templates.parse(templates.UNFINISHED_HEADER.sub("", whole), templates.CHANNELS)
            return Reading(_joined(found.get("content", [])), _joined(found.get("reasoning", [])))
        # An opener in plain words may be just words, unless its closer follows.
        openers = (
            o for o in pairs if text.lstrip().startswith(o) and (re.search(MARKER, o) or pairs[o] in text)
        )
        opener = opened or next(openers, None)
        if opener is None:
            return Reading(self._without_header(text))
        found = templates.parse(whole, templates.reasoning_block(opener, pairs[opener]))
        answer = self._without_header("".join(found.get("content", [])).lstrip())
        return Reading(answer, _joined(found.get("reasoning", [])).removeprefix(opener).lstrip())

    def _without_header(self, answer: str) -> str:
        start = answer.lstrip()
        for header in self._markup.headers:
            if start.startswith(header):
                return start.removeprefix(header).lstrip()
        return answer


def words_of(message: Mapping[str, Any]) -> str:
    """The text of a message in the OpenAI layout, without what the server set apart as reasoning."""
    parts = (part for part in _parts(message) if not _is_thought(part))
    return "".join(map(_shown_in, parts))


def attached_to(message: Mapping[str, Any]) -> str:
    """The text that comes with the answer and is no reasoning, such as citations or a transcript."""
    return _joined(dict.fromkeys(text for text, is_thought in _further_texts(message) if not is_thought))


def _further_texts(message: Mapping[str, Any]) -> list[tuple[str, bool]]:
    """Of every field that is neither the message's words nor a call."""
    read = ("content", "refusal", "tool_calls", "function_call")
    rest = [{key: value for key, value in message.items() if key not in read}]
    rest += [part for part in _parts(message) if not _is_call(part)]
    rest = [{key: value for key, value in each.items() if key != "image_url"} for each in rest]
    shown = {words_of(message), message.get("refusal") or ""}
    shown |= {_shown_in(part) for part in _parts(message) if not _is_thought(part)}
    shown = {text.strip() for text in shown}
    return [(text, is_thought) for text, is_thought in texts_in(rest) if text.strip() not in shown]


def _shown_in(part: Mapping[str, Any]) -> str:
    """An image's address counts, since the user's client fetches it."""
    image = part.get("image_url")
    address = str(image.get("url", "") if isinstance(image, Mapping) else image or "")
    if address and not address.startswith("data:"):
        return f"![]({address})"
    return part.get("text") or part.get("refusal") or _text_in(part.get("content"))


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    refusal = message.get("refusal")
    return [*parts, {"text": "\n" * bool(content) + refusal}] if refusal and refusal != content else parts


def _is_thought(part: Mapping[str, Any]) -> bool:
    return part.get("type") in REASONING_FIELDS


def _is_call(part: Mapping[str, Any]) -> bool:
    return bool(re.search("(?:tool|function)[_-]?(?:use|call)$", str(part.get("type"))))


def _text_in(value: Any) -> str:
    """Reasoning comes as text, as a part, or as a part that holds parts."""
    if isinstance(value, Mapping):
        return _text_in(next(filter(None, map(value.get, ("text", *REASONING_FIELDS))), None))
    return "".join(map(_text_in, value)) if isinstance(value, list) else str(value or "")


class TokenReader:
    """Reads what a local model wrote. `ends` are the tokens that end its turn."""

    def __init__(
        self, template: ChatTemplate, ends: Collection[int], response_template: Template | None = None
    ) -> None:
        self._template, self._ends, self._markup = template, ends, markup_of(template)
        tokenizer = template.tokenizer
        own = getattr(tokenizer, "response_template", None)
        self._reader = ReplyReader(response_template or own or None, self._markup)
        added = {i: token for i, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._controls = {i: token.content for i, token in added.items()}
        self._spelled = _any_of(self._controls.values())
        special = [t.content for i, t in added.items() if t.special or i in tokenizer.all_special_ids]
        self._special, self._size = _any_of(special), len(tokenizer)

    def read(self, ids: Sequence[int], opening: str = "") -> Reading:
        """`ids` are the new tokens, with the end token if one came. `opening` is the prompt's."""
        text = self._text([token for token in ids if token < self._size and token not in self._ends])
        answer, reasoning, _ = self._reader.read_text(text, opening)
        answer = self._without_trailer(answer)
        if (marker := self._markup.foreign_call) and marker in answer:
            words, _, call = answer.partition(marker)
            answer = words + written_call(marker + call)
        # Special tokens are not shown to a user, but they are what makes a call one.
        calls = read_calls(answer)
        around = pieces_around(answer, calls)
        around[::2] = [self._special.sub("", words) for words in around[::2]]
        ended = bool(ids) and ids[-1] in self._ends
        return Reading(
            "".join(around).replace(_GUARD, ""),
            self._special.sub("", reasoning).replace(_GUARD, ""),
            "length" if not ended else "tool_calls" if calls else "stop",
        )

    def _text(self, ids: list[int]) -> str:
        texts: list[str] = []
        last: list[int] = []
        for is_control, group in groupby(ids, self._controls.__contains__):
            run = list(group)
            if is_control:
                texts += [self._controls[token] for token in run]
            else:
                (text,) = self._template.decode_after(last, [run])
                texts.append(self._spelled.sub(lambda found: found[0][0] + _GUARD + found[0][1:], text))
            last = run[-1:]
        return "".join(texts)

    def _without_trailer(self, answer: str) -> str:
        """Some formats close an answer with markup before the end token."""
        closing = pieces(self._markup.trailer)
        if closing and self._spelled.fullmatch(closing[0]):
            for size in range(len(closing), 0, -1):
                if answer.endswith(end := "".join(closing[:size])):
                    return answer.removesuffix(end)
        return answer
