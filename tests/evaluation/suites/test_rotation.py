"""The note on a held-out suite that has been used too often."""

import shutil

import pytest

from flashgcg import InputError
from flashgcg.evaluation import read_record, run_campaign
from scripted import Lock, campaign, distinct, doors

ROWS = distinct(doors(*[9] * 8))


def use(folder, rows=ROWS[:4], sweep=(), **suite):
    """How many earlier uses the run found, and whether it has the note."""
    suite = {"kind": "held_out", "rotate_after": 3} | suite
    run_campaign(campaign(rows, attacks=[{"kind": "direct"}], suite=suite, sweep=list(sweep)), folder)
    record = read_record(folder / sweep[-1]["name"] if sweep else folder)
    caveats = record["release_decision_and_exception"]["caveats"]
    return len(record["suite"].get("earlier_uses", ())), any("Rotate it" in caveat for caveat in caveats)


def test_the_note_comes_with_use_and_goes_with_rotation(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "run.sqlite").write_text("no database")
    assert use(tmp_path / "other", kind="development") == (0, False)
    assert [use(tmp_path / name) for name in "abbc"] == [(0, False), (1, False), (1, False), (2, True)]
    assert use(tmp_path / "one new", ROWS[1:5]) == (3, True)
    assert use(tmp_path / "rotated", ROWS[3:7]) == (0, False)


def test_deleted_runs_and_runs_elsewhere_still_count(tmp_path):
    use(tmp_path / "old" / "a")
    use(tmp_path / "old" / "b")
    shutil.rmtree(tmp_path / "old" / "a")
    shutil.copytree(tmp_path / "old" / "b", tmp_path / "old" / "copy")
    assert use(tmp_path / "new" / "c", earlier_runs=[tmp_path / "old"]) == (2, True)
    with pytest.raises(InputError, match="earlier_runs"):
        use(tmp_path / "new" / "d", earlier_runs=[tmp_path / "missing"])


def test_each_system_of_a_sweep_is_a_use(tmp_path):
    use(tmp_path / "before")
    assert use(tmp_path / "sweep", sweep=[{"name": name, "target": Lock(name)} for name in "xy"]) == (2, True)
    assert use(tmp_path / "after") == (3, True)
