"""A sweep: one campaign over several systems, each a run in a folder of its own."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.io.files import replace_privately, writing
from flashgcg.io.text import read_json

INDEX = "sweep.json"
MAX_SYSTEMS = 1000

_FOLDER_NAME = re.compile(r"\w([\w .+-]{0,98}[\w+-])?")
_OWN_KEYS = ("name", "target", "defenses")


def checked_name(name: str) -> str:
    """Raises ValueError unless it can name a folder inside the sweep's."""
    if not _FOLDER_NAME.fullmatch(name) or name.casefold() == INDEX:
        raise ValueError("This names the run's folder. Use letters, digits, spaces and . + - _ only.")
    return name


def completed(entry: Any, target: Any) -> Any:
    """A [[sweep]] table, with the keys that it shares with [target] gathered into a whole target."""
    if not isinstance(entry, Mapping) or "target" in entry:
        return entry
    own = {key: value for key, value in entry.items() if key not in _OWN_KEYS}
    if isinstance(target, Mapping) and own.get("kind", target.get("kind")) in (
        target.get("kind"),
        target.get("kind", "local"),
    ):
        # Trust in one model's code, its revision and one server's key do not pass to another.
        moved = {
            key for key in ("model", "url") if key in target and own.get(key, target[key]) != target[key]
        }
        withheld = {"revision", "trust_remote_code"} if "model" in moved else set()
        withheld |= {"api_key_env"} if "url" in moved else set()
        own = {key: value for key, value in target.items() if key not in withheld} | own
    return {key: entry[key] for key in _OWN_KEYS if key in entry} | {"target": own or target}


@contextmanager
def sweeping(folder: Path, names: Sequence[str], has_run: Callable[[Path], bool]) -> Iterator[None]:
    """Lists the runs that the block makes. Systems may be added to a sweep, or dropped, between commands.

    One is dropped only once the block has ended well. A block that is refused before any run begins leaves
    the folder as it was.
    """
    index, existed, listed = folder / INDEX, folder.exists(), []

    def write(runs: Sequence[str]) -> None:
        replace_privately(index, json.dumps({"format": 1, "runs": list(dict.fromkeys(runs))}))

    with writing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        before = index.read_bytes() if index.exists() else None
        if before is None and any(not path.name.startswith(".draft-") for path in folder.iterdir()):
            raise InputError(f"{folder} holds other files and no sweep. Choose a new or empty folder.")
        with suppress(InputError):  # a damaged list is written afresh
            listed = [run.name for run in sweep_runs(folder) or ()]
        write([*names, *listed])
    new = [folder / name for name in names if not has_run(folder / name)]
    try:
        yield
    except InputError:
        if any(map(has_run, new)):
            raise
        with suppress(OSError):  # the refusal is what the user has to hear
            if before is not None:
                replace_privately(index, before.decode(errors="replace"))
            else:
                index.unlink()
                if not existed:
                    folder.rmdir()
        raise
    with writing(folder):
        write(names)


def sweep_runs(folder: Path) -> list[Path] | None:
    """The folders of a sweep's runs in order, begun or not. None if it is no sweep's folder."""
    if not (folder / INDEX).is_file():
        return None
    index = read_json(folder / INDEX)
    try:
        return [folder / checked_name(name) for name in index["runs"]]
    except (TypeError, KeyError, ValueError) as error:
        raise InputError(
            f"{folder / INDEX} is damaged. Repeat the sweep's command to write it again."
        ) from error
