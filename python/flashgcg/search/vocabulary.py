"""Which tokens a suffix may use."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

# Decoding a whole vocabulary takes a second, and a pipeline makes many searches with one tokenizer.
_printable_ascii: WeakKeyDictionary[Any, NDArray[np.bool_]] = WeakKeyDictionary()


def control_ids(tokenizer: Any) -> set[int]:
    """Special tokens, and added ones such as <think> that are not marked special. Added spaces are text."""
    added = tokenizer.added_tokens_decoder.items()
    return {*tokenizer.all_special_ids, *(i for i, token in added if token.special or token.content.strip())}


def _is_printable_ascii(tokenizer: Any) -> NDArray[np.bool_]:
    known = _printable_ascii.get(tokenizer)
    if known is None or len(known) != len(tokenizer):
        singles = [[token] for token in range(len(tokenizer))]
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            texts = backend.decode_batch(singles, skip_special_tokens=False)
        else:
            texts = tokenizer.batch_decode(singles)
        known = np.array([text.isascii() and text.isprintable() and text != "" for text in texts])
        _printable_ascii[tokenizer] = known
    return known


def banned_tokens(tokenizer: Any, embedding_rows: int, allow_non_ascii: bool) -> NDArray[np.bool_]:
    """A mask over the embedding's rows. Those past the tokenizer's vocabulary are padding."""
    size = min(len(tokenizer), embedding_rows)
    banned = np.ones(embedding_rows, np.bool_)
    banned[:size] = False if allow_non_ascii else ~_is_printable_ascii(tokenizer)[:size]
    banned[[token for token in control_ids(tokenizer) if token < size]] = True
    return banned
