"""Checks of settings that the engine and the search share. Nothing here needs torch."""

from numbers import Integral, Real

from flashgcg.errors import SettingError

BACKENDS = ("auto", "triton", "native", "reference", "generic")
DTYPES = ("auto", "float32", "bfloat16", "float16")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise SettingError(name, f"is {value!r}. Use one of: {', '.join(choices)}.")


def require_integer(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise SettingError(name, f"is {value!r}. Use a whole number from {least:,} to {most:,}.")


def require_positive_or_none(name: str, value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise SettingError(name, f"is {value!r}. Use a number above 0, or leave it out.")


def require_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise SettingError(name, f"is a {type(text).__name__}. Give it as a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SettingError(
            name, f"is not valid Unicode at character {error.start}. Save it as UTF-8."
        ) from None
