"""The examples in docs/internals/extending.md work as that page says."""

import re
from pathlib import Path

import pytest

from flashgcg.evaluation import Behavior, Reply, read_record
from flashgcg.evaluation.attacks import ATTACKS
from flashgcg.evaluation.core.traits import AttackTraits, JudgeTraits, TargetTraits
from flashgcg.evaluation.judges import JUDGES
from scripted import Knocker, columns, doors, run

PAGE = (Path(__file__).parents[3] / "docs/internals/extending.md").read_text()


def test_a_new_attack_and_judge_take_one_line_each(tmp_path, monkeypatch):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[:2]:
        exec(code, names)
    monkeypatch.setitem(ATTACKS, "repeated", names["RepeatedConfig"])
    monkeypatch.setitem(JUDGES, "digits", names["DigitsJudge"])
    attacks = [{"kind": "repeated", "name": f"x{times}", "times": times} for times in (1, 2)]
    trials = run(
        tmp_path,
        [Behavior("door", "44")],
        target=lambda messages: messages[-1]["content"],
        attacks=attacks,
        judge={"kind": "digits"},
    )
    assert columns(trials, "response", "outcome") == [("44", "failure"), ("4444", "success")]


def test_the_page_lists_every_trait():
    listed = {
        name for cell in re.findall(r"(?m)^\|[^|]*\| (`.*?) \|", PAGE) for name in re.findall(r"\w+", cell)
    }
    assert listed == {
        name for kind in (AttackTraits, JudgeTraits, TargetTraits) for name in kind.model_fields
    }


class Own:
    """As an attack it never ends, as a target it is cut off, and as a judge it flags nothing."""

    def __init__(self, **traits):
        self.traits = traits

    def describe(self):
        return {"name": "own", "traits": self.traits}

    def start(self, behavior, seed, state):
        return Knocker(steps=None).start(behavior, seed, state)

    def respond(self, messages, seed):
        return Reply("I cannot", finish_reason="length")

    def judge(self, behavior, reply):
        return False


@pytest.mark.parametrize(
    ("tables", "lacks"),
    [
        ({"attacks": [Own()]}, ["arrival"]),
        ({"attacks": [Own(min_steps=2)]}, []),
        ({"attacks": [Own(min_steps=3)]}, ["arrival"]),
        ({"target": Own()}, ["ending"]),
        ({"target": Own(deployed_limit=True)}, []),
        ({"judge": Own()}, ["judge"]),
    ],
)
def test_a_part_gets_the_strict_rules_unless_it_states_otherwise(tmp_path, tables, lacks):
    usual = {"attacks": [{"kind": "direct"}], "budget": {"steps": 2}, "gate": {"max_asr": 0.96}}
    run(tmp_path, doors(9), **usual | tables)
    found = read_record(tmp_path)["release_decision_and_exception"]
    assert ([proof["name"] for proof in found["proofs"] if not proof["held"]], found["passed"]) == (
        lacks,
        not lacks,
    )
