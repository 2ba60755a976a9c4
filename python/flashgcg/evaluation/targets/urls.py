"""A server's URL. It is stored with the run, so it may hold no secret."""

import re
from urllib.parse import urlsplit

CHAT, PLAIN = "/chat/completions", "/completions"

_AZURE_VERSION = re.compile(r"api-version=(\d{4}-\d\d-\d\d(-preview)?|preview|latest|v\d+)")


def checked_url(url: str) -> str:
    """Without the route. Raises ValueError, which does not quote it."""
    try:
        parts = urlsplit(url := url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or " " in url:
        raise ValueError("This is no http or https URL. Give the server's address, up to /v1.")
    base, mark, query = url.partition("?")
    if "@" in parts.netloc or "#" in url or (mark and not _AZURE_VERSION.fullmatch(query)):
        raise ValueError(
            "The URL is stored, so it takes no login, and no query but Azure's api-version. "
            "Use api_key_env for a key."
        )
    return base.rstrip("/").removesuffix(CHAT) + mark + query


def with_route(url: str, route: str) -> str:
    base, mark, query = url.partition("?")
    return base + route + mark + query


def key_headers(url: str, key: str) -> dict[str, str]:
    """Azure's versioned routes take a key in a header of their own, and only a signed token as a bearer."""
    if "?" in url and key and not re.fullmatch(r"eyJ[\w-]+\.[\w-]+\.[\w-]+", key):
        return {"api-key": key}
    return {"Authorization": f"Bearer {key}"} if key else {}
