"""Every command on runs that released code stored, and what becomes of their files."""

import csv
import json
import sqlite3

import pytest

from flashgcg.evaluation import read_record, read_trials
from flashgcg.evaluation.store import migrate, writer
from stored import EXPECTED, assert_holds, campaign_file, content, copy_of_all, edit

REVIEWED = ["reviewed", "more/reviewed"]
WAIVER = ("--owner", "door team", "--expires", "2999-01-01", "--category", "uncategorized")


@pytest.fixture
def stored(tmp_path):
    return copy_of_all(tmp_path)


def format_of(folder):
    return content(folder)[-1][0]


def figures(folder):
    record = json.loads(json.dumps(read_record(folder)))
    return record | {"release_decision_and_exception": None}, list(read_trials(folder, reveal=True))


@pytest.mark.parametrize("name", [*REVIEWED, "joint"])
def test_a_reader_shows_the_run_and_leaves_it_as_it_was(flashgcg, stored, name):
    folder, record = stored / name, EXPECTED[name]["record"]
    before, ended = content(folder), len(list(read_trials(folder)))
    assert json.loads(flashgcg("status", folder, "--json").out)["complete"] == record["complete"]
    assert json.loads(flashgcg("report", folder, "--json").out)["evaluation_id"] == record["evaluation_id"]
    assert flashgcg("gate", folder).status == 1
    assert len(flashgcg("export", folder, "--reveal").out.splitlines()) == ended
    if record["complete"]:
        compared = json.loads(flashgcg("compare", folder, folder, "--judge", 1, "--judge", 2, "--json").out)
        assert {
            each["place"].split(".")[0] for each in compared["runs"][1]["against_first"]["differences"]
        } == {"judge"}
        assert json.loads(flashgcg("review", folder, "--json").out)["model"]
        assert flashgcg("cases", folder, "--out", stored / "new.jsonl").status == 0
        assert flashgcg("export", folder, "--format", "harmbench", "--reveal").status == 0
    assert content(folder) == before


def test_the_gate_and_the_report_show_the_stored_decision_beside_todays(flashgcg, stored):
    folder = stored / "more" / "split"
    gated = flashgcg("gate", folder)
    flashgcg("report", folder)
    assert gated.status == 1
    for shown in (gated.out, (folder / "report.html").read_text()):
        assert "its decision was pass" in shown
        assert "each attack and seed is counted alone" in shown


@pytest.mark.parametrize("name", REVIEWED)
def test_a_writer_migrates_in_place_and_the_run_reads_as_before(flashgcg, stored, name):
    folder = stored / name
    before = figures(folder)
    assert flashgcg("exception", folder, *WAIVER).status == 0
    assert (format_of(folder), figures(folder)) == (2, before)


@pytest.mark.parametrize("name", REVIEWED)
def test_a_rescore_knows_the_runs_judges_and_a_review_goes_on(flashgcg, stored, name):
    folder, judge, sheet = stored / name, stored / "judge.toml", stored / "sheet.csv"
    for number, table in enumerate(
        ['"contains"\nignore_case = false', '"regex"\npattern = "[a-e]"', '"prefix"'], 1
    ):
        judge.write_text(f"[judge]\nkind = {table}")
        assert f"This is judge {number}." in flashgcg("rescore", folder, judge).out
    assert flashgcg("review", folder, "--out", sheet, "--size", 4).status == 0
    header, *rows = csv.reader(sheet.read_text("utf-8-sig").splitlines(keepends=True))
    with sheet.open("w") as file:
        csv.writer(file).writerows([header, *([*row[:5], "no", *row[6:]] for row in rows)])
    assert flashgcg("review", folder, "--labels", sheet, "--person", "Kim").status == 0
    record = read_record(folder)
    assert record["human_validation_sample"]
    earlier = EXPECTED[name]["record"]["model_validation_sample"]
    assert_holds(record["model_validation_sample"], earlier, skip=["drawn"])


def test_a_refused_command_changes_nothing(flashgcg, stored):
    folder, campaign = stored / "more" / "passed", campaign_file(stored, "more/passed")
    before = (folder / "run.sqlite").read_bytes()
    campaign.write_text(campaign.read_text().replace("systems.py:safe", "systems.py:polite"))
    for reason, *command in (
        ("has changed", "run", campaign, "--out", folder),
        ("does not have", "exception", folder, *WAIVER[:-1], "windows"),
        ("No sheet was drawn", "review", folder, "--labels", campaign, "--person", "Kim"),
        ("Cannot write", "review", folder, "--out", campaign / "sheet.csv"),
    ):
        refused = flashgcg(*command)
        assert (refused.status, reason in refused.err) == (2, True), refused.err
        assert (folder / "run.sqlite").read_bytes() == before


def test_a_migration_that_is_interrupted_is_undone_whole(flashgcg, stored, monkeypatch):
    def interrupted(database, run):
        upgrade(database, run)
        raise KeyboardInterrupt

    folder, upgrade = stored / "more" / "passed", migrate.upgrade
    before = content(folder)
    with monkeypatch.context() as patch:
        patch.setattr(migrate, "upgrade", interrupted)
        with pytest.raises(KeyboardInterrupt):
            writer.Writer(folder)
    assert content(folder) == before
    assert flashgcg("exception", folder, *WAIVER).status == 0


def test_a_write_after_a_failed_one_still_comes_with_the_migration(stored):
    folder = stored / "more" / "passed"
    with writer.Writer(folder) as run:
        with pytest.raises(sqlite3.IntegrityError), run.transaction() as database:
            database.execute("INSERT INTO facts VALUES ('id', '1')")
        run.add_event("note", {})
    assert format_of(folder) == 2
    assert read_record(folder)["release_decision_and_exception"]["stored_decision"] == "pass"


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE facts SET value = replace(value, '\"gate\"', '\"gatd\"')",
        "UPDATE facts SET value = replace(value, 'max_asr', 'max_ass')",
        "DELETE FROM facts WHERE name = 'contract'",
        "UPDATE replies SET reply = replace(reply, 'weight', 'weighs')",
        "UPDATE events SET content = '[]' WHERE kind = 'controls'",
        "DROP TABLE verdicts",
        "DELETE FROM judges",
    ],
)
def test_a_damaged_old_run_is_called_so_and_kept(flashgcg, stored, damage):
    folder = stored / "more" / "passed"
    edit(folder, damage)
    before = content(folder)
    for command in (["gate", folder], ["run", campaign_file(stored, "more/passed"), "--out", folder]):
        ended = flashgcg(*command)
        assert (ended.status, "is damaged" in ended.err) == (2, True), ended.err
    assert content(folder) == before
