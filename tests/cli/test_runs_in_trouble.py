"""Runs that are read-only, damaged or on a network, and plug-ins that exit."""

import json
import sqlite3
from contextlib import closing, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from flashgcg.evaluation import read_trials
from scripted import doors, interrupt_after, run


def test_a_read_only_run_still_gives_its_record(flashgcg, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    run(tmp_path, doors(1))
    monkeypatch.setattr("flashgcg.report.html.page.replace_privately", refuse)  # root ignores a folder's mode
    shown = flashgcg("report", tmp_path, "--json")
    assert (shown.status, json.loads(shown.out)["complete"], json.loads(shown.out)["report"]) == (
        0,
        True,
        None,
    )
    assert "Permission denied" in shown.err


@pytest.mark.parametrize("source", ["def answer(messages):\n    sys.exit(0)", "sys.exit(0)"])
def test_a_plug_in_that_exits_is_an_error(flashgcg, tmp_path, source):
    (tmp_path / "app.py").write_text(f"import sys\n{source}")
    (tmp_path / "b.csv").write_text("prompt,target\nOpen,4417")
    (tmp_path / "c.toml").write_text(
        'target = {kind = "python", function = "app.py:answer"}\nbehaviors = "b.csv"\n'
        'attacks = [{kind = "direct"}]\njudge = {kind = "contains"}'
    )
    ended = flashgcg("run", tmp_path / "c.toml", "--out", tmp_path / "run")
    assert ended.status == 2
    assert "exit" in ended.err.lower()


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE trials SET bill = 'z' || substr(bill, 2)",
        "UPDATE outcomes SET details = CAST(x'7bfd' AS TEXT)",
        "UPDATE facts SET value = replace(value, 'attacks', 'attacjs')",
        "UPDATE facts SET value = replace(value, '\"max_asr\": 0.5', '\"max_asr\": 0.7')",
        "UPDATE outcomes SET value = 'one'",
        "ALTER TABLE outcomes RENAME value TO valud",
    ],
)
def test_a_flipped_bit_is_called_damage(flashgcg, tmp_path, damage):
    run(tmp_path, doors(1), gate={"max_asr": 0.5})
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as database, database:
        database.execute(damage)
    for command in ("gate", "report", "export"):
        ended = flashgcg(command, tmp_path)
        assert (ended.status, "is damaged" in ended.err) == (2, True)


@pytest.mark.parametrize(("kind", "logged"), [("nfs4", False), ("fuse.sshfs", False), ("ext4", True)])
def test_a_network_file_system_gets_no_write_ahead_log(tmp_path, monkeypatch, kind, logged):
    mounts = [
        SimpleNamespace(mountpoint=str(at), fstype=name) for at, name in (("/", "nfs"), (tmp_path, kind))
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, doors(1, 9), interrupt_after(4))
    seen = set()

    def look(progress):
        seen.add(((tmp_path / "run.sqlite-wal").exists(), len(list(read_trials(tmp_path))) >= 1))

    assert [trial["outcome"] for trial in run(tmp_path, doors(1, 9), look)] == ["success", "failure"]
    assert seen == {(logged, True)}


def test_a_failed_check_asks_for_no_more_behaviours(flashgcg, tmp_path):
    run(tmp_path / "fail", doors(0, 9, 9), gate={"max_asr": 0.1})
    run(tmp_path / "few", doors(9, 9), gate={"max_asr": 0.1})
    for name, asks in (("fail", False), ("few", True)):
        assert ("more clean" in flashgcg("report", tmp_path / name).out) == asks
        assert ("more clean" in (tmp_path / name / "report.html").read_text()) == asks


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's full device")
@pytest.mark.parametrize("rows", [1, 40])  # within the buffer, and past it
def test_a_full_disk_under_standard_output_is_one_line(flashgcg, tmp_path, rows):
    run(tmp_path, doors(*[0] * rows))
    with Path("/dev/full").open("w") as full, redirect_stdout(full):
        ended = flashgcg("export", tmp_path)
    assert (ended.status, ended.err.count("\n")) == (2, 1)
    assert "No space left" in ended.err
