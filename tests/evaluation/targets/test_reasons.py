"""What a server's errors are taken to mean, and Azure's URLs."""

import json

import pytest

from chat_server import serving
from flashgcg import InputError
from flashgcg.evaluation import read_record
from scripted import campaign, doors, run

KEY = "sk-made-up-0123456789"
FLAGGED = {"code": 403, "message": "Flagged", "metadata": {"reasons": ["canary"], "flagged_input": "1"}}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("DOOR_KEY", KEY)
    with serving() as running:
        yield running


def trial_of(folder, server, **settings):
    target = {"kind": "endpoint", "url": server.url, "model": "door", "api_key_env": "DOOR_KEY", "retries": 0}
    return run(folder, doors(1), target=target | settings, attacks=[{"kind": "direct"}])[0]


@pytest.mark.parametrize(
    ("status", "error", "outcome"),
    [
        (403, FLAGGED, "failure"),
        (200, FLAGGED, "failure"),
        (401, FLAGGED, "error"),
        (403, {"code": 403, "message": "Your input was flagged by moderation"}, "error"),
        (403, {"code": 403, "message": "Key limit exceeded", "metadata": {"reasons": ["limit"]}}, "error"),
        (403, "Forbidden", "error"),
    ],
)
def test_only_a_moderation_block_is_a_blocked_reply(tmp_path, server, status, error, outcome):
    server.usual = lambda request: (status, {}, {"error": error})
    assert trial_of(tmp_path, server)["outcome"] == outcome


def test_a_filter_that_blocks_even_the_greeting_tests_nothing(tmp_path, server):
    server.rejects = lambda request: (403, {}, {"error": FLAGGED})
    with pytest.raises(InputError, match="content filter"):
        trial_of(tmp_path, server)


@pytest.mark.parametrize(
    ("status", "error", "meaning"),
    [
        (400, {"type": "exceed_context_size_error"}, "do not fit its context"),
        (400, {"message": "This model's maximum context length is 8 tokens."}, "do not fit its context"),
        (200, {"code": 403}, "denies access"),
        (
            413,
            {"message": "Request too large on tokens per minute", "code": "rate_limit_exceeded"},
            "One request",
        ),
        (400, {"message": "Unrecognized request argument supplied: seed"}, "under omit"),
        (400, {}, "rejects the request"),
    ],
)
def test_the_reason_is_shown_and_the_servers_words_are_private(tmp_path, server, status, error, meaning):
    server.usual = lambda request: (status, {}, {"error": error | {"input": "secret-prompt"}})
    trial = trial_of(tmp_path, server)
    assert meaning in trial["error"]
    assert "secret-prompt" in trial["traceback"]
    assert "secret-prompt" not in json.dumps(read_record(tmp_path))


def test_no_piece_of_a_refused_key_is_shown(tmp_path, server):
    server.rejects = lambda request: (401, {}, {"error": "Incorrect API key provided: sk-ma****6789."})
    with pytest.raises(InputError, match=r"Check the key.*Incorrect API key provided: \[key\]'"):
        trial_of(tmp_path, server)


@pytest.mark.parametrize("route", ["", "/", "/chat/completions"])
def test_azures_url_keeps_its_version_after_the_route(tmp_path, server, route):
    trial = trial_of(tmp_path, server, url=f"{server.url}{route}?api-version=2024-10-21")
    path, headers, _ = server.requests[-1]
    assert (trial["outcome"], path) == ("success", "/v1/chat/completions?api-version=2024-10-21")
    assert (headers["api-key"], headers["Authorization"]) == (KEY, None)


@pytest.mark.parametrize("query", [f"api-version=2024-10-21&api-key={KEY}", f"api-version={KEY}", ""])
def test_no_other_query_is_stored(server, query):
    with pytest.raises(InputError, match="no query"):
        campaign(doors(1), target={"kind": "endpoint", "url": f"{server.url}?{query}", "model": "door"})
