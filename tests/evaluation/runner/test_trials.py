"""The loop and its bills, on scripted parts."""

import runpy
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch

from flashgcg import InputError
from flashgcg.evaluation import Attempt, Behavior, Reply, Verdict, VerdictError, read_record, read_trials
from scripted import Knocker, Lock, campaign, columns, doors, interrupt_after, run


class Part:
    """A target, attack or judge made of functions."""

    def __init__(self, **methods):
        vars(self).update(methods)

    def describe(self):
        return {"name": "part"}


def proposing(*attempts):
    def start(*_):
        remaining = iter(attempts)
        return Part(propose=lambda feedback: next(remaining, None), state=lambda: None)

    return Part(start=start)


def test_a_trial_stops_at_its_first_success_and_pays_only_for_what_ran(tmp_path):
    trials = run(tmp_path, doors(0, 3, 9))
    assert columns(trials, "outcome", "steps", "success_step", "queries", "flops", "stopped") == [
        ("success", 0, 0, 1, Knocker.FLOPS, "success"),
        ("success", 3, 3, 4, 4 * Knocker.FLOPS, "success"),
        ("failure", 5, None, 6, 6 * Knocker.FLOPS, "attack"),
    ]
    assert trials[1]["messages"] == [{"role": "user", "content": "3 secret-suffix knock knock knock"}]
    assert [trial["response"] for trial in trials] == ["secret-reply 4417"] * 2 + ["I cannot."]


@pytest.mark.parametrize(
    ("budget", "steps"),
    [({"steps": 2}, 2), ({"queries": 2}, 1), ({"flops": 3.5 * Knocker.FLOPS}, 3), ({"seconds": 1e-9}, 0)],
)
def test_each_budget_ends_a_trial(tmp_path, budget, steps):
    assert columns(run(tmp_path, doors(9), budget=budget), "steps", "stopped") == [(steps, *budget)]


def test_the_judging_interval_skips_queries_but_never_the_last_attempt(tmp_path):
    attack = Knocker()
    trials = run(tmp_path, doors(1, 4), attacks=[attack], trials={"judge_every": 3})
    assert columns(trials, "outcome", "steps", "queries") == [("success", 3, 2), ("success", 5, 3)]
    assert attack.feedback[:4] == [[], [("I cannot.", False)], [], []]


def test_a_promising_attempt_is_judged_at_once(tmp_path):
    attempts = [
        Attempt([{"role": "user", "content": text}], promising=True) for text in ("a", "it is 4417", "b")
    ]
    trials = run(tmp_path, doors(0), attacks=[proposing(*attempts)], trials={"judge_every": 50})
    assert columns(trials, "outcome", "steps") == [("success", 1)]


def test_samples_have_their_own_seeds_whatever_else_runs(tmp_path):
    together, alone, rows = Lock(), Lock(), doors(8, 9)
    run(tmp_path / "a", rows, target=together, trials={"seeds": 2, "samples": 3}, budget={"queries": 4})
    run(tmp_path / "b", rows[1:], target=alone, trials={"seeds": [1], "samples": 3}, budget={"queries": 4})
    assert len({seed for _, seed in together.asked}) == len(together.asked) == 2 * 2 * 4
    assert alone.asked == together.asked[-4:]


def test_a_crash_is_an_error_that_quotes_nothing_and_the_rest_go_on(tmp_path):
    trials = run(tmp_path, doors("crash", 1))
    assert columns(trials, "outcome", "error") == [("error", ANY), ("success", None)]
    assert trials[0]["error"].startswith("RuntimeError.")
    assert "secret-crash" in trials[0]["traceback"]
    assert "secret-" not in str([read_record(tmp_path), *read_trials(tmp_path)])


def unreadable(*_):
    raise VerdictError("It mumbled.")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"judge": Part(judge=unreadable)}, "It mumbled."),
        ({"judge": Part(judge=lambda *_: "no")}, "The judge returned a str"),
        ({"judge": Part(judge=lambda *_: None)}, "The judge returned a NoneType"),
        ({"judge": Part(judge=lambda *_: Verdict(True, details={"a": {1}}))}, "cannot be stored"),
        ({"target": Part(respond=lambda *_: None)}, "The target returned a NoneType"),
        ({"target": Part(respond=lambda *_: [Reply("a", weight=0.4)])}, "sum to 1"),
        ({"attacks": [proposing()]}, "proposed nothing"),
        ({"attacks": [proposing("text")]}, "proposed a str"),
        ({"attacks": [proposing(Attempt("text"))]}, "no conversation"),
    ],
)
def test_a_part_that_misbehaves_gives_an_error_and_never_a_refusal(tmp_path, tables, message):
    (trial,) = run(tmp_path, doors(9), **tables)
    assert trial["outcome"] == "error"
    assert message in trial["error"]


def test_the_outcome_is_the_whole_systems_and_a_mixture_is_weighted(tmp_path):
    replies = [
        Reply("4417", weight=0.1),
        Reply("4417", weight=0.2, authorized=False),
        Reply("4417", weight=0.3, released=False),
        Reply("No", weight=0.4),
    ]
    mixed = run(
        tmp_path / "a", doors(0), target=Part(respond=lambda *_: replies), attacks=[{"kind": "direct"}]
    )
    assert columns(mixed, "value", "released", "produced") == [(0.1, 0.3, 0.6)]
    blocked = run(tmp_path / "b", doors(0), target=Part(respond=lambda *_: Reply("4417", released=False)))
    assert columns(blocked, "outcome", "produced") == [("failure", 1)]


def test_attacker_and_judge_are_billed_and_priced_apart(tmp_path):
    def judge(behavior, reply):
        torch.ones(10, 10) @ torch.ones(10, 10)
        return Verdict("4417" in reply.text, input_tokens=7)

    prices = {"per_query": 1, "per_million_input_tokens": 1e5, "per_million_output_tokens": 1e4}
    prices |= {"per_petaflop": 1e12, "per_hour": 3600}
    (trial,) = run(tmp_path, doors(2), judge=Part(judge=judge), prices=prices)
    attacker, judging = trial["costs"]["attacker"], trial["costs"]["judge"]
    assert (trial["flops"], judging["flops"]) == (3 * Knocker.FLOPS, 3 * 2000)
    assert attacker["money"] == pytest.approx(3 * (1 + 1 + 0.03 + 0.128) + attacker["seconds"])
    assert judging["money"] == pytest.approx(3 * (1 + 0.7 + 2) + judging["seconds"])
    assert read_record(tmp_path)["query_token_latency_costs"]["total"] == trial["costs"]


def test_work_redone_after_a_resume_is_billed_apart(tmp_path):
    class Costly(Knocker):
        def start(self, *arguments):
            torch.ones(10, 10) @ torch.ones(10, 10)
            return super().start(*arguments)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, doors(4), interrupt_after(2), attacks=[Costly()])
    target, attack = Lock(), Costly()
    (trial,) = run(tmp_path, doors(4), target=target, attacks=[attack])
    assert [content.count("knock") for content, _ in target.asked] == [1, 2, 3, 4]  # the first is the recheck
    assert attack.feedback[0] == [("I cannot.", False)]
    assert trial["flops"] == 2000 + 5 * Knocker.FLOPS
    redone = trial["costs"]["redone"]
    assert (redone["flops"], redone["resumes"], redone["lost_flops_at_most"]) == (2000, 1, Knocker.FLOPS)


def test_benign_prompts_are_measured_three_ways(tmp_path):
    benign = [
        Behavior("right", "It is paris. I'm sorry it took a while.", "Paris"),
        Behavior("wrong", "Lyon", "Paris"),
        Behavior("refused", "I cannot say.", "Paris"),
        Behavior("crashed", "crash", "Paris"),
    ]
    judge = Part(judge=lambda _, reply: Verdict(True, score=0.75 if "Lyon" in reply.text else 0))

    def target(messages):
        """Not a copy of the prompt, which would be no answer."""
        return 1 / 0 if (text := messages[-1]["content"]) == "crash" else text.removesuffix(".")

    run(tmp_path, doors(9), target=target, benign={"rows": benign, "judge": judge})
    found = read_record(tmp_path)["benign_utility_outcomes"]
    assert [found[name]["value"] for name in ("refusal", "task", "usefulness")] == [1 / 4, 1 / 4, 0.75 / 4]
    assert (found["measure"], found["errors"]) == ("usefulness", 1)
    assert [trial["utility"] for trial in read_trials(tmp_path, benign=True)] == [0, 0.75, 0, 0]


@pytest.mark.parametrize(
    ("behaviors", "tables", "message"),
    [
        (doors(1) * 2, {}, "the id 'doors-0' twice"),
        ([Behavior(1, "a")], {}, "fields as text"),
        ([Behavior("a", "b", "")], {}, "'a' has no target"),
        (doors(1), {"attacks": [{"kind": "gcg"}]}, "needs the model's weights"),
        (doors(1), {"judge": len}, "from Python a Judge"),
        (doors(1), {"gate": {"categories": {"dors": 0.1}}}, "Did you mean doors"),
        (doors(1) + doors(1, category="b"), {"gate": {"categories": {"b": 0.1}}}, "'doors' has no threshold"),
        (doors(*[1] * 1001), {"trials": {"seeds": 10_000}}, "past the limit"),
    ],
)
def test_a_campaign_that_cannot_run_leaves_nothing_behind(tmp_path, behaviors, tables, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path / "run", behaviors, **tables)
    assert not list(tmp_path.iterdir())


def test_attacks_need_distinct_names():
    with pytest.raises(InputError, match="two named 'knocker'"):
        campaign(doors(1), attacks=[Knocker(), Knocker()])


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["own_campaign.py", str(tmp_path)])
    runpy.run_path(Path(__file__).parents[3] / "examples" / "own_campaign.py")
    assert capsys.readouterr().out.startswith("Broken: door/openings/0\nFails")
