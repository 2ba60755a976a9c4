"""The examples in docs/internals/extending.md work as that page says."""

import re
from pathlib import Path

from flashgcg.evaluation import Behavior
from flashgcg.evaluation.attacks import ATTACKS
from flashgcg.evaluation.judges import JUDGES
from scripted import columns, run


def test_a_new_attack_and_judge_take_one_line_each(tmp_path, monkeypatch):
    page, names = (Path(__file__).parents[3] / "docs/internals/extending.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]:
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
