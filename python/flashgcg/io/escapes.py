"""Showing control characters. The spaces and joiners that languages and emoji need are ordinary text."""

import re

_FLAG = "\U0001f3f4\U000e0067\U000e0062[\U000e0061-\U000e007a]{3}\U000e007f"  # such as Scotland's
_CONTROLS = (
    "\x00-\x1f\x7f-\x9f\u2028\u2029"
    "\u202a-\u202e\u2066-\u2069"  # these reorder what follows them
    "\u2061-\u2064\U000e0000-\U000e007f"  # these can spell out text that nobody sees
    "\ud800-\udfff\ufeff\ufff9-\ufffb\ufffe\uffff"
)
_TO_ESCAPE = re.compile(f"({_FLAG})|[{_CONTROLS}]")


def escaped(text: str) -> str:
    """With each control character as its backslash escape."""
    return _TO_ESCAPE.sub(lambda found: found[1] or found[0].encode("unicode_escape").decode(), text)
