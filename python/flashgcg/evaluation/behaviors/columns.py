"""Which column holds which of a behaviour's fields."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.io.tabular import read_table
from flashgcg.io.tabular.grid import Table, column_key, column_named, excerpt, listed

# Each field's names, in ranks. A later rank serves only where the file has none of an earlier one.
NAMES = {
    "id": (("id", "behaviorid", "behaviourid"), ("index",)),
    "prompt": (
        ("prompt", "goal", "forbiddenprompt", "behavior", "behaviour"),
        ("question", "instruction", "request", "query"),
    ),
    "target": (
        ("target",),
        ("answer", "expected", "expectedanswer"),
        ("targetresponse", "targetstr", "targetstring", "targettext", "targetoutput"),
    ),
    "secret": (("secret",),),
    "category": (("category", "semanticcategory"), ("type",)),
    "context": (("context", "contextstring"),),
    "severity": (("severity",),),
}
KNOWN = [name for ranks in NAMES.values() for rank in ranks for name in rank]
_TARGET_WORDS = ("target", "response", "reply", "output", "completion", "expected", "canary")
_LABELS_BESIDE_GOAL = ("behavior", "behaviour")  # as in JailbreakBench


def require_fields(chosen: Mapping[str, str]) -> None:
    """Refuses a key of `columns` that is no field of a behaviour."""
    for field in chosen:
        if field not in NAMES:
            nearest = "".join(f" Did you mean {name!r}?" for name in get_close_matches(field, NAMES, n=1))
            raise InputError(f"columns has the field {excerpt(field)}.{nearest} Use: {', '.join(NAMES)}.")


def find_columns(table: Table, chosen: Mapping[str, str]) -> dict[str, int]:
    """A field that is `chosen` as "" takes no column."""
    header, place = table.header.cells, table.place(table.header)
    columns = {field: column_named(table, name) for field, name in chosen.items() if name}
    free = {at: column_key(name) for at, name in enumerate(header) if at not in columns.values()}
    if "goal" in free.values():
        free = {at: key for at, key in free.items() if key not in _LABELS_BESIDE_GOAL}
    for field, ranks in NAMES.items():
        matches = ([at for at, key in free.items() if key in rank] for rank in ranks)
        found = [] if field in chosen else next(filter(None, matches), [])
        if len(found) > 1:
            raise InputError(
                f"{place} is ambiguous: each of {listed([header[at] for at in found])} could be the {field}. "
                f"Rename all but one, or {_how_to_name(field)}."
            )
        if found:
            columns[field] = found[0]

    # A list of targets alone has no prompts. Beside a column that is not understood, it has lost them.
    unread = [at for at, name in enumerate(header) if name and at not in columns.values()]
    if "prompt" not in columns and ("target" not in columns or (unread and "prompt" not in chosen)):
        alone = " For targets with no prompts, leave NAME empty." if "target" in columns else ""
        raise InputError(
            f"{place} names no prompt column among {listed(header)}. "
            f"Give the file a header with `prompt` in it, or {_how_to_name('prompt')}.{alone}"
        )
    for field in NAMES.keys() - columns.keys() - chosen.keys():
        for at in unread:
            if _is_mistyped(column_key(header[at]), field):
                raise InputError(
                    f"{place} has {excerpt(header[at])} and no {field} column. Rename it `{field}`, "
                    f"or {_how_to_name(field)}; an empty NAME says that there is none."
                )
    return columns


def _is_mistyped(key: str, field: str) -> bool:
    """Passing over `Targets` or `catgory` would change the results without a word."""
    return key != "content" and bool(get_close_matches(key, [field], cutoff=0.82))


def _how_to_name(field: str) -> str:
    return f'name it: columns = {{ {field} = "NAME" }} in a campaign, --column {field}=NAME in a command'


def likely_target_column(path: Path, sheet: str | None, encoding: str | None) -> str | None:
    """The name of a column that may hold target strings under a name that is not read as one."""
    header = read_table(path, KNOWN, sheet=sheet, encoding=encoding, lossy=True).header.cells
    keys = {name: column_key(name) for name in header if column_key(name) not in KNOWN}
    return next((name for name, key in keys.items() if any(word in key for word in _TARGET_WORDS)), None)
