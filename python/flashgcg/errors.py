"""What flashgcg raises and warns."""


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class SettingError(InputError):
    """A bad value of one setting. The message is the setting's name, then the `problem`."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(setting, problem)
        self.setting, self.problem = setting, problem

    def __str__(self) -> str:
        return f"{self.setting} {self.problem}"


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


def is_backend_fault(error: Exception) -> bool:
    """Whether a slower path might not raise it. Bad input and raised warnings are the user's."""
    return isinstance(error, BackendError) or not isinstance(error, InputError | Warning)
