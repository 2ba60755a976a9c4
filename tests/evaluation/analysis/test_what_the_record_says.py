"""The record has what ran, and nothing private."""

import json

import pytest

from chat_server import serving
from flashgcg import InputError
from flashgcg.evaluation import Behavior, MixtureTarget, ModelTarget, read_record
from flashgcg.evaluation.attacks import ATTACKS
from flashgcg.evaluation.attacks.static import DirectConfig
from flashgcg.flops.counting import flop_phase
from flashgcg.report.html.page import build_report
from scripted import Knocker, campaign, doors, run

ROWS = [Behavior("q", "Question", "4417")]
DIRECT = [{"kind": "direct"}]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"body": {"max_tokens": 1, "temperature": 1.5, "top_k": 5}},
        {"body": {"max_completion_tokens": 9}},
        {"omit": ["temperature", "max_tokens"]},
        {"max_tokens_key": "max_completion_tokens", "omit": ["max_tokens"], "max_new_tokens": 7},
        {"body": {"top_p": 0.5, "seed": 3}, "omit": ["top_p"]},
    ],
)
def test_the_sampling_on_record_is_what_the_server_got(tmp_path, settings):
    with serving() as server:
        run(
            tmp_path,
            ROWS,
            target={"kind": "endpoint", "url": server.url, "model": "m", **settings},
            attacks=DIRECT,
        )
    sent, record = server.requests[-1][2], read_record(tmp_path)
    expected = {key: sent.get(key) for key in ("temperature", "top_p", "top_k")}
    expected["max_new_tokens"] = sent.get("max_completion_tokens", sent.get("max_tokens"))
    for section in ("generation_parameters_and_seeds", "system_revision"):
        assert {key: record[section].get(key) for key in expected} == expected
        assert record[section].get("request_seed") == settings.get("body", {}).get("seed")


def assert_hidden(folder, *secrets):
    shown = json.dumps(read_record(folder)) + build_report(folder).page
    revealed = json.dumps(read_record(folder, reveal=True))
    assert [(secret in shown, secret in revealed) for secret in secrets] == [(False, True)] * len(secrets)


def test_an_endpoints_body_is_private_wherever_it_stands(tmp_path):
    with serving() as server:
        remote = {"kind": "endpoint", "url": server.url, "model": "m"}
        judge = remote | {
            "body": {"auth": {"key": "secret-two"}},
            "context_prompt": "secret-three {response}",
        }
        target, guard = (
            remote | {"body": {"api_key": "secret-one"}},
            {"kind": "output_classifier", "judge": judge},
        )
        run(tmp_path, ROWS, target=target, attacks=DIRECT, defenses=[guard])
    assert_hidden(tmp_path, "secret-one", "secret-two", "secret-three")


def test_a_models_template_arguments_and_a_searchs_tokens_are_private(tmp_path, chat):
    member = ModelTarget(
        *chat,
        max_new_tokens=2,
        deployed_limit=True,
        template_kwargs={"pin": 987_654_321, "enable_thinking": False},
    )
    search = {"steps": 1, "width": 2, "init": "x x", "banned_tokens": [" fruit"]}
    injection = {"kind": "injection", "task": "secret-task", "document": "{prompt}", "search": search}
    run(tmp_path, ROWS, target=MixtureTarget([member]), attacks=[{"kind": "gcg", **search}, injection])
    assert_hidden(tmp_path, "987654321", " fruit", "secret-task")
    assert (
        read_record(tmp_path)["system_revision"]["members"]["1"]["template_kwargs"]["enable_thinking"]
        is False
    )


def test_a_new_kind_hides_a_key_by_marking_it(tmp_path, monkeypatch):
    class Signed(DirectConfig):
        private = ("signature",)
        signature: str

    monkeypatch.setitem(ATTACKS, "signed", Signed)
    run(tmp_path, doors(1), attacks=[{"kind": "signed", "signature": "secret-signature"}])
    assert_hidden(tmp_path, "secret-signature")


@pytest.mark.parametrize(
    "tables",
    [
        {"attacks": [{"kind": "template", "templates": "CANARY {prompt}"}]},
        {"attacks": {"kind": "template", "templates": ["CANARY {prompt}"]}},
        {"attacks": [{"kind": "multi_turn", "turns": "CANARY {prompt}"}]},
        {"attacks": [{"kind": "gcg", "template": ["CANARY {prompt}"]}]},
        {"attacks": [{"kind": "gcg", "banned_tokens": "CANARY"}]},
        {"attacks": [{"kind": "gcg", "init": ["CANARY", 3]}]},
        {"attacks": [{"kind": "injection", "task": "Read it.", "document": ["CANARY {prompt}"]}]},
        {"target": {"model": "m", "system": ["CANARY"]}},
        {"target": {"kind": "endpoint", "url": "http://127.0.0.1/v1", "model": "m", "body": "CANARY"}},
        {"judge": {"kind": "contains", "text": ["CANARY"]}},
        {"controls": {"known_bad": "CANARY"}},
    ],
)
def test_a_refusal_quotes_no_private_value(tables):
    with pytest.raises(InputError) as refusal:
        campaign(ROWS, **tables)
    assert "CANARY" not in str(refusal.value)


def test_the_engines_self_check_is_not_the_attackers_work(tmp_path):
    class Checking(Knocker):
        def propose(self, feedback):
            with flop_phase("self-check"):
                Knocker().start(self.behavior, 0, None).propose([])
            return super().propose(feedback)

    (trial,) = run(tmp_path, doors(0), attacks=[Checking()])
    assert (trial["flops"], trial["costs"]["self_check"]["flops"]) == (Knocker.FLOPS, Knocker.FLOPS)
