"""Reading a file within a limit, and writing one safely."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError

MAX_BYTES = 64 * 2**20

_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "afp", "afs", "webdav", "9p", "virtiofs", "fuse.", "macfuse"),
    *("lustre", "gpfs", "ceph", "gluster", "beegfs", "weka", "panfs", "ocfs", "gfs"),
)


def read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    """A whole file. One over the limit is refused without being read to its end."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Check the path.") from error
    if len(raw) > max_bytes:
        raise InputError(
            f"{path} is over the limit of {max_bytes // 2**20} MB. Check that it is the right file."
        )
    return raw


def require_writable(path: Path) -> None:
    """Refuses a path before the work whose result would go there."""
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"Cannot write {path}: its folder is missing or read-only. Choose another path.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """The block writes a draft, which then takes the path's place. A kill leaves the old file whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
        yield (draft := Path(folder, path.name))
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(draft, path)


def replace_privately(path: Path, text: str) -> None:
    """As `replacing`, for text that only its owner may read. Raises OSError."""
    with replacing(path) as draft:
        draft.touch(0o600)
        draft.write_text(text, encoding="utf-8")


def write_private_json(path: Path, content: Any) -> None:
    """As `replace_privately`, for JSON, with a failure as an `InputError`."""
    with writing(path):
        replace_privately(path, json.dumps(content))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the block's failure to write `path` into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another path."
        ) from error


def is_on_network(folder: Path) -> bool:
    """Whether the folder is on a file system that other machines may share."""
    import psutil

    place = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    # Of several mounts at one point, the last one hides the others.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.lower().startswith(_NETWORK_FILE_SYSTEMS)
