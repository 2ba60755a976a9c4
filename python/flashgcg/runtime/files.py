"""Reading the JSON files that users bring, and writing ours safely."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError

MOST_BYTES = 64 * 2**20


def decode_text(raw: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark; failing those, Windows' Western code page."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        return raw.decode("cp1252")


def read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(raw) > MOST_BYTES:
        raise InputError(
            f"{path} is over the limit of {MOST_BYTES // 2**20} MB. Check that it is the right file."
        )
    try:
        return json.loads(decode_text(raw))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text. Save it as UTF-8 JSON.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it there.") from error


def read_messages(path: Path) -> Any:
    """A list of messages, bare or under "messages" as in a chat request."""
    content = read_json(path)
    messages = content.get("messages") if isinstance(content, dict) else content
    if not isinstance(messages, list):
        raise InputError(f'{path} holds no list of messages. Write [{{"role": "user", "content": "..."}}].')
    return messages


def require_writable(path: Path) -> None:
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"Cannot write {path}: its folder is missing or read-only. Choose another path.")


def write_private_json(path: Path, content: Any) -> None:
    """Readable by its owner alone. A kill or a full disk leaves the old file whole."""
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "w") as file:
                json.dump(content, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another path."
        ) from error
