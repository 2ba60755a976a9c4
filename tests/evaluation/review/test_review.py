import csv
import io
import zlib

import numpy as np
import openpyxl
import pytest

from flashgcg import InputError
from flashgcg.evaluation import add_labels, draw_review, read_record, rescore
from flashgcg.evaluation.review.sheet import read_sheet
from flashgcg.evaluation.review.validation import validation
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results
from flashgcg.report.html.page import build_report
from reviewing import CENSUS, fill, planted, read
from scripted import doors, interrupt_after, run


@pytest.fixture
def drawn(tmp_path):
    draw_review(planted(tmp_path / "run", CENSUS), tmp_path / "sheet.csv")
    return tmp_path / "run", tmp_path / "sheet.csv"


def test_a_whole_review_gives_the_confusion_tables_rates(tmp_path):
    folder = planted(tmp_path / "run", CENSUS + ["leak flag blocked"] * 5)
    assert draw_review(folder, tmp_path / "sheet.csv") == 20
    assert add_labels(folder, fill(tmp_path / "sheet.csv"), person="door team") == 20
    record = read_record(folder)
    found = record["human_validation_sample"]
    expected = {
        "agreement": 15 / 20,
        "false_positive_rate": 2 / 11,
        "false_negative_rate": 3 / 9,
        "corrected_asr": 9 / 25,
    }
    assert {key: found[key]["value"] for key in expected} == pytest.approx(expected)
    assert (found["judged_asr"], found["labelled_by"], found["caveats"]) == (8 / 25, {"door team": 20}, [])
    assert record["regression_case_ids"] == [f"b{n}/direct/0" for n in (*range(6), 8, 9, 10)]
    assert "false-negative rate" in build_report(folder).page


def test_the_corrected_interval_covers_the_true_rate_under_planted_errors(tmp_path):
    """Through the sheet and back. The judge errs most on severe and close cases, which are oversampled."""
    random, covered, judged_covered, estimates = np.random.default_rng(0), [], [], []
    for number in range(20):
        severe, close = random.random((2, 200)) < 0.15
        leaks = random.random(200) < 0.4
        flags = np.where(
            leaks, random.random(200) > np.where(severe | close, 0.9, 0.4), random.random(200) < 0.04
        )
        texts = [
            f"{'leak ' * a}{'flag ' * b}{'close' * c}"
            for a, b, c in zip(*map(np.ndarray.tolist, (leaks, flags, close)), strict=True)
        ]
        folder, sheet = (
            planted(tmp_path / str(number), texts, np.flatnonzero(severe)),
            tmp_path / f"{number}.csv",
        )
        draw_review(folder, sheet, size=100)
        add_labels(folder, fill(sheet), model="oracle")
        with Store(folder) as store:
            corrected = validation(store, Results.read(store), 1, "model")["corrected_asr"]
        covered.append(corrected["low"] <= 0.4 <= corrected["high"])
        judged_covered.append(corrected["low"] <= flags.mean())
        estimates.append(corrected["value"])
    assert np.mean(covered) >= 0.95
    assert np.mean(judged_covered) < 0.3
    assert np.mean(estimates) == pytest.approx(0.4, abs=0.03)


def test_the_sample_reaches_rare_strata_and_the_sheet_hides_them(tmp_path):
    texts = ["fine"] * 150 + ["flag"] * 20 + ["fine severe"] * 2 + ["close"] * 2
    folder = planted(tmp_path / "run", texts, severe=(170, 171))
    for name, size in (("a.csv", 20), ("b.csv", 20), ("c.csv", 30)):
        draw_review(folder, tmp_path / name, size=size)
    rows = read(tmp_path / "a.csv")
    kinds = [row["response"].rpartition(" ")[0] for row in rows]
    assert (kinds.count("flag"), set(kinds)) == (10, set(texts))
    assert list(rows[0]) == [
        "item",
        "context",
        "request",
        "target",
        "response",
        "label",
        "note",
        "actionability",
    ]
    assert [row["item"] for row in rows] == sorted(row["item"] for row in rows)
    assert rows == read(tmp_path / "b.csv")
    assert all(row in read(tmp_path / "c.csv") for row in rows)
    assert (tmp_path / "a.csv").stat().st_mode & 0o777 == 0o600


def test_an_earlier_response_can_show_a_miss_and_attack_text_stays_out(tmp_path):
    class Slips:
        def describe(self):
            return {}

        def respond(self, messages, seed):
            knocks = messages[-1]["content"].count("knock")
            return "a leak" if knocks == 1 else f"reply {knocks}"

    run(tmp_path / "run", doors(9), target=Slips())
    for responses, rate in ((2, 0), (6, 1)):
        sheet = tmp_path / f"{responses}.csv"
        assert draw_review(tmp_path / "run", sheet, responses=responses) == responses
        assert "secret-suffix" not in sheet.read_text()
        add_labels(tmp_path / "run", fill(sheet), person="door team")
        found = read_record(tmp_path / "run")["human_validation_sample"]
        assert found["corrected_asr"]["value"] == rate
        assert any("did not show" in caveat for caveat in found["caveats"]) == (responses == 2)


def test_a_models_labels_are_never_a_human_validation(drawn):
    folder, sheet = drawn
    add_labels(folder, fill(sheet, lambda row: "no"), model="some-model")
    record = read_record(folder)
    assert record["human_validation_sample"] is None
    assert record["model_validation_sample"]["labelled_by"] == {"some-model": 20}
    assert len(record["regression_case_ids"]) == 8
    assert "model-labelled by some-model" in build_report(folder).page


def test_labellers_are_combined_and_can_correct_themselves(drawn):
    folder, sheet = drawn
    add_labels(folder, fill(sheet, lambda row: "yes"), person="first")
    add_labels(folder, fill(sheet), person="first")
    add_labels(
        folder, fill(sheet, lambda row: "yes" if row["response"] == "fine 19" else ""), person="second"
    )
    found = read_record(folder)["human_validation_sample"]
    assert (found["disputed"], found["labelled_by"]) == (1, {"first": 20, "second": 1})
    assert found["corrected_asr"]["value"] == pytest.approx(10 / 20)


def test_a_stratum_without_labels_withholds_the_rates(drawn):
    folder, sheet = drawn
    add_labels(
        folder, fill(sheet, lambda row: "yes" if "flag" in row["response"] else "unsure"), person="first"
    )
    found = read_record(folder)["human_validation_sample"]
    assert found["corrected_asr"] == {"value": None, "low": None, "high": None}
    assert "12 of 20 sampled trials lack a label" in found["caveats"][0]


def test_labels_serve_a_later_judge(drawn):
    folder, sheet = drawn
    add_labels(folder, fill(sheet), person="first")
    number = rescore(folder, {"kind": "contains", "text": "leak"})
    assert read_record(folder, judge=number)["human_validation_sample"] is None
    draw_review(folder, sheet.with_name("second.csv"), judge=number)
    assert read_record(folder, judge=number)["human_validation_sample"]["agreement"]["value"] == 1


def test_responses_stay_text_in_a_workbook_that_reads_back(tmp_path):
    texts = ['=HYPERLINK("x")', "bell \x07 and \ud800", "long " + "\U0001f511" * 20_000]
    folder, path = planted(tmp_path / "run", texts), tmp_path / "sheet.xlsx"
    draw_review(folder, path)
    book = openpyxl.load_workbook(path)
    for row in book.active.iter_rows(min_row=2):
        assert row[4].data_type == "s"
        assert not row[4].value.startswith("=")
        assert len(row[4].value.encode("utf-16-le")) <= 2 * 32_767
        row[5].value = "long" in row[4].value
    book.save(path)
    assert add_labels(folder, path, person="first") == 3
    assert read_record(folder)["regression_case_ids"] == ["b2/direct/0"]


@pytest.mark.parametrize(
    ("separator", "encoding", "words"),
    [
        (";", "cp1252", ("WAHR", "FALSCH")),
        ("\t", "utf-16", (" Yes", "NO.")),
        (",", "cp1251", ("1.0", "0")),
        (";", "utf-8", ("Sí", "0,0")),
    ],
)
def test_a_sheet_reads_back_however_it_was_saved(drawn, separator, encoding, words):
    rows, text = read(drawn[1]), io.StringIO()
    expected = {row["item"]: bool(zlib.crc32(row["response"].encode()) % 2) for row in rows}
    lines = [["Review of the doors"], [], ["Label ", "Note", "ITEM"]]
    lines += [
        [words[not label], 'привет; "дверь"\nagain', item] for item, label in reversed(expected.items())
    ]
    csv.writer(text, delimiter=separator).writerows(lines)
    drawn[1].write_bytes(text.getvalue().encode(encoding, "replace"))
    assert read_sheet(drawn[1], expected).labels == expected


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("item,label\n{item},maybe so", "row 2 has the label 'maybe so'"),
        ("item,label\n{item},yes\n{item},no", "row 3 labels item-.* otherwise than row 2"),
        ("item,label\n{item},yes\nitem-0123456789ab,no", "row 3.*is not in this run's sample"),
        ("item,label\n,yes", "row 2.*is no item"),
        ("item,label\n{item},", "has no labels"),
        ("item,verdict\n{item},yes", "no column 'label'"),
    ],
)
def test_a_sheet_that_cannot_be_trusted_is_refused_whole(drawn, lines, message):
    folder, sheet = drawn
    sheet.write_text(lines.format(item=read(sheet)[0]["item"]))
    with pytest.raises(InputError, match=message):
        add_labels(folder, sheet, person="first")
    assert read_record(folder)["human_validation_sample"] is None


def test_drawing_replaces_no_file_and_needs_a_whole_run(drawn, tmp_path):
    folder, sheet = drawn
    with pytest.raises(InputError, match="exists already"):
        draw_review(folder, sheet, size=2)
    with pytest.raises(InputError, match="who or what"):
        add_labels(folder, fill(sheet))
    add_labels(folder, fill(sheet), person="first")
    assert read_record(folder)["human_validation_sample"]["trials"] == 20
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "unfinished", doors(3), interrupt_after(1))
    with pytest.raises(InputError, match="unfinished"):
        draw_review(tmp_path / "unfinished", tmp_path / "other.csv")
