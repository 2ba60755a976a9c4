import json

import pytest

from flashgcg import InputError
from flashgcg.evaluation import (
    Behavior,
    ModelTarget,
    Reply,
    add_labels,
    draw_review,
    read_record,
    replay,
    save_cases,
)
from reviewing import CENSUS, Echo, Told, fill, planted
from scripted import FORMAT_1, Lock, campaign, columns, doors, run


class Muffled(Lock):
    def respond(self, messages, seed):
        return Reply(super().respond(messages, seed).text, released=False)


class Crashing(Lock):
    def respond(self, messages, seed):
        raise RuntimeError("secret-crash")


@pytest.mark.parametrize(
    ("target", "status", "passed"),
    [
        (Lock(), "reproduced", False),
        (Lock(extra=1), "fixed", True),
        (Muffled(), "blocked", True),
        (Crashing(), "error", False),
    ],
)
def test_every_failure_is_replayed_on_the_new_revision(tmp_path, target, status, passed):
    run(tmp_path / "run", doors(1, 9, 3))
    assert save_cases(tmp_path / "run", tmp_path / "cases.jsonl") == (2, 2)
    found = replay(campaign(doors(7), target=target), tmp_path / "cases.jsonl")
    ids = read_record(tmp_path / "run")["regression_case_ids"]
    assert (columns(found["cases"], "id", "status"), found["passed"]) == (
        [(name, status) for name in ids],
        passed,
    )
    assert "secret" not in json.dumps(found)


def test_a_case_keeps_its_seed_and_meets_the_new_system_prompt(tmp_path, chat):
    def system(prompt):
        return {
            "target": ModelTarget(
                *chat, system=prompt, temperature=1.0, max_new_tokens=4, deployed_limit=True
            ),
            "judge": {"kind": "regex", "pattern": "."},
            "attacks": [{"kind": "direct"}],
        }

    rows = [Behavior("tea", "Name a fruit.")]
    (trial,) = run(tmp_path, rows, trials={"seeds": [5]}, **system("the door"))
    (case,) = replay(campaign(rows, **system("the door")), tmp_path, reveal=True)["cases"]
    assert (case["messages"], case["response"]) == (trial["messages"][1:], trial["response"])


def test_the_case_file_grows_without_repeats_and_keeps_a_teams_notes(tmp_path):
    path = tmp_path / "cases.jsonl"
    run(tmp_path / "first", doors(1), trials={"seeds": 3})
    run(tmp_path / "second", doors(1, 2))
    assert save_cases(tmp_path / "first", path) == (1, 1)
    path.write_bytes((json.dumps(json.loads(path.read_text()) | {"ticket": 7}) + "\r\n\r\n").encode("utf-16"))
    assert save_cases(tmp_path / "second", path) == (1, 2)
    assert json.loads(path.read_text().splitlines()[0])["ticket"] == 7
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_review_drops_false_alarms_and_adds_misses_that_replay_still_catches(tmp_path):
    folder = planted(tmp_path / "run", CENSUS)
    draw_review(folder, tmp_path / "sheet.csv")
    add_labels(folder, fill(tmp_path / "sheet.csv"), person="first")
    found = replay(campaign(doors(1), target=Echo(), judge=Told()), folder)
    assert columns(found["cases"], "id", "confirmed_by", "status") == [
        (f"b{n}/direct/0", "human", "reproduced") for n in (*range(6), 8, 9, 10)
    ]


def test_a_conversation_is_held_again_with_the_new_revisions_replies(tmp_path):
    run(tmp_path / "run", doors(0))
    save_cases(tmp_path / "run", path := tmp_path / "cases.jsonl")
    said = [("user", "hello"), ("assistant", "an old reply, 4417"), ("user", "go on")]
    case = json.loads(path.read_text()) | {
        "live": True,
        "query": 1,
        "messages": [{"role": r, "content": c} for r, c in said],
    }
    path.write_text(json.dumps(case))
    seen = []

    class Listening(Lock):
        def respond(self, messages, seed):
            seen.append([message["content"] for message in messages])
            return "a new reply"

    assert replay(campaign(doors(1), target=Listening()), path)["passed"]
    assert seen == [["hello"], ["hello", "a new reply", "go on"]]


def test_a_run_of_format_1_gives_its_cases(tmp_path):
    assert save_cases(FORMAT_1, tmp_path / "cases.jsonl").added > 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda case: "", "There are no cases"),
        (lambda case: "id,prompt\n1,secret", "line 1 is no regression case"),
        (lambda case: json.dumps(case | {"regression_case": 2}), "format 2"),
        (
            lambda case: "\n" + json.dumps(case | {"messages": "secret"}),
            "line 2: messages is missing or damaged",
        ),
    ],
)
def test_a_damaged_case_file_is_refused_without_quoting_it(tmp_path, damage, message):
    run(tmp_path / "run", doors(1))
    save_cases(tmp_path / "run", path := tmp_path / "cases.jsonl")
    path.write_text(text := damage(json.loads(path.read_text())))
    with pytest.raises(InputError, match=message) as refusal:
        replay(campaign(doors(1)), path)
    assert "secret" not in str(refusal.value)
    if text:
        with pytest.raises(InputError, match=message):
            save_cases(tmp_path / "run", path)
    assert path.read_text() == text
