"""A long text in overlapping pieces, for a model that reads only so much."""

from typing import Any


def window_starts(length: int, size: int) -> list[int]:
    """Windows share a quarter, so that a short passage stands whole in one. The last ends with the text."""
    return [*range(0, length - size, size - size // 4), max(0, length - size)]


def token_windows(tokenizer: Any, text: str, size: int) -> list[str]:
    """Pieces of `size` tokens that cover the text."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) <= size:
        return [text]
    return [str(tokenizer.decode(ids[at : at + size])) for at in window_starts(len(ids), size)]
