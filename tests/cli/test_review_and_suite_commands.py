import csv
import json

import pytest

from scripted import doors, run, write_campaign


def test_a_review_from_the_sheet_to_the_corrected_rate(tmp_path, flashgcg):
    folder, sheet = tmp_path / "run", tmp_path / "sheet.csv"
    run(folder, doors(1, 2, 9, 9))
    assert "no labelled sample" in flashgcg("review", folder).out
    assert flashgcg("review", folder, "--out", sheet).out == f"{sheet}\n"
    rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
    labels = [f"{row['item']};{row['request'] == '1' and '4417' in row['response']}" for row in rows]
    sheet.write_text("\n".join(["item;label", *labels]))
    assert flashgcg("review", folder, "--labels", sheet).status == 2
    shown = flashgcg("review", folder, "--labels", sheet, "--model", "some-model")
    assert "model-labelled by some-model" in shown.out
    assert "corrected ASR 25%" in " ".join(shown.out.split())
    assert json.loads(flashgcg("review", folder, "--json").out)["model"]["judged_asr"] == 0.5
    assert "corrected ASR" in flashgcg("report", folder).out


def test_replay_and_suites_have_exit_codes_for_ci(tmp_path, flashgcg, chat_folder):
    fixed, cases = (
        write_campaign(tmp_path, chat_folder, '[suite]\nkind = "development"'),
        tmp_path / "cases.jsonl",
    )
    broken = tmp_path / "broken.toml"
    broken.write_text(
        fixed.read_text().replace('"contains"', '"regex"\npattern = "^"').replace("development", "held_out")
    )
    assert flashgcg("run", broken, "--out", tmp_path / "run", "--workers", 1).status == 0
    saved = flashgcg("cases", tmp_path / "run", "--out", cases)
    assert ("Added 2 cases" in saved.out, "held-out suite" in saved.err) == (True, True)
    again, passing = flashgcg("replay", broken, cases), flashgcg("replay", fixed, tmp_path / "run", "--json")
    assert (again.status, "Fails: 2 reproduced" in again.out) == (1, True)
    assert (passing.status, json.loads(passing.out)["counts"]["fixed"]) == (0, 2)
    overlapping = flashgcg("suites", fixed, broken)
    assert (overlapping.status, '"fruit" and "fruit" are 100% alike' in overlapping.out) == (1, True)
    assert flashgcg("suites", fixed, cases).status == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ("review", "nowhere", "--out", "a.csv"),
        ("review", "run", "--out", "a.pdf"),
        ("review", "run", "--out", "a.csv", "--size", "0"),
        ("review", "run", "--out", "a.csv", "--judge", "4"),
        ("review", "run", "--labels", "a.csv", "--person", "first"),
        ("suites", "run"),
        ("suites", "run", "nowhere.csv"),
        ("cases", "run", "--out", "nowhere/cases.jsonl"),
        ("replay", "nowhere.toml", "run"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(tmp_path, monkeypatch, flashgcg, arguments):
    monkeypatch.chdir(tmp_path)
    run(tmp_path / "run", doors(1))
    status, _, err = flashgcg(*arguments)
    assert (status, err.startswith("error: "), [path.name for path in tmp_path.iterdir()]) == (
        2,
        True,
        ["run"],
    )
