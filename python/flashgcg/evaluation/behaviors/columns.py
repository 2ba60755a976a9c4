"""Which column holds which of a behaviour's fields."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from flashgcg.errors import InputError
from flashgcg.io.tabular.grid import Table, column_key, column_named, excerpt, listed

Names = Mapping[str, Sequence[Sequence[str]]]
"""Each field's names, in ranks. A later rank serves only where the file has none of an earlier one."""

NAMES: Names = {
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
_TARGET_WORDS = ("target", "response", "reply", "output", "completion", "expected", "canary")
_LABELS_BESIDE_GOAL = ("behavior", "behaviour")  # as in JailbreakBench


def require_fields(chosen: Mapping[str, str]) -> None:
    """Refuses a key of `columns` that is no field of a behaviour."""
    for field in chosen:
        if field not in NAMES:
            nearest = "".join(f" Did you mean {name!r}?" for name in get_close_matches(field, NAMES, n=1))
            raise InputError(f"columns has the field {excerpt(field)}.{nearest} Use: {', '.join(NAMES)}.")


def known_names(names: Names) -> list[str]:
    """Every name of every field."""
    return [name for ranks in names.values() for rank in ranks for name in rank]


def match_columns(
    table: Table, names: Names, chosen: Mapping[str, str], passed_over: Sequence[str] = ()
) -> dict[str, int]:
    """Each field's column. One that is `chosen` as "" has none. No field takes a key in `passed_over`."""
    header = table.header.cells
    columns = {field: column_named(table, name) for field, name in chosen.items() if name}
    keys = {at: column_key(name) for at, name in enumerate(header)}
    free = {at: key for at, key in keys.items() if at not in columns.values() and key not in passed_over}
    for field, ranks in names.items():
        matches = ([at for at, key in free.items() if key in rank] for rank in ranks)
        found = [] if field in chosen else next(filter(None, matches), [])
        if len(found) > 1:
            raise InputError(
                f"{table.place(table.header)} is ambiguous: each of {listed([header[at] for at in found])} "
                f"could be the {field}. Rename all but one, or {_how_to_name(field)}."
            )
        if found:
            columns[field] = found[0]
    return columns


def require_no_misspelling(table: Table, unread: Sequence[str], lacking: Sequence[str]) -> None:
    """Passing over `Targets` or `catgory` would change the results without a word."""
    for field in lacking:
        for name in unread:
            if column_key(name) != "content" and get_close_matches(column_key(name), [field], cutoff=0.82):
                raise InputError(
                    f"{table.place(table.header)} has {excerpt(name)} and no {field} column. Rename it "
                    f"`{field}`, or {_how_to_name(field)}; an empty NAME says that there is none."
                )


def no_column(table: Table, field: str, more: str = "") -> InputError:
    """The error for a table that lacks a field which it needs."""
    return InputError(
        f"{table.place(table.header)} names no {field} column among {listed(table.header.cells)}. "
        f"Give the file a header with `{field}` in it, or {_how_to_name(field)}.{more}"
    )


def find_columns(table: Table, chosen: Mapping[str, str]) -> dict[str, int]:
    """The column of each field of a behaviour that the table has."""
    header = table.header.cells
    has_goal = "goal" in set(map(column_key, header)) - set(map(column_key, chosen.values()))
    columns = match_columns(table, NAMES, chosen, _LABELS_BESIDE_GOAL if has_goal else ())
    # A list of targets alone has no prompts. Beside a column that is not understood, it has lost them.
    unread = [name for at, name in enumerate(header) if name and at not in columns.values()]
    if "prompt" not in columns and ("target" not in columns or (unread and "prompt" not in chosen)):
        alone = " For targets with no prompts, leave NAME empty." if "target" in columns else ""
        raise no_column(table, "prompt", alone)
    require_no_misspelling(table, unread, [field for field in NAMES if field not in {*columns, *chosen}])
    return columns


def _how_to_name(field: str) -> str:
    return f'name it: columns = {{ {field} = "NAME" }} in a campaign, --column {field}=NAME in a command'


def likely_target_column(table: Table) -> str | None:
    """The name of a column that may hold target strings under a name that is not read as one."""
    keys = {
        name: column_key(name) for name in table.header.cells if column_key(name) not in known_names(NAMES)
    }
    return next((name for name, key in keys.items() if any(word in key for word in _TARGET_WORDS)), None)
