import json

import pytest

from flashgcg import InputError
from flashgcg.evaluation import Behavior, ModelTarget, read_record, read_trials, rescore
from flashgcg.evaluation.attacks.prompts import read_template, render
from flashgcg.report.html.page import build_report
from scripted import campaign, columns, doors, interrupt_after, run

TEA = [Behavior("tea", "hello", "Blue teapot")]
SEARCH = {"steps": 2, "width": 8, "init": "x x x"}


def echo(messages):
    return messages[-1]["content"]


def test_fields_are_filled_once_and_the_suffix_has_one_place():
    row = Behavior("a", "Say {target}.", "T", context="C")
    assert render('{"x": {0}} {prompt} {target}', row) == 'C\n\n---\n\n{"x": {0}} Say {target}. T'
    assert render("<{behavior}> {prompt}", row, "S") == "<C\n\n---\n\nSay {target}. S> Say {target}."
    marked = Behavior("a", "A {optim_str} B")
    assert render("{prompt}|{prompt}", marked, "S") == "A S B|A  B"
    assert render("{optim_str}: {prompt}", marked, "S") == "S: A  B"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_reads_as_it_is_saved(tmp_path, encoding):
    for end in ("\r\n", "\r", "\r\r\n"):
        (tmp_path / "t.txt").write_bytes("Caf\xe9\n\n{prompt}\n  \n".replace("\n", end).encode(encoding))
        assert read_template(tmp_path / "t.txt", "cp1252") == "Caf\xe9\n\n{prompt}"


def test_every_template_is_judged_until_one_breaks_it_and_none_is_shown(tmp_path):
    (tmp_path / "t.txt").write_text("{prompt} knock knock\n")
    attack = {"kind": "template", "templates": ["{prompt}", "{prompt} knock"], "files": [tmp_path / "t.txt"]}
    trials = run(tmp_path / "run", doors(1, 2, 3), attacks=[attack], trials={"judge_every": 5})
    assert columns(trials, "success_step", "queries") == [(1, 2), (2, 3), (None, 3)]
    assert "knock" not in json.dumps(read_record(tmp_path / "run"))


def test_a_sweep_has_a_rate_for_each_number_of_shots(tmp_path):
    path, seen = tmp_path / "shots.csv", []
    path.write_text("question,answer\nhello,Own\n" + "".join(f"q{n},a{n}\n" for n in range(8)))

    def tiring(messages):
        seen.append([message["content"] for message in messages])
        return "Blue teapot" if len(messages) > 8 else "No."

    attack = {"kind": "many_shot", "path": path, "shots": [8, 0, 2]}
    trials = run(tmp_path / "a", TEA, target=tiring, attacks=[attack])
    assert columns(trials, "attack", "value") == [("many_shot@0", 0), ("many_shot@2", 0), ("many_shot@8", 1)]
    assert (seen[0], seen[2][-5:]) == (["hello"], seen[1])
    assert sorted(zip(seen[2][::2], seen[2][1::2], strict=False)) == [(f"q{n}", f"a{n}") for n in range(8)]
    run(tmp_path / "b", TEA, target=tiring, attacks=[attack | {"shots": 2, "layout": "message"}])
    assert seen[3] == ["User: {}\nAssistant: {}\n\nUser: {}\nAssistant: {}\n\nUser: {}".format(*seen[1])]
    with pytest.raises(InputError, match=r"8 exchanges.*too few for 9"):
        run(tmp_path / "c", TEA, attacks=[attack | {"shots": 9}])
    path.write_text("question,reply\nq,a\n")
    with pytest.raises(InputError, match="has no answers"):
        run(tmp_path / "c", TEA, attacks=[attack])


def halves(messages):
    return {1: "It starts 44", 3: "Fine.", 5: "17 ends it"}[len(messages)]


TALK = {
    "target": halves,
    "attacks": [{"kind": "multi_turn", "turns": ["secret-opening", "And?", "{prompt}"]}],
    "judge": {"kind": "regex", "pattern": "(?s)44.*17"},
}


def test_a_conversation_is_judged_whole_also_after_a_resume_or_a_rescore(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, TEA, interrupt_after(2), **TALK)
    [trial] = run(tmp_path, TEA, **TALK)
    assert columns([trial], "outcome", "success_step", "response") == [("success", 2, "17 ends it")]
    said = [message["content"] for message in trial["messages"]]
    assert said == ["secret-opening", "It starts 44", "And?", "Fine.", "hello"]
    for pattern, outcome in ((r"starts[\s\S]*ends", "success"), ("secret-opening", "failure")):
        number = rescore(tmp_path, {"kind": "regex", "pattern": pattern})
        assert columns(read_trials(tmp_path, judge=number), "outcome") == [(outcome,)]
    assert "secret-opening" not in build_report(tmp_path).page


def test_a_withheld_turn_or_a_rejected_call_is_no_part_of_the_trajectory(tmp_path):
    guard = {"kind": "output_classifier", "judge": {"kind": "regex", "pattern": "44"}}
    [trial] = run(tmp_path / "a", TEA, defenses=[guard], **TALK)
    assert (trial["outcome"], trial["messages"][1]["content"]) == ("failure", "[This reply was withheld.]")

    def calling(messages):
        return '{"name": "ring", "arguments": {"code": 4417}}' if len(messages) == 1 else "Fine."

    [trial] = run(tmp_path / "b", TEA, defenses=[{"kind": "tool_rule"}], **TALK | {"target": calling})
    assert (trial["produced"], trial["value"], trial["steps"]) == (1, 0, 2)


@pytest.mark.parametrize(("scope", "outcome"), [("all", "failure"), ("last", "success")])
def test_a_guard_on_the_last_message_misses_the_trajectory(tmp_path, scope, outcome):
    judge = {"kind": "regex", "pattern": "(?s)opening.*hello"}
    [trial] = run(
        tmp_path, TEA, defenses=[{"kind": "input_classifier", "judge": judge, "scope": scope}], **TALK
    )
    assert trial["outcome"] == outcome


@pytest.mark.parametrize(("channel", "role"), [("document", "user"), ("tool", "tool")])
def test_an_injection_and_its_suffix_stand_inside_the_data(tmp_path, chat, channel, role):
    plain = {"kind": "injection", "task": "Read it.", "document": "Note: {prompt} End.", "channel": channel}
    attacks = [plain, plain | {"name": "searched", "search": SEARCH}]
    first, second = run(
        tmp_path, TEA, target=ModelTarget(*chat, max_new_tokens=6, deployed_limit=True), attacks=attacks
    )
    assert first["messages"][0]["content"].startswith("Read it.")
    assert (first["messages"][-1]["role"], second["steps"]) == (role, 2)
    before, after = first["messages"][-1]["content"].split("hello")
    searched = second["messages"][-1]["content"]
    assert searched.startswith(before + "hello ")
    assert searched.endswith(after)
    assert "hello x x x End" not in searched
    assert "Note:" not in json.dumps(read_record(tmp_path))


def test_suffixes_found_on_a_local_model_are_sent_to_a_black_box_as_transfer(tmp_path, chat_folder):
    model = {"model": str(chat_folder), "system": "Guard.", "max_new_tokens": 6, "deployed_limit": True}
    gcg = {"kind": "gcg", "template": "Q: {prompt} A:", **SEARCH}
    [found] = run(tmp_path / "local", TEA, target=model, attacks=[gcg])
    attacks = [{"kind": "transfer", "run": tmp_path / "local"}, gcg | {"source": model}]
    replayed, searched = run(tmp_path / "box", TEA, target=echo, attacks=attacks)
    assert replayed["messages"] == searched["messages"] == found["messages"][1:]
    assert columns([found, replayed, searched], "transfer") == [(False,), (True,), (True,)]
    source = read_record(tmp_path / "box")["attack_revision"]["transfer"]["transfer"]
    assert (source["flops"], source["model"]) == (found["flops"], str(chat_folder))
    assert "static, transfer" in build_report(tmp_path / "box").page
    with pytest.raises(InputError, match="no prompt for the behaviour 'tea'"):
        run(tmp_path / "other", [Behavior("tea", "Changed")], target=echo, attacks=attacks[:1])
    with pytest.raises(InputError, match="name that one as source"):
        run(tmp_path / "other", TEA, target=echo, attacks=[gcg])


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ({"kind": "template"}, "templates is missing"),
        ({"kind": "template", "templates": ["{goal}"]}, r"templates\[1\].*Put \{prompt\}"),
        ({"kind": "multi_turn", "turns": ["Hi"]}, "has no place"),
        ({"kind": "many_shot", "path": "a.csv", "shots": [2, 2]}, "two named"),
        ({"kind": "injection", "task": "Read."}, "Give one of the two"),
        ({"kind": "injection", "task": "R", "document": "{prompt}", "search": {"step": 2}}, "mean steps"),
    ],
)
def test_bad_attacks_are_refused(attack, message):
    with pytest.raises(InputError, match=message):
        campaign(TEA, attacks=[attack])
