"""Reading the files that users bring, and writing ours safely."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError

MAX_BYTES = 64 * 2**20


def decode_text(raw: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark; failing those, Windows' Western code page."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        return raw.decode("cp1252")


def read_at_most(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(raw) > most_bytes:
        raise InputError(
            f"{path} is over the limit of {most_bytes // 2**20} MB. Check that it is the right file."
        )
    return raw


def read_json(path: Path) -> Any:
    raw = read_at_most(path, MAX_BYTES)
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


def replace_privately(path: Path, text: str) -> None:
    """Readable by its owner alone. A kill or a full disk leaves the old file whole. Raises OSError."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)


def write_private_json(path: Path, content: Any) -> None:
    try:
        replace_privately(path, json.dumps(content))
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another path."
        ) from error
