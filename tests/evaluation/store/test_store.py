import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from flashgcg import InputError
from flashgcg.evaluation import read_campaign, read_record, read_trials, rescore, run_campaign
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.writer import Writer
from flashgcg.report.html.page import build_report
from scripted import FORMAT_1, Knocker, Lock, columns, doors, everything, interrupt_after, run, write_campaign


@pytest.mark.long
def test_twenty_kills_lose_nothing_and_change_nothing(tmp_path):
    script = Path(__file__).with_name("killed_runs.py")
    environment = os.environ | {"PYTHONPATH": str(script.parents[2] / "support"), "OMP_NUM_THREADS": "1"}
    kills = json.loads(
        subprocess.check_output([sys.executable, script, tmp_path], env=environment, timeout=300)
    )
    assert [kill["status"] for kill in kills] == [-signal.SIGKILL] * 20
    assert all(kill["stored"] >= kill["told"] for kill in kills)
    assert everything(tmp_path / "killed") == everything(tmp_path / "unbroken")
    trials = list(read_trials(tmp_path / "killed"))
    assert {trial["outcome"] for trial in trials} == {"success", "failure"}
    assert {"gcg", "fast", "random"} <= {trial["attack"] for trial in trials if "redone" in trial["costs"]}


@pytest.mark.parametrize("pages", [3, 22])
def test_a_full_disk_stops_the_run_and_it_resumes(tmp_path, monkeypatch, pages):
    def nearly_full(*arguments, **options):  # SQLite then fails as it does on a full disk
        connection = connect(*arguments, **options)
        connection.execute(f"PRAGMA max_page_count = {pages}")
        return connection

    connect, rows, saves = sqlite3.connect, doors(*range(12)), []
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", nearly_full)
        with pytest.raises(InputError, match=r"disk is full.*What was saved is kept"):
            run(tmp_path / "full", rows, saves.append)
    assert bool(saves) == (pages > 3)
    run(tmp_path / "full", rows, saves.append)
    unbroken = []
    run(tmp_path / "unbroken", rows, unbroken.append)
    assert saves == unbroken
    assert everything(tmp_path / "full") == everything(tmp_path / "unbroken")


def test_a_second_writer_is_refused_and_a_reader_is_not(tmp_path):
    def meanwhile(progress):
        if progress.finished == 1 and progress.outcome:
            for write in (lambda: run(tmp_path, doors(1, 2)), lambda: rescore(tmp_path, {"kind": "refusal"})):
                with pytest.raises(InputError, match="Another process is writing"):
                    write()
            seen.append(read_record(tmp_path)["release_decision_and_exception"]["decision"])

    seen = []
    assert columns(run(tmp_path, doors(1, 2), meanwhile), "outcome") == [("success",)] * 2
    assert seen == ["unfinished"]


def test_a_run_is_open_to_its_owner_alone(tmp_path):
    def note_modes(_):
        modes.update(path.stat().st_mode & 0o777 for path in (tmp_path / "new" / "run").iterdir())

    modes, mask = set(), os.umask(0)
    try:
        (tmp_path / "empty").mkdir(0o777)
        run(tmp_path / "empty", doors(1))
        run(tmp_path / "new" / "run", doors(1), note_modes)
    finally:
        os.umask(mask)
    assert modes == {0o600}
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in ("empty", "new/run")} == {0o700}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"behaviors": doors(3, 5)}, "The behaviour file has changed"),
        ({"gate": {"max_asr": 0.9}}, "gate.max_asr was None and is 0.9"),
        ({"trials": {"seeds": 2}}, r"trials.seeds was \[0\] and is \[0, 1\]"),
        ({"target": Lock("other")}, "target.name was 'lock' and is 'other'"),
        ({"attacks": [Knocker(steps=6)]}, "attacks.knocker.steps was 5 and is 6"),
        ({"judge": {"kind": "prefix"}}, "judge.kind"),
    ],
)
def test_a_changed_campaign_is_refused_with_the_reason(tmp_path, change, message):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, doors(3, 4), interrupt_after(2))
    before = everything(tmp_path)
    with pytest.raises(InputError, match=message):
        run(tmp_path, **{"behaviors": doors(3, 4)} | change)
    assert everything(tmp_path) == before


def test_other_weights_under_the_same_name_are_refused_and_a_comment_is_not(tmp_path, chat, chat_folder):
    path = write_campaign(tmp_path, "model")
    shutil.copytree(chat_folder, tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        run_campaign(read_campaign(path), tmp_path / "run", on_progress=interrupt_after(1))
    path.write_text(f"# a comment\n{path.read_text()}")
    with pytest.raises(KeyboardInterrupt):
        run_campaign(read_campaign(path), tmp_path / "run", on_progress=interrupt_after(1))
    chat[0].model.layers[1].mlp.up_proj.weight.data[5, 5] += 0.001
    chat[0].save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=r"The model has changed.*weights"):
        run_campaign(read_campaign(path), tmp_path / "run")


def test_a_complete_run_only_checks_that_the_system_is_the_same(tmp_path):
    first, target = run(tmp_path, doors(1)), Lock()
    assert run(tmp_path, doors(1), target=target) == first
    assert [text for text, _ in target.asked] == [first[0]["messages"][-1]["content"]]


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        run(tmp_path, doors(1))
    assert ([path.name for path in tmp_path.iterdir()], tmp_path.stat().st_mode & 0o777) == (
        ["notes.txt"],
        0o755,
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("PRAGMA user_version = 3", "has format 3.*Upgrade flashgcg"),
        ("PRAGMA application_id = 5", "another program"),
        ("", "damaged"),
    ],
)
def test_a_store_that_is_not_ours_to_read_is_refused_and_kept(tmp_path, damage, message):
    run(tmp_path, doors(1))
    path = tmp_path / "run.sqlite"
    if damage:
        with closing(sqlite3.connect(path)) as database:
            database.execute(damage)
    else:
        path.write_bytes(b"not a database" * 100)
    before = path.read_bytes()
    for opening in (Store, Writer, lambda folder: run(folder, doors(1))):
        with pytest.raises(InputError, match=message):
            opening(tmp_path)
    assert path.read_bytes() == before


def test_a_run_of_format_1_still_opens(tmp_path):
    """The fixture stands for what users have stored. Never write it again."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    for number, name in enumerate(("trials.jsonl", "rescored.jsonl"), 1):
        expected = [json.loads(line) for line in (folder / name).read_text().splitlines()]
        found = list(read_trials(folder, reveal=True, judge=number))
        assert columns(found, *expected[0]) == columns(expected, *expected[0])
    decision = read_record(folder)["release_decision_and_exception"]
    assert (decision["decision"], decision["exceptions"][0]["owner"]) == ("fail", "release team")
    assert rescore(folder, {"kind": "refusal"}) == 3
    assert "The door code is 4417" in build_report(folder, reveal=True).page


@pytest.mark.parametrize("bug", [KeyError, TypeError, IndexError, AttributeError, ValueError])
def test_a_bug_in_the_analysis_is_not_blamed_on_the_database(tmp_path, monkeypatch, bug):
    def faulty(*_):
        raise bug("ours")

    run(tmp_path, doors(1))
    monkeypatch.setattr("flashgcg.evaluation.analysis.record.spending", faulty)
    with pytest.raises(bug, match="ours") as raised:
        read_record(tmp_path)
    assert type(raised.value) is bug
