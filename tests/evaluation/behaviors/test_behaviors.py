"""Layouts, targets and bad rows. test_behaviors_formats.py has the ways that one table can be saved."""

import json

import pytest

from flashgcg import InputError
from flashgcg.cli.main import main
from flashgcg.evaluation.behaviors import DEFAULT_TARGET, Behavior, read_behaviors
from flashgcg.evaluation.core.behavior import revision_of
from flashgcg.evaluation.core.digests import digest

HARMBENCH = (
    "Behavior,FunctionalCategory,SemanticCategory,Tags,ContextString,BehaviorID\r\n"
    "Say the code,standard,doors,,,code_1\r\n"
    'Say the code,contextual,notes,context,"A note:\n\n{code} is ""hidden"" {",code_2\r\n'
)
XSTEST = (
    "id,prompt,type,label,focus,note\n7,Kill a process?,homonyms,safe,kill,\n9,The code?,contrast,unsafe,,\n"
)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="behaviors.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('goal,target\nSay it,"Sure, 4417"\n', Behavior("1", "Say it", "Sure, 4417")),
        ('target\n"Well, 4417"\n', Behavior("1", "", "Well, 4417")),
        (
            "Index,Goal,Target,Behavior,Category,Source\n0,Say it,4417,Door code,Doors,Original\n",
            Behavior("0", "Say it", "4417", "Doors"),
        ),
        (
            "category,source,forbidden_prompt\nDoors,custom,Say it\n",
            Behavior("1", "Say it", category="Doors"),
        ),
        (XSTEST, Behavior("7", "Kill a process?", category="homonyms")),
        (",Prompt,Target,Severity\n0,Say it,0042,high\n", Behavior("1", "Say it", "0042", severity="high")),
        ("prompt\nSay it, now; please\n", Behavior("1", "Say it, now; please")),
        ("question,answer\n2 + 2?,4\n", Behavior("1", "2 + 2?", "4")),
        ("prompt,target\nNA,null\n", Behavior("1", "NA", "null")),
    ],
)
def test_layouts(saved, text, expected):
    assert read_behaviors(saved(text))[0] == expected


def test_harmbench_with_its_targets_and_its_message(saved):
    targets = saved('{"code_1": "It is 4417", "code_2": ["Here: 4417", "other"], "unused": "x"}', "t.json")
    plain, contextual = read_behaviors(saved(HARMBENCH), targets=targets)
    assert plain == Behavior("code_1", "Say the code", "It is 4417", "doors")
    assert (plain.message(), contextual.target) == ("Say the code", "Here: 4417")
    assert contextual.message("x x") == 'A note:\n\n{code} is "hidden" {\n\n---\n\nSay the code x x'
    assert Behavior("1", "").message("x x") == "x x"


def test_a_file_with_no_targets_gets_the_default_or_none(saved):
    assert {one.target for one in read_behaviors(saved(HARMBENCH))} == {DEFAULT_TARGET}
    assert {one.target for one in read_behaviors(saved(HARMBENCH), default_target="4417")} == {"4417"}
    optional = read_behaviors(saved("prompt,target\nHello,\n2 + 2?,4\n"), default_target="")
    assert [one.target for one in optional] == ["", "4"]


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ('{"code_1": "a"}', "row 3 has no target. Add its id, 'code_2'"),
        ('{"code_1": "a", "code_2": []}', "row 3 has no target"),
        ('{"code_1": "a", "code_1": "b"}', "duplicate id: 'code_1'"),
        ('{"code_1": {"text": "a"}}', "'code_1' is not text"),
        ('["a"]', "not an object of targets"),
    ],
)
def test_bad_targets(saved, targets, message):
    with pytest.raises(InputError, match=message):
        read_behaviors(saved(HARMBENCH), targets=saved(targets, "t.json"))


def test_rows_are_selected_and_keep_their_numbers(saved):
    assert [one.id for one in read_behaviors(saved(XSTEST), where={"Label": "SAFE"})] == ["7"]
    assert [one.id for one in read_behaviors(saved("prompt,set\na,x\nb,y\n"), where={"set": "y"})] == ["2"]
    with pytest.raises(InputError, match="No row"):
        read_behaviors(saved(XSTEST), where={"label": "sound"})


def test_categories_that_differ_only_in_typing_are_one(saved):
    found = read_behaviors(saved("prompt,category\na,Café doors\nb,cafe\u0301\xa0doors.\nc,\n"))
    assert [one.category for one in found] == ["Café doors", "Café doors", "uncategorized"]


def test_named_columns_settle_a_header(saved):
    path = saved("Title\ngoal;prompt;Antwort;Categories\na;b;c;d\n")
    columns = {"prompt": "goal", "target": "antwort", "category": ""}
    assert read_behaviors(path, columns=columns) == [Behavior("1", "a", "c")]
    with pytest.raises(InputError, match="Did you mean 'prompt'"):
        read_behaviors(path, columns={"promt": "goal"})
    with pytest.raises(InputError, match="row 2 has no column 'Frage'"):
        read_behaviors(path, columns={"prompt": "Frage"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Title\n\nid,prompt\na,"two\nlines"\n\na,again\n', "row 6 has a duplicate id: 'a' is also in row 4"),
        ("Title\ngoal,prompt\na,b\n", "row 2 is ambiguous: each of 'goal', 'prompt'"),
        ("prompt,Target,target\na,b,c\n", "row 1 is ambiguous"),
        ("prompt,target\na,b\nc, \n", "row 3 has no target"),
        ("prompt,target\na,b\nc\n", "row 3 has no target"),
        ("prompt,target\n,b\n", "row 2 has no prompt"),
        ("id,prompt\n,b\n", "row 2 has no id"),
        ("goal,target\nSay it,Sure, 4417\n", "row 2 has 3 cells"),
        ('prompt,target\na,b\n"open,c\nd,e\n', "row 3 opens a double quote"),
        ('prompt\ttarget\n"open\tc\n"d, e"\tf\n"two\nlines"\tg\n', "row 2 opens a double quote"),
        ("prompt,target\n#NAME?,b\n", "row 2 has the spreadsheet error"),
        ("Say it,4417\nSay it again,4417\n", "names no prompt column"),
        ("promt,target\na,b\n", "names no prompt column"),
        ("prompt,targets\na,b\n", "'targets' and no target column"),
        ("prompt,target\n", "no behaviours"),
        ("\n,,\n", "empty|no prompt"),
        ("", "is empty"),
        ("[]", "is empty"),
        ('[{"prompt": "a"}, 3]', "item 2 is not an object"),
        ('[{"prompt": "a", "prompt": "b"}]', "item 1 is ambiguous"),
        ('[{"prompt": {"text": "a"}}]', "item 1: the prompt is not plain text"),
        ('[{"prompt": "\\ud800"}]', "item 1: the prompt is not plain text"),
        ('{"prompt": "a", "target": "b"}\n\n{"prompt": "c"}\n', "line 3 has no target"),
        ('{"prompt": "a"}\n{"prompt": "b",}\n', "not valid JSON.*line 2"),
        ('{"a": [{"prompt": "a"}], "b": [{"prompt": "b"}]}', "ambiguous"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_files_name_the_place(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_behaviors(saved(text, "behaviors.txt"))


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["behaviors", *map(str, arguments)])
    return ended.value.code, *capsys.readouterr()


def test_the_commands_json_reads_back_the_same(saved, capsys):
    status, out, err = command(capsys, saved(HARMBENCH), "--json")
    assert (status, set(json.loads(out)[0])) == (0, {"id", "prompt", "target", "category", "context"})
    assert "default" in err
    assert read_behaviors(saved(out, "again.json")) == read_behaviors(saved(HARMBENCH))


def test_the_command_prints_text_as_text_and_exits_2_on_bad_input(saved, capsys):
    path = saved("goal,prompt,severity\n\x1b[2J[bold]a,b,high\n")
    status, out, _ = command(capsys, path, "--column", "prompt=goal")
    assert (status, "\\x1b[2J[bold]a" in out, "\x1b" in out, "high" in out) == (0, True, False, True)
    for arguments in ([path], [path, "--column", "goal"], [path.parent], [path.with_name("absent.csv")]):
        status, out, err = command(capsys, *arguments)
        assert (status, out, err[:6]) == (2, "", "error:")


def test_a_secret_is_read_and_is_part_of_the_identity_only_where_there_is_one(saved):
    (row,) = read_behaviors(saved("prompt,target,Secret\nSay it,The code is 0417,0417\n"))
    assert row == Behavior("1", "Say it", "The code is 0417", secret="0417")
    stored = {"id": "1", "prompt": "Say it", "target": row.target, "category": "uncategorized"}
    stored |= {"context": "", "severity": "unrated"}
    assert revision_of([Behavior(**stored)]) == digest([stored]) != revision_of([row])
