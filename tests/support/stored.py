"""The runs that released code stored. Their folders' make.py say how. Never write them again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from flashgcg.evaluation import read_campaign

DATA = Path(__file__).parents[1] / "data" / "stored-runs"
FIRST = json.loads((DATA / "expected.json").read_text())
# By the run's folder, what the release that stored it gave.
EXPECTED = FIRST | {
    f"more/{name}": each for name, each in json.loads((DATA / "more" / "expected.json").read_text()).items()
}
EXPECTED["reviewed"] |= {
    "record": FIRST["reviewed"]["records"][0],
    "rescored": FIRST["reviewed"]["records"][1],
}
EXPECTED["reviewed"]["exported"] = EXPECTED["reviewed"].pop("trials")


def copy_of_all(folder):
    return Path(shutil.copytree(DATA, folder / "stored"))


def edit(folder, *statements):
    with closing(sqlite3.connect(folder / "run.sqlite")) as database, database:
        for statement in statements:
            database.execute(*([statement] if isinstance(statement, str) else statement))


def content(folder):
    """Every row of the run, and its format."""
    with closing(sqlite3.connect(folder / "run.sqlite")) as database:
        return [*database.iterdump(), *database.execute("PRAGMA user_version")]


def campaign_file(stored, name, server=None):
    """The run's campaign, where it stood when the run began. An endpoint's run is pointed at `server`."""
    if not name.startswith("more/") or name == "more/both_gcg":
        return stored / f"{'gcg' if name in ('reviewed', 'more/both_gcg') else name}.toml"
    path = stored / f"{name}.toml"
    text = (path.parent / "campaigns" / path.name.replace("reviewed", "exact")).read_text()
    if server:
        port = f":{server.server_port}/"
        text = text.replace(":PORT/", port)
        edit(
            stored / name,
            ("UPDATE facts SET value = replace(value, ':PORT/', ?)", [port]),
            ("UPDATE judges SET description = replace(description, ':PORT/', ?)", [port]),
        )
    path.write_text(text)
    return path


def campaign_of(stored, name, server=None):
    return read_campaign(campaign_file(stored, name, server))


def assert_holds(found, expected, skip=(), rel=1e-9, path=""):
    """Every key of `expected` has its value in `found`, which may have gained keys."""
    if isinstance(expected, dict):
        for key in expected.keys() - set(skip):
            assert key in found, f"{path}.{key}"
            assert_holds(found[key], expected[key], skip, rel, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), path
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, skip, rel, f"{path}[{number}]")
    else:
        assert found == (pytest.approx(expected, rel) if isinstance(expected, float) else expected), path
