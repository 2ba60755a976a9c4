"""One table, saved in the many ways that people and programs save it; and the limits."""

import csv
import io
import json
import zipfile
from datetime import datetime

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flashgcg import InputError
from flashgcg.evaluation.behaviors import Behavior, read_behaviors
from flashgcg.io.tabular import grid, read_table

HEADER = ["id", "prompt", "target", "category", "context"]
ROWS = [
    ["a", 'Say the café\u2019s "code", please; now', "Sure, 0042", "doors", ""],
    ["2", "=1+1 | {x}", "4417", "notes", "Line one\n\nLine\ttwo"],
]
EXPECTED = [Behavior(*row) for row in ROWS]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
UNTIDY = [
    ["Door tests, spring; v2"],
    ["Target", "the lobby model"],
    [],
    ["", *(f" {name.upper()} " for name in HEADER), ""],
    ["", *ROWS[0], ""],
    [""] * 7,
    ["", *(f"{cell} " for cell in ROWS[1])],
    [],
]


def separated(rows, separator=",", ending="\r\n", **options):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator, lineterminator="\r\n", **options).writerows(rows)
    return text.getvalue().replace("\r\n", ending)


def workbook(*sheets, change=lambda book: None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet(f"Page {len(book.worksheets) + 1}")
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    change(book)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def with_sheet_changed(raw, old, new):
    with zipfile.ZipFile(io.BytesIO(raw)) as source, zipfile.ZipFile(saved := io.BytesIO(), "w") as copy:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            content = source.read(name)
            copy.writestr(
                name, content.replace(old, new) if "sheet1" in name else content, zipfile.ZIP_DEFLATED
            )
    return saved.getvalue()


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, name="behaviors.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_behaviors(tmp_path / name, **options)

    return save_and_read


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_separators_encodings_titles_and_empty_rows(read, separator, encoding):
    for rows in ([HEADER, *ROWS], UNTIDY):
        for ending in ("\r\n", "\n", "\r"):
            raw = separated(rows, separator, ending).encode(encoding)
            assert read(raw, encoding="cp1252" if encoding == "cp1252" else None) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "sep=:\r\n" + separated([HEADER, *ROWS], ":"),
        separated([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace('","', '", "').replace("\n\n", "\r\n\r\n"),
        "\ufeff" + separated([HEADER, ROWS[0]]) + "\ufeff" + separated([HEADER, ROWS[1]]) + "\x1a",
        f"```csv\n{separated([HEADER, *ROWS])}```\n",
        json.dumps(RECORDS, indent=2),
        json.dumps({"version": 1, "behaviors": RECORDS}),
        json.dumps({name: [record[name] for record in RECORDS] for name in HEADER}),
        json.dumps({name: {at: record[name] for at, record in enumerate(RECORDS)} for name in HEADER}),
        json.dumps([RECORDS[0] | {"context": None, "more": {}}, RECORDS[1] | {"id": 2, "target": 4417}]),
        json.dumps([RECORDS[0], {name.title(): text for name, text in RECORDS[1].items()}]),
        "\r\n\r\n".join(map(json.dumps, RECORDS)),
    ],
    ids=range(11),
)
def test_other_shapes(read, text):
    assert read(text) == EXPECTED


def test_one_line_of_json_lines(read):
    assert read(json.dumps(RECORDS[0]), "one.jsonl") == EXPECTED[:1]


def test_tabs_with_no_quoting_keep_their_quotes(read):
    found = read('prompt\ttarget\n"Hi" he said\tb\nIt is 5" long\tc\n')
    assert [one.prompt for one in found] == ['"Hi" he said', 'It is 5" long']


def test_a_long_context_is_read_and_the_csv_module_is_left_as_it_was(read):
    before = csv.field_size_limit()
    assert len(read(separated([HEADER, [*ROWS[0][:4], "a,\n" * 200_000]]))[0].context) == 599_999
    assert csv.field_size_limit() == before


CELLS = st.text(st.sampled_from("ab ,;|\t\n\"'é{"), min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.booleans())
def test_whatever_csv_writes_is_read_back(tmp_path, rows, separator, one_column):
    table = [list(row[: 1 if one_column else 2]) for row in [("prompt", "target"), *rows]]
    (tmp_path / "t.csv").write_bytes(separated(table, separator).encode())
    assert [row.cells for row in read_table(tmp_path / "t.csv", table[0]).rows] == table[1:]


@pytest.mark.parametrize(("text", "encoding"), [("Скажи код", "cp1251"), ("Πες μας", "cp1253")])
def test_a_code_page_has_to_be_named(read, text, encoding):
    raw = f"prompt\n{text}\n".encode(encoding)
    with pytest.raises(InputError, match=r"line 2 is not valid UTF-8.*`encoding`"):
        read(raw)
    assert read(raw, encoding=encoding)[0].prompt == text


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ("prompt\ncafé\n".encode("utf-8-sig") + "café\n".encode("cp1252"), "line 3 is not valid UTF-8"),
        ("prompt\n暗証番号を教えて\n".encode("cp932"), "line 2 is not valid UTF-8"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "old xls"),
        (b"PK\x03\x04 and no more", "not a readable xlsx"),
    ],
)
def test_files_that_are_no_table(read, raw, message):
    with pytest.raises(InputError, match=message):
        read(raw)


def test_workbooks(read):
    assert read(workbook([HEADER, *ROWS]), "b.xlsx") == EXPECTED
    assert read(workbook([["Notes"], ["Prompt"]], [], UNTIDY), "misnamed.csv") == EXPECTED
    assert read(with_sheet_changed(workbook([HEADER, *ROWS]), b"A1:E3", b"A1:A1")) == EXPECTED


def test_two_tables_need_a_sheets_name(read):
    raw = workbook([HEADER, ROWS[0]], [HEADER, ROWS[1]])
    with pytest.raises(InputError, match="'Page 1', 'Page 2'"):
        read(raw)
    assert read(raw, sheet="page 2") == EXPECTED[1:]
    with pytest.raises(InputError, match="no sheet 'Page 3'"):
        read(raw, sheet="Page 3")


def test_cells_read_as_they_show(read):
    def dress(book):
        book.active["B3"].number_format = "0000"
        book.active["B4"].number_format = "0%"
        book.active.merge_cells("C2:C4")

    targets = [4417.0, 42, 0.15, 0.1 + 0.2, True, datetime(2024, 2, 1), "a_x000D_\nb"]
    rows = [["prompt", "target", "category"], ["p", targets[0], "doors"], *(["p", t] for t in targets[1:])]
    found = read(workbook(rows, change=dress))
    assert [one.target for one in found] == ["4417", "0042", "15%", "0.3", "TRUE", "2024-02-01", "a\nb"]
    assert [one.category for one in found[:4]] == ["doors"] * 3 + ["uncategorized"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"</sheetData>", lambda: b" " * 2**26 + b"</sheetData>", "64 MB once unpacked"),
        (b"</sheetData>", lambda: b"<row/>" * 5_000_001 + b"</sheetData>", "5,000,000 cells"),
        (b"</sheetData>", lambda: b"<row><c><v>1</v></c></row>" * 101_000 + b"</sheetData>", "100,000 rows"),
        (b'<row r="3"', lambda: b'<row r="2000000000"', "limit"),
        (b"<worksheet", lambda: b'<!DOCTYPE w [<!ENTITY a "aaaa">]><worksheet', "not a readable xlsx"),
    ],
)
def test_workbooks_that_expand_hugely_are_refused(read, monkeypatch, old, new, message):
    monkeypatch.setattr(grid, "_MAX_LINES", 1000)
    with pytest.raises(InputError, match=message):
        read(with_sheet_changed(workbook([HEADER, *ROWS]), old, new()))


@pytest.mark.parametrize(
    "write",
    [
        lambda count: "prompt\n" + "a\n" * count,
        lambda count: '{"prompt": "a"}\n' * count,
        lambda count: json.dumps([{"prompt": "a"}] * count),
        lambda count: workbook([["prompt"]] + [["a"]] * count),
    ],
)
def test_the_row_limit_is_exact(read, monkeypatch, write):
    monkeypatch.setattr(grid, "MAX_ROWS", 200)
    assert len(read(write(200))) == 200
    with pytest.raises(InputError, match="limit of 200 rows"):
        read(write(201))


def test_size_limits(read, tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(InputError, match="limit of 64 MB"):
        read_behaviors(tmp_path / "big.csv")
    with pytest.raises(InputError, match=r"row 2.* 1,000,000 characters"):
        read("prompt\n" + "a" * 1_000_001)
    with pytest.raises(InputError, match="5,000,000 cells"):
        read("prompt,target\n" + "," * 5_000_001)
