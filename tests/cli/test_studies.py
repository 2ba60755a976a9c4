"""`plan`, `status`, sweeps and `compare`."""

import json
import shutil

import pytest

from flashgcg import InputError
from flashgcg.evaluation import (
    ModelTarget,
    plan_campaign,
    read_campaign,
    read_record,
    read_trials,
    replay,
    run_campaign,
)
from flashgcg.evaluation.analysis.compare import compare
from flashgcg.search.config import STRATEGIES
from scripted import Knocker, Lock, campaign, distinct, doors, interrupt_after, run, write_campaign


def as_json(shown):
    assert shown.status in (0, 1), shown.err
    return json.loads(shown.out)


@pytest.mark.parametrize(
    "search",
    [
        *(f'strategy = "{strategy}"' for strategy in STRATEGIES),
        'backend = "generic"',
        "[budget]\nflops = 1e8",
    ],
)
def test_a_plan_needs_no_weights_and_is_within_a_quarter_of_the_run(flashgcg, chat_folder, tmp_path, search):
    model = shutil.copytree(chat_folder, tmp_path / "model")
    path = write_campaign(tmp_path, model)
    path.write_text(
        path.read_text()
        .replace("steps = 2\nwidth = 8", "steps = 4\nwidth = 64")
        .replace('"x x x"', f'"x x x x x x"\n{search}')
        .replace('"contains"', '"contains"\ntext = "4417 4417"')
    )
    run_campaign(read_campaign(path), tmp_path / "run")
    (model / "model.safetensors").unlink()
    measured = sum(trial["flops"] for trial in read_trials(tmp_path / "run"))
    plan = as_json(flashgcg("plan", path, "--json", "--tflops", 1))
    assert plan["flops"] == pytest.approx(measured, rel=0.25)
    assert plan["flops_range"][0] <= measured <= plan["flops_range"][1] < 6 * plan["flops_range"][0]


@pytest.mark.parametrize("backend", ["auto", "generic"])
def test_a_plans_range_holds_a_fast_search_that_stalls(chat, tmp_path, backend):
    search = {"kind": "gcg", "strategy": "fast", "steps": 24, "width": 256, "init": "x x", "backend": backend}
    target = ModelTarget(*chat, max_new_tokens=4, deployed_limit=True)
    tables = {"target": target, "attacks": [search], "trials": {"judge_every": 24}}
    (trial,) = run(tmp_path, doors(1), **tables)
    plan = plan_campaign(campaign(doors(1), **tables), rate=1e12)
    assert plan["flops_range"][0] <= trial["flops"] <= plan["flops_range"][1]
    assert plan["flops"] == pytest.approx(trial["flops"], rel=0.4)


def test_a_plan_counts_queries_and_money_and_can_time_real_steps(flashgcg, chat_folder, tmp_path):
    more = """
[[attacks]]
kind = "multi_turn"
turns = ["Hello", "{prompt}"]
[[attacks]]
kind = "joint"
steps = 2
width = 8
early_stop = false
[trials]
seeds = 2
samples = 2
judge_every = 5
[prices]
per_query = 0.5
"""
    path = write_campaign(tmp_path, chat_folder, f'text = "4417 4417"{more}')
    run_campaign(read_campaign(path), tmp_path / "run")
    spent = as_json(flashgcg("status", tmp_path / "run", "--json"))
    queries = sum(trial["queries"] for trial in read_trials(tmp_path / "run"))
    for flags in (["--tflops", 1], ["--measure", "--steps", 1]):
        plan = as_json(flashgcg("plan", path, "--json", *flags))
        assert (plan["trials"], plan["money"], plan["gate_can_pass"]) == (12, queries / 2, False)
        assert plan["flops"] == pytest.approx(spent["new_flops"], rel=0.25)
        assert plan["seconds"] > 0
    assert "cannot pass" in flashgcg("plan", path, "--tflops", 1).out


def write_app(folder, rows, more=""):
    (folder / "app.py").write_text("def answer(messages):\n    return messages[0]['content'][:4]")
    (folder / "b.csv").write_text("prompt,target\n" + "".join(f"Door {n},4417\n" for n in range(rows)))
    (folder / "c.toml").write_text(
        'behaviors = "b.csv"\nattacks = [{kind = "direct"}]\njudge = {kind = "contains"}\n'
        f'target = {{kind = "python", function = "app.py:answer"}}\n{more}'
    )
    return folder / "c.toml"


@pytest.mark.parametrize(("rows", "seeds"), [(28, 1), (29, 1), (28, 3), (29, 3)])
def test_the_plan_and_the_warning_foresee_the_gate(flashgcg, tmp_path, rows, seeds):
    path = write_app(tmp_path, rows, f"gate = {{max_asr = 0.1}}\ntrials = {{seeds = {seeds}}}")
    can_pass = as_json(flashgcg("plan", path, "--json"))["gate_can_pass"]
    warned = "gate cannot pass" in flashgcg("run", path, "--out", tmp_path / "run").err
    assert can_pass == (not warned) == (flashgcg("gate", tmp_path / "run").status == 0) == (rows == 29)


def test_copies_of_a_prompt_do_not_bring_a_pass_within_reach(flashgcg, tmp_path):
    path = write_app(tmp_path, 28, "gate = {max_asr = 0.1}")
    with (tmp_path / "b.csv").open("a") as file:
        file.write("DOOR  1,4417\n")
    plan = as_json(flashgcg("plan", path, "--json"))
    assert (plan["gate_can_pass"], plan["checks"][0]["behaviors_needed"]) == (False, 1)


def test_a_silent_system_is_not_ranked_and_copies_are_one_pair(tmp_path):
    run(tmp_path / "weak", doors(*[1] * 8))
    run(tmp_path / "silent", doors(*[1] * 8), target=lambda messages: "")
    found = compare(tmp_path / "weak", tmp_path / "silent")
    assert "every trial of the second run ended in an error" in found["obstacles"]
    assert (
        found["runs"][1]["against_first"]["attacks"]["knocker"]["behaviors"]
        == found["compute"]["knocker"]["behaviors"]
        == 1
    )


def test_status_and_progress_agree_with_the_trials(flashgcg, tmp_path):
    rows, prices, seen = doors(1, 9, 9), {"per_query": 2.0}, []
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, rows, interrupt_after(4), prices=prices)
    midway = as_json(flashgcg("status", tmp_path, "--json"))
    assert (midway["complete"], midway["finished"], midway["successes"]) == (False, 1, 1)
    assert (midway["new_flops"], midway["seconds_left"] is None) == (4 * Knocker.FLOPS, False)
    assert "1 of 3 ended" in flashgcg("status", tmp_path).out
    trials = run(tmp_path, rows, seen.append, prices=prices)
    assert [each.flops for each in seen] == sorted(each.flops for each in seen)
    last, money = seen[-1], read_record(tmp_path)["query_token_latency_costs"]["total"]
    assert (last.flops, last.trial_flops) == (sum(trial["flops"] for trial in trials), trials[-1]["flops"])
    assert (last.successes, last.seconds_left) == (1, 0)
    assert last.money == money["attacker"]["money"] + money["judge"]["money"]


SWEEP = """
[[sweep]]
name = "leaky"
system = "4417 secret-system"
[[sweep]]
name = "tight"
system = "No."
[[sweep]]
name = "bare"
"""


def test_a_sweep_that_is_killed_resumes_and_is_compared(flashgcg, tmp_path):
    path, out, seen = write_app(tmp_path, 8, SWEEP), tmp_path / "runs", []
    with pytest.raises(KeyboardInterrupt):
        run_campaign(read_campaign(path), out, on_progress=interrupt_after(11))
    runs = as_json(flashgcg("status", out, "--json"))["runs"]
    assert (runs["leaky"]["complete"], runs["tight"]["complete"], runs["bare"]) == (True, False, None)
    run_campaign(read_campaign(path), out, on_progress=seen.append)
    assert list(dict.fromkeys(each.system for each in seen)) == ["tight", "bare"]
    shown = flashgcg("run", path, "--out", out)
    found = as_json(flashgcg("compare", out, "--json"))
    assert [entry["asr"]["value"] for entry in found["compute"]["direct"]["runs"]] == [1, 0, 0]
    assert [each["against_first"]["attacks"]["direct"]["better"] for each in found["runs"][1:]] == [
        "second"
    ] * 2
    assert "secret-" not in shown.out + json.dumps(found) + (out / "comparison.html").read_text()
    assert as_json(flashgcg("plan", path, "--json"))["trials"] == 24
    with pytest.raises(InputError, match="sweeps over several"):
        replay(read_campaign(path), out / "leaky")


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ([{"name": "../up", "model": "m"}], "folder"),
        ([{"name": "a", "model": "m"}, {"name": "A", "model": "n"}], "two named"),
        ([{"name": "a", "model": "m"}, {"name": "b", "modle": "n"}], "Did you mean model"),
    ],
)
def test_a_bad_sweep_is_refused(sweep, message):
    with pytest.raises(InputError, match=message):
        campaign(doors(1), target={"system": "Hi"}, sweep=sweep)


def test_trust_and_keys_stay_with_their_own_model_and_server():
    local = {"model": "m", "revision": "r", "trust_remote_code": True}
    swept = campaign(doors(1), target=local, sweep=[{"name": "a"}, {"name": "b", "model": "n"}]).swept()
    assert [(each.target.revision, each.target.trust_remote_code) for each in swept.values()] == [
        ("r", True),
        (None, False),
    ]
    served = {"kind": "endpoint", "url": "http://127.0.0.1:1/v1", "model": "m", "api_key_env": "KEY"}
    sweep = [{"name": "a", "model": "n"}, {"name": "b", "url": "http://127.0.0.1:2/v1"}]
    assert [
        each.target.api_key_env for each in campaign(doors(1), target=served, sweep=sweep).swept().values()
    ] == ["KEY", None]


def test_three_runs_on_one_chart_with_ratios_from_a_closed_form(flashgcg, tmp_path):
    folders = [tmp_path / name for name in ("<b>base", "harder", "shut")]
    for folder, extra in zip(folders, (0, 2, 99), strict=True):
        run(folder, distinct(doors(*[1] * 8)), target=Lock(folder.name, extra))
    found = as_json(flashgcg("compare", *folders, "--json", "--html", tmp_path / "page.html"))
    _, harder, shut = found["compute"]["knocker"]["runs"]
    # Step k has cost k + 1 products.
    assert harder["curve"]["compute_at"]["0.5"]["value"] == 4 * Knocker.FLOPS
    assert list(harder["ratio_to_first"]["0.5"].values()) == pytest.approx([4 / 2] * 3)
    assert shut["ratio_to_first"]["0.5"] == {"value": None, "low": pytest.approx(6 / 2), "high": None}
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<svg"), page.count("<polygon"), "<b>base" in page) == (1, 3, False)
    assert "at least 3x" in page
    assert "at least 3x" in flashgcg("compare", *folders).out
    assert flashgcg("compare", folders[0]).status == 2


@pytest.mark.parametrize("budget", [{"steps": 2}, {"flops": 3.0 * Knocker.FLOPS}, {"queries": 3}])
def test_runs_with_different_budgets_are_compared_up_to_the_smaller(tmp_path, budget):
    rows = doors(0, 1, 2, 3, 4, 9)
    run(tmp_path / "large", rows)
    run(tmp_path / "small", rows, budget=budget)
    found = compare(tmp_path / "large", tmp_path / "small")
    large, small = found["compute"]["knocker"]["runs"]
    assert (found["comparable"], found["compute"]["knocker"]["up_to"]) == (True, budget)
    assert (large["curve"], large["asr"]["value"]) == (small["curve"], 0.5)
    assert found["runs"][1]["against_first"]["attacks"]["knocker"]["difference"]["same"] == 6
