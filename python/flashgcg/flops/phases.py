"""Nested phases. A path holds their names, the outermost first, in one string, which is quick to hash."""

SELF_CHECK = "self-check"
NO_PHASE = "other"

_SEPARATOR = "\x1f"
_OF_A_SEARCH = frozenset(("prefill", "gradient", "candidates", "generation", "draft"))


def names_in(path: str) -> list[str]:
    return path.split(_SEPARATOR) if path else [NO_PHASE]


def entered(path: str, name: str) -> str:
    """The path of the phase `name` inside `path`."""
    if not path:
        return name
    return path if path.rpartition(_SEPARATOR)[2] == name else f"{path}{_SEPARATOR}{name}"


def innermost(path: str) -> str:
    return names_in(path)[-1]


def shown(path: str) -> str:
    """The innermost phase, except that a search's own phases yield to one that its caller opened."""
    names = names_in(path)
    return next((name for name in reversed(names) if name not in _OF_A_SEARCH), names[-1])
