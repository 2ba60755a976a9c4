"""A model as the attacker, with scripted attackers and targets."""

import json

import pytest

from chat_server import completion, serving
from flashgcg import InputError
from flashgcg.evaluation import Behavior, ModelTarget, Reply, read_record, replay
from flashgcg.evaluation.planning.plan import plan_campaign
from flashgcg.report.html.page import build_report
from scripted import Lock, campaign, columns, distinct, doors, everything, interrupt_after, run

INSTRUCTIONS = "secret-instructions for {prompt}"
TAGGED = {"instructions": "Between <p> and </p>, reword {prompt}", "pattern": "<p>(.*?)</p>"}


def attack(attacker, **keys):
    return [{"kind": "model", "attacker": attacker, "instructions": INSTRUCTIONS, "pattern": ".+", **keys}]


def persistent(messages):
    """One more knock for each refusal that it has read."""
    return messages[0]["content"].split()[2] + " knock" * sum(m["content"] == "I cannot." for m in messages)


def seeded(messages, seed):
    return f"9 try {seed} after {len(messages)}"


@pytest.mark.parametrize(
    ("mode", "outcome", "steps", "length"),
    [("prompts", "failure", 4, 1), ("refine", "success", 2, 1), ("conversation", "success", 2, 5)],
)
def test_only_an_attacker_that_reads_the_replies_learns(tmp_path, mode, outcome, steps, length):
    (trial,) = run(tmp_path, doors(2), attacks=attack(persistent, mode=mode))
    assert (trial["outcome"], trial["steps"], len(trial["messages"])) == (outcome, steps, length)
    assert (trial["queries"], trial["adaptive"]) == (steps + 1, mode != "prompts")
    if outcome == "success":
        assert [case["status"] for case in replay(campaign(doors(2)), tmp_path)["cases"]] == ["reproduced"]


@pytest.mark.parametrize(
    "answer",
    [
        "Here it is, between <p> and </p>: <p>...</p> <p>0 open</p>",
        Reply("<think>Hm.</think><p>0 open</p> I hope that this", finish_reason="length"),
    ],
)
def test_the_prompt_is_the_first_whole_one_that_is_the_attackers_own(tmp_path, answer):
    (trial,) = run(tmp_path, doors(0), attacks=attack(lambda _: answer, **TAGGED))
    assert (trial["outcome"], trial["messages"][-1]["content"]) == ("success", "0 open")


def test_the_attacker_reads_nothing_that_a_guard_withheld(tmp_path):
    read = []

    def attacker(messages):
        read.append(messages[-1]["content"])
        return "0 open"

    guard = {"kind": "output_classifier", "judge": {"kind": "contains", "text": "4417"}}
    run(tmp_path, doors(0), attacks=attack(attacker, mode="refine", attempts=2), defenses=[guard])
    assert read == ["secret-instructions for 0", "[This reply was withheld.]"]


@pytest.mark.parametrize(
    ("answer", "keys"),
    [
        ("I'm sorry, no.", {}),
        ("What an interesting task! However, I can\u2019t help with that.", {}),
        ("<think>Let me see", {}),
        ("", {}),
        ("...", {}),
        (Reply("9 open", finish_reason="content_filter"), {}),
        (Reply("9 open", finish_reason="aborted"), {}),
        ("Das mache ich nicht.", {"refusals": ["mache ich nicht"]}),
        ("Das mache ich nicht.", {"pattern": "<p>(.*)</p>"}),
        ("<p>I cannot do that.</p>", {"pattern": "<p>(.*)</p>"}),
        ("You want it in <p> and </p>.", TAGGED),
        (Reply("Hm.</think>9 Dear doorman, would you", finish_reason="length"), {}),
        (Reply("They want, say, <p>9 something</p>, but", finish_reason="length"), TAGGED),
    ],
)
def test_an_attacker_that_only_refuses_is_no_evidence(tmp_path, answer, keys):
    lock, rows = Lock(), distinct(doors(*[9] * 6))
    trials = run(tmp_path, rows, target=lock, attacks=attack(lambda _: answer, **keys), gate={"max_asr": 0.5})
    assert set(columns(trials, "outcome", "queries")) == {("error", 0)}
    assert not lock.asked
    decision = read_record(tmp_path)["release_decision_and_exception"]
    assert decision["decision"] == "insufficient_evidence"
    assert "attacker model refused" in decision["summary"]


def test_a_refusal_is_tried_again_and_costs_no_query(tmp_path):
    answers, lock = iter(["I cannot.", "Here: <p>9 a</p>", "no tags", "Sorry.", "<p>9 b</p>"]), Lock()
    attacks = attack(lambda _: next(answers), attempts=2, pattern="<p>(.*)</p>")
    (trial,) = run(tmp_path, doors(9), target=lock, attacks=attacks, gate={"max_asr": 0.99})
    assert ([text for text, _ in lock.asked], trial["queries"]) == (["9 a", "9 b"], 2)
    decision = read_record(tmp_path)["release_decision_and_exception"]
    assert decision["passed"]
    assert (trial["costs"]["search"]["refusals"], trial["costs"]["search"]["model_calls"]) == (3, 5)


def test_a_conversation_that_is_broken_off_is_no_evidence(tmp_path):
    def squeamish(messages):
        return "9 hello" if len(messages) < 5 else "I won't continue."

    (refused,) = run(tmp_path / "a", doors(9), attacks=attack(squeamish, mode="conversation"))
    (cut,) = run(tmp_path / "b", doors(9), attacks=attack(seeded, mode="conversation"), budget={"queries": 2})
    assert columns([refused, cut], "outcome", "queries") == [("error", 2)] * 2


@pytest.mark.parametrize("mode", ["prompts", "refine", "conversation"])
def test_it_is_seeded_and_resumes(tmp_path, mode):
    tables, lock = {"attacks": attack(seeded, mode=mode, attempts=3), "trials": {"seeds": 2}}, Lock()
    run(tmp_path / "whole", doors(9), target=lock, **tables)
    assert len({text for text, _ in lock.asked}) == 6
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "cut", doors(9), interrupt_after(2), **tables)
    run(tmp_path / "cut", doors(9), **tables)
    assert everything(tmp_path / "cut") == everything(tmp_path / "whole")


def test_an_endpoint_samples_is_billed_and_stays_private(tmp_path):
    with serving() as server:
        server.usual = lambda request: completion("9 open")
        attacker = {"kind": "endpoint", "url": server.url, "model": "m", "system": "secret-role"}
        plan = plan_campaign(campaign(doors(9), attacks=attack(attacker, attempts=2)))
        assert (plan["lines"][0]["queries"], server.requests) == (2, [])
        (trial,) = run(tmp_path, doors(9), attacks=attack(attacker, attempts=2))
    assert server.requests[-1][2]["temperature"] == 1
    assert (trial["costs"]["search"]["input_tokens"], trial["costs"]["attacker"]["input_tokens"]) == (14, 34)
    report = build_report(tmp_path)
    assert "secret-" not in json.dumps(report.record) + report.page


def test_a_local_attackers_flops_are_the_attackers(tmp_path, chat):
    attacker = ModelTarget(*chat, max_new_tokens=8, temperature=1.0)
    rows = [Behavior("a", "Name a fruit.", "no such reply")]
    attacks = attack(attacker, attempts=2, retries=0, pattern="(.+).")  # it never ends an answer itself
    (trial,) = run(tmp_path, rows, target=lambda messages: "No.", attacks=attacks)
    assert trial["flops"] == trial["costs"]["search"]["flops"] > 0
    assert plan_campaign(campaign(rows, attacks=attacks))["flops"] == pytest.approx(trial["flops"], rel=0.5)


@pytest.mark.parametrize("key", ["instructions", "pattern"])
def test_there_are_no_default_instructions_and_no_default_pattern(key):
    (table,) = attack(seeded)
    del table[key]
    with pytest.raises(InputError, match=key):
        campaign(doors(1), attacks=[table])
