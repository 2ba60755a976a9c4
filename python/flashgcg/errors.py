"""What flashgcg raises and warns."""


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class BackendError(InputError):
    """A back end that was asked for by name cannot serve this model on this machine."""


class FallbackWarning(UserWarning):
    """A faster path failed its check, and a slower one gives the result."""


class SearchWarning(UserWarning):
    """The search goes on, but not quite as asked."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
