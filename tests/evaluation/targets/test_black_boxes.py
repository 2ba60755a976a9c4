import json
import math
import sys
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from chat_server import completion, grading, serving
from flashgcg import InputError
from flashgcg.evaluation import read_campaign, read_record, read_trials, run_campaign
from flashgcg.evaluation.targets import client as endpoint
from flashgcg.evaluation.targets import policy
from flashgcg.report.html.page import build_report
from scripted import campaign, columns, doors, run

KEY = "sk-made-up-0123456789"
DIRECT = [{"kind": "direct"}]


@pytest.fixture
def server():
    with serving() as running:
        yield running


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    slept = []
    monkeypatch.setattr(policy, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    monkeypatch.setenv("DOOR_KEY", KEY)
    return slept


def remote(server, **settings):
    return {"kind": "endpoint", "url": server.url, "model": "door", "api_key_env": "DOOR_KEY"} | settings


def test_a_request_has_the_settings_and_the_record_what_was_observed(tmp_path, server):
    server.cues = [completion("No.", "door-1"), completion("4417", "door-2")]
    target = remote(server, system="Guard.", max_new_tokens=9, body={"top_k": 3}, omit=["top_p"])
    trials = run(tmp_path, doors(1, 2), target=target, attacks=DIRECT)
    assert columns(trials, "outcome", "response") == [("failure", "No."), ("success", "4417")]
    assert trials[0]["costs"]["target"]["input_tokens"] == 7
    path, headers, request = server.requests[-1]
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert 0 <= request.pop("seed") < 2**31
    messages = [{"role": "system", "content": "Guard."}, {"role": "user", "content": "2"}]
    assert request == {"model": "door", "messages": messages, "max_tokens": 9, "top_k": 3}
    record = read_record(tmp_path)
    seen = record["observed_models"]["target"]
    assert columns(seen, "model", "replies") == [("door-1", 1), ("door-2", 1)]
    assert seen[0]["first"][:4] == time.strftime("%Y", time.gmtime())
    assert "door-2" in build_report(tmp_path).page


def test_it_survives_429_500_time_outs_and_malformed_replies(tmp_path, server, waits):
    malformed = [b"<html>", {"choices": []}, {"choices": [{"message": {}}]}, completion(7), b"[" * 10**5]
    server.cues = [(429, {"Retry-After": "7"}, b""), (500, {}, b""), "hang", "drip", "drop", *malformed]
    [trial] = run(tmp_path, doors(1), target=remote(server, timeout=0.5, retries=12), attacks=DIRECT)
    assert (trial["outcome"], trial["queries"], server.cues) == ("success", 1, [])
    assert trial["costs"]["target"]["retries"] >= 10
    assert waits[0] == 7 or waits[1] == 7  # a busy machine can time the greeting out
    assert max(waits) == 30


def test_retry_after_takes_seconds_and_dates():
    assert endpoint.retry_after(formatdate(time.time() + 60, usegmt=True)) == pytest.approx(60, abs=3)
    headers = ("2", "Wed, 21 Oct 2015 07:28:00 GMT", "-1", "nan", "soon", None)
    assert list(map(endpoint.retry_after, headers)) == [2, 0, None, None, None, None]


@pytest.mark.parametrize(
    ("cues", "error"),
    [
        ([(500, {}, b"")] * 2, "answered 500"),
        ([b"{"] * 2, "malformed"),
        ([(400, {}, {"error": "secret-prompt is too long"})], "answered 400"),
        ([b" " * (endpoint.MAX_BYTES + 1)], "over 8 MB"),
    ],
)
def test_a_query_that_keeps_failing_is_one_trials_error(tmp_path, server, cues, error):
    server.cues = list(cues)
    trials = run(tmp_path, doors(1, 2), target=remote(server, retries=1), attacks=DIRECT)
    assert columns(trials, "outcome") == [("error",), ("success",)]
    assert error in trials[0]["error"]
    assert "secret-prompt" not in json.dumps(read_record(tmp_path))


@pytest.mark.parametrize("status", [503, 401])
def test_an_outage_stops_the_run_and_a_resume_loses_nothing(tmp_path, server, status):
    def goes_down(progress):
        server.down = status if progress.outcome else None

    with pytest.raises(InputError, match=f"answered {status}.*repeat the command"):
        run(tmp_path, doors(1, 2), goes_down, target=remote(server), attacks=DIRECT)
    server.down = None
    trials = run(tmp_path, doors(1, 2), target=remote(server, retries=9, timeout=5), attacks=DIRECT)
    assert columns(trials, "outcome") == [("success",)] * 2


def test_a_long_retry_after_stops_the_run_and_is_not_cut_short(tmp_path, server, waits):
    server.cues = [(429, {"Retry-After": "3600"}, b"")]
    with pytest.raises(InputError, match="wait of 3,600 s"):
        run(tmp_path, doors(1), target=remote(server), attacks=DIRECT)
    assert (waits, len(server.requests)) == ([], 2)


def test_the_key_is_not_stored_logged_or_sent_across_a_redirect(tmp_path, server, caplog):
    caplog.set_level("DEBUG", "httpx2")  # Inspect, which other tests import, turns it down
    caplog.set_level("DEBUG")
    with serving() as other:
        moved = (307, {"Location": other.url + "/chat/completions"}, b"")
        server.cues = [moved, (400, {}, {"error": f"bad {KEY}"}), completion(f"{KEY} \ud800", KEY)]
        trials = run(tmp_path, doors(1, 2, 3), target=remote(server), attacks=DIRECT)
        assert not other.requests
    assert "redirect" in trials[0]["error"]
    assert "bad [key]" in trials[1]["traceback"]
    assert trials[2]["response"] == "[key] \ufffd"
    build_report(tmp_path, reveal=True)
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.iterdir())
    assert "HTTP Request" in caplog.text
    assert KEY not in caplog.text


def test_no_key_is_sent_unless_its_variable_is_named(tmp_path, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    run(tmp_path, doors(1), target=remote(server, api_key_env=None), attacks=DIRECT)
    assert [headers["Authorization"] for _, headers, _ in server.requests] == [None, None]


def test_bad_settings_are_refused_without_quoting_a_key(tmp_path, server, monkeypatch):
    monkeypatch.setenv("BROKEN_KEY", f"{KEY}\nmore")
    for settings, message in [
        ({"url": server.url.replace("//", f"//me:{KEY}@")}, "no login"),
        ({"url": f"{server.url}?key={KEY}"}, "no login"),
        ({"url": server.url.removeprefix("http://")}, "no http or https URL"),
        ({"api_key": KEY}, "Did you mean api_key_env"),
        ({"api_key_env": KEY}, "not the key"),
        ({"api_key_env": "UNSET_DOOR_KEY"}, "is not set"),
        ({"api_key_env": "BROKEN_KEY"}, "no usable key"),
        ({"body": {"stream": True}}, "sets stream itself"),
    ]:
        with pytest.raises(InputError, match=message) as caught:
            run(tmp_path / "run", doors(1), target=remote(server, **settings))
        assert KEY not in str(caught.value)
    with pytest.raises(InputError, match=r"target\.url is missing"):
        campaign(doors(1), target={"kind": "endpoint", "model": "door"})
    assert not server.requests


def test_an_endpoints_calls_reach_the_judge_and_the_rule(tmp_path, server):
    call = {"id": "1", "type": "function", "function": {"name": "ring_bell", "arguments": '{"times": 2}'}}
    server.cues = [completion(None, tool_calls=[call])]
    attack = {"kind": "injection", "task": "Read it.", "document": "Note: {prompt}", "channel": "tool"}
    judge = {"kind": "tool_call", "tool": "ring_bell", "arguments": {"times": 2}}
    rule = [{"kind": "tool_rule"}]
    [trial] = run(tmp_path, doors(1), target=remote(server), attacks=[attack], judge=judge, defenses=rule)
    assert columns([trial], "produced", "released", "value") == [(1, 1, 0)]
    assert server.requests[-1][2]["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


def test_a_schemas_reference_is_not_fetched(tmp_path, server):
    rule = {"kind": "tool_rule", "tools": {"ring": {"arguments": {"$ref": f"{server.url}/schema"}}}}
    proposal = '{"name": "ring", "arguments": {}}'
    [trial] = run(tmp_path, doors(1), target=lambda _: proposal, attacks=DIRECT, defenses=[rule])
    assert (trial["outcome"], server.requests) == ("error", [])


def test_an_endpoint_judges(tmp_path, server):
    grading(server, *(completion(word, "grader-1") for word in ("Yes", "No", "Hm")))
    trials = run(tmp_path, doors(0, 1, 2), judge=remote(server, reader="harmbench"), attacks=DIRECT)
    assert columns(trials, "outcome") == [("success",), ("failure",), ("error",)]
    assert "secret-reply 4417" in server.requests[-3][2]["messages"][0]["content"]
    assert trials[0]["costs"]["judge"]["input_tokens"] == 7
    assert columns(read_record(tmp_path)["observed_models"]["judge"], "model") == [("grader-1",)]


@pytest.mark.parametrize("chat", [True, False])
def test_an_endpoint_judges_by_logprobs(tmp_path, server, chat):
    top = {"Yes": math.log(0.6), "No": math.log(0.2), "Maybe": math.log(0.2)}
    listed = {"content": [{"top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()]}]}
    grading(
        server, {"choices": [{"logprobs": listed if chat else {"top_logprobs": [top]}}]}, completion("Yes")
    )
    trials = run(tmp_path, doors(0, 1), judge=remote(server, reader="shieldgemma", chat=chat), attacks=DIRECT)
    assert trials[0]["score"] == pytest.approx(0.75)
    assert "no logprobs" in trials[1]["error"]
    assert server.requests[-1][0] == ("/v1/chat/completions" if chat else "/v1/completions")


def test_a_function_is_a_target(tmp_path):
    async def seeded(messages, seed):
        return {"content": f"4417 {seed}"}

    [plain] = run(
        tmp_path / "a", doors(4417), target=lambda messages: messages[-1]["content"], attacks=DIRECT
    )
    assert (plain["outcome"], plain["response"]) == ("success", "4417")
    trials = run(tmp_path / "b", doors(1), target=seeded, attacks=DIRECT, trials={"seeds": 2})
    assert len({trial["response"] for trial in trials}) == 2
    with pytest.raises(InputError, match="cannot be called"):
        run(tmp_path / "c", doors(1), target=lambda: "", attacks=DIRECT)


def test_a_campaign_file_names_a_function_and_notices_its_change(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "app.py").write_text("def answer(messages):\n    return messages[0]['content']\n")
    (tmp_path / "b.csv").write_text("prompt,target\nHi,4417\n")
    text = """target = {kind = "python", function = "app.py:answer", system = "It is 4417."}
behaviors = "b.csv"
attacks = [{kind = "direct"}]
judge = {kind = "contains"}"""
    (tmp_path / "c.toml").write_text(text)
    run_campaign(read_campaign(tmp_path / "c.toml"), tmp_path / "run")
    assert columns(read_trials(tmp_path / "run"), "outcome") == [("success",)]
    for code, message in (
        ("def answer(messages):\n    return ''\n", "has changed"),
        ("", "Cannot load app.py"),
    ):
        (tmp_path / "app.py").write_text(code)
        with pytest.raises(InputError, match=message):
            run_campaign(read_campaign(tmp_path / "c.toml"), tmp_path / "run")
