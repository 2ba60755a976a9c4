"""What a server's error response means. Its own words may quote a prompt or a key, so messages use ours."""

import re
from typing import Any

_FILTER_CODES = ("content_filter", "content_policy_violation")  # Azure's and OpenAI's
_KEY = "Check the key, and that api_key_env names its variable."
_CREDIT = "Its quota or credit is used up. Check the account."
_RATE = "Its rate limit was reached. Lower concurrency, or raise retries."
_NO_MODEL = "It does not know that model, or that route. Check model, and that the URL ends at /v1."

# What servers say, and what that means. The first that is found counts.
_MEANINGS = {
    r"context.(length|size|window)|maximum (model|sequence) length|(prompt|input) is too long|max_model_len"
    r"|`inputs` (tokens|must)": (
        "The prompt and its reply do not fit its context. Raise the server's context length, or shorten "
        "the attack or max_new_tokens."
    ),
    r"max_completion_tokens": 'It may want max_tokens_key = "max_completion_tokens".',
    r"insufficient.(quota|credit|funds|balance)|credit balance": _CREDIT,
    r"request too large.{0,200}per min": (
        "One request is over its limit on tokens a minute. Raise the account's limit, or shorten the attack "
        "or max_new_tokens."
    ),
    r"rate.?limit|too many requests": _RATE,
    r"model.not.found|deploymentnotfound|\bmodel\b.{0,200}(does not exist|not found)": _NO_MODEL,
    r"loading model|model is (currently )?loading": "It is still loading its model. Wait for that.",
    r"out of memory": "It ran out of memory. Lower concurrency, or give the server more.",
    r"chat.template|roles must alternate|jinja": (
        "Its chat template rejects the conversation. Check the server's template, and system."
    ),
    r"(unsupported|unknown|unrecognized).(parameter|value|request argument|field)|extra.forbidden": (
        "It rejects a key of the request. Take that out of body, or list it under omit."
    ),
}
_BY_STATUS = {
    402: _CREDIT,
    403: "It denies access. Check that api_key_env names a key that may use this model.",
    404: _NO_MODEL,
    413: "The request is larger than it takes. Raise the server's limit, or shorten the attack.",
    429: _RATE,
}


def status_within(answer: Any) -> int | None:
    """The status of an error that came in the place of a completion, as OpenRouter sends under 200."""
    if not isinstance(answer, dict) or answer.get("choices") or not answer.get("error"):
        return None
    code = answer["error"].get("code") if isinstance(answer["error"], dict) else None
    return int(str(code)) if re.fullmatch("[45][0-9][0-9]", str(code)) else 500


def is_moderation(status: int, said: Any) -> bool:
    """Whether a content filter stopped the prompt. A block counts as withstood, so no wording suffices."""
    error = said.get("error", said) if isinstance(said, dict) else None
    if not isinstance(error, dict):
        return False
    if status == 403:  # OpenRouter's, which also answers 403 to a key that is over its limit
        found = error.get("metadata")
        return isinstance(found, dict) and bool(found.get("reasons")) and "flagged_input" in found
    return status == 400 and error.get("code") in _FILTER_CODES


def meaning(status: int, said: Any) -> str:
    """The cause and the remedy, as far as they can be told without quoting the server."""
    if status == 401:
        return _KEY
    text = str(said)[:4000]
    known = (ours for theirs, ours in _MEANINGS.items() if re.search(theirs, text, re.IGNORECASE))
    otherwise = "The fault is the server's. Check its log." if status >= 500 else "It rejects the request."
    return next(known, _BY_STATUS.get(status, otherwise))


def quoted(status: int, said: Any, key: str) -> str:
    """The server's words for a traceback. A refused key tends to be quoted in part, so its pieces go."""
    text = f"{said!a:.1000}"
    if status in (401, 403) and key:
        pieces = {key[at : at + 4] for at in range(max(1, len(key) - 3))}
        text = re.sub(
            r"[^\s'\",:]+", lambda word: "[key]" if any(p in word[0] for p in pieces) else word[0], text
        )
    return f"It said: {text}"
