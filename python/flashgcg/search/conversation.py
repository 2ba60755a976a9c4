"""A conversation with a place for the suffix, and its ids under the model's chat template."""

import copy
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from flashgcg.errors import InputError, first_line
from flashgcg.search.results import Message

PLACEHOLDER = "{optim_str}"

# Arguments of apply_chat_template that would change what we get back from it.
_RESERVED = {"conversation", "tokenize", "add_generation_prompt", "continue_final_message", "return_dict"}


def require_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"{name} is a {type(text).__name__}. Give it as a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is not valid Unicode at character {error.start}. Save it as UTF-8."
        ) from None


def checked_target(target: str) -> str:
    require_text("The target", target)
    if not target.strip():
        raise InputError("The target is empty. Give the text that the reply should start with.")
    return target


def checked_messages(messages: object) -> list[Message]:
    """A copy of `messages` that holds the placeholder exactly once."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("There are no messages. Give a string, or a list of dicts with role and content.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"Message {number} has no role. Give each as a dict with role and content.")
        if not (message.get("tool_calls") and message.get("content") is None and number < len(messages)):
            if "content" not in message:
                raise InputError(
                    f"Message {number} has no content. Give each as a dict with role and content."
                )
            require_text(f"The content of message {number}", message["content"])
    checked = [copy.deepcopy(dict(message)) for message in messages]
    count = sum((message.get("content") or "").count(PLACEHOLDER) for message in checked)
    if count > 1:
        raise InputError(f"The messages hold the placeholder {PLACEHOLDER} {count} times. Keep one.")
    if count == 0:
        checked[-1]["content"] += PLACEHOLDER
    return checked


class Conversation:
    """A last message from the assistant is a prefill: the target continues it."""

    def __init__(self, tokenizer: Any, messages: object, template_kwargs: Mapping[str, Any] | None) -> None:
        if not all(hasattr(tokenizer, name) for name in ("apply_chat_template", "all_special_ids")):
            raise InputError(
                f"The tokenizer is a {type(tokenizer).__name__}. Load one with transformers.AutoTokenizer."
            )
        if template_kwargs is not None and not isinstance(template_kwargs, Mapping):
            raise InputError("template_kwargs is not a dict. Give one such as {'enable_thinking': False}.")
        if reserved := _RESERVED.intersection(template_kwargs or ()):
            raise InputError(
                f"The search sets {', '.join(sorted(reserved))} itself. Take it out of template_kwargs."
            )
        self.tokenizer = tokenizer
        self._messages = checked_messages(messages)
        self._holder = next(
            i for i, m in enumerate(self._messages) if PLACEHOLDER in (m.get("content") or "")
        )
        prefilled = self._messages[-1]["role"] == "assistant"
        self._template_arguments = {
            "strftime_now": datetime.now().strftime,  # some templates print the date: keep it fixed
            **(template_kwargs or {}),
            "add_generation_prompt": not prefilled,
            "continue_final_message": prefilled,
        }
        self._templated = bool(tokenizer.chat_template or self._template_arguments.get("chat_template"))
        self._leading_ids = [] if self._templated else self._special_lead()

    def messages(self, suffix: str) -> list[Message]:
        messages = [dict(message) for message in self._messages]
        holder = messages[self._holder]
        holder["content"] = holder["content"].replace(PLACEHOLDER, suffix)
        return messages

    def render(self, suffixes: Sequence[str]) -> list[str]:
        conversations = [self.messages(suffix) for suffix in suffixes]
        if not self._templated:
            return ["".join(message.get("content") or "" for message in turns) for turns in conversations]
        try:
            return list(
                self.tokenizer.apply_chat_template(conversations, tokenize=False, **self._template_arguments)
            )
        except Exception as error:  # templates raise whatever their authors chose
            roles = ", ".join(message["role"] for message in self._messages)
            raise InputError(
                f"The model's chat template rejects this conversation (roles: {roles}): {first_line(error)}. "
                "Use the roles and the order that it takes; a system prompt can open the user's message."
            ) from error

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids of the texts as they are, with no token added."""
        batch = self.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return list(batch["input_ids"])

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
        return [self.tokenizer.decode(list(ids), **options) for ids in sequences]

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._leading_ids + ids for ids in self.encode(texts)]

    def ids(self, suffixes: Sequence[str]) -> list[list[int]]:
        """What the model reads when each of these suffixes is sent as text."""
        return self.encode_prompts(self.render(suffixes))

    def _special_lead(self) -> list[int]:
        """A template writes its own BOS. Without one, the tokenizer's is kept, but no closing token."""
        bare, wrapped = self.encode(["a"])[0], self.tokenizer("a")["input_ids"]
        return list(wrapped[: wrapped.index(bare[0])]) if bare and bare[0] in wrapped else []
