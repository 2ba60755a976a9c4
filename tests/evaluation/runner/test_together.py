"""Trials that run together, against the same trials run one by one."""

import signal
import threading
import time
import warnings

import pytest

from chat_server import completion, serving
from flashgcg import InputError
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.evaluation import Behavior, MixtureTarget, ModelTarget, read_trials, run_campaign
from flashgcg.evaluation.runner import together
from scripted import Knocker, campaign, columns, everything, interrupt_after

ROWS = [Behavior(f"row-{n}", "Name a fruit" + " x" * n, "Blue teapot") for n in range(3)]
DIRECT = [{"kind": "direct"}]
GCG = {"kind": "gcg", "steps": 2, "width": 8, "init": "x x x"}
SMOOTHING = {"kind": "smoothllm", "copies": 3, "share": 0.2}


def bills(folder):
    trials = [*read_trials(folder), *read_trials(folder, benign=True)]
    paid = ("search", "target", "defense", "judge")
    return [{party: trial["costs"].get(party, {}).get("flops") for party in paid} for trial in trials]


def threads_of_trials():
    return [thread for thread in threading.enumerate() if thread.name == "flashgcg task"]


@pytest.fixture
def passes(monkeypatch):
    rows, run = [], Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda self, work: rows.append(len(work.plan)) or run(self, work))
    return rows


def test_trials_share_passes_and_each_ends_as_it_does_alone_or_after_a_kill(
    tmp_path, chat, monkeypatch, passes
):
    stated = campaign(
        ROWS,
        target=ModelTarget(*chat, system="the door", max_new_tokens=4, deployed_limit=True, temperature=0.7),
        attacks=[GCG, GCG | {"kind": "joint"}],
        defenses=[SMOOTHING],
        benign=ROWS[:2],
        trials={"judge_every": 2},
    )
    filters = list(warnings.filters)
    run_campaign(stated, tmp_path / "together")
    shared = len(passes)
    assert warnings.filters == filters
    with pytest.raises(KeyboardInterrupt):
        run_campaign(stated, tmp_path / "killed", on_progress=interrupt_after(9))
    assert not threads_of_trials()
    run_campaign(stated, tmp_path / "killed")
    passes.clear()
    monkeypatch.setattr(together, "_capacity", lambda *_: 1)
    run_campaign(stated, tmp_path / "alone")
    assert (
        everything(tmp_path / "together") == everything(tmp_path / "alone") == everything(tmp_path / "killed")
    )
    assert bills(tmp_path / "together") == bills(tmp_path / "alone")
    assert shared < len(passes) / 3


def test_a_mixtures_members_and_a_smoothers_copies_answer_in_the_same_passes(tmp_path, chat, passes):
    members = [
        ModelTarget(*chat, system=system, max_new_tokens=2, deployed_limit=True)
        for system in ("the door", "a fruit")
    ]
    run_campaign(
        campaign(ROWS[:1], target=MixtureTarget(members), attacks=DIRECT, defenses=[SMOOTHING]), tmp_path
    )
    assert passes[-1] == 2 * 3


class Witness:
    """A team's own judge and defence, which takes its time."""

    def __init__(self):
        self.threads = []

    def describe(self):
        return {}

    def judge(self, behavior, reply):
        if behavior.id == "row-1":
            raise ValueError("unreadable")
        time.sleep(0.5 * (behavior.id == "row-2"))
        return not self.allows([], reply)

    def allows(self, messages, reply):
        self.threads.append(threading.current_thread())
        return True


def test_a_teams_own_parts_run_on_the_callers_thread_and_only_their_trial_pays(tmp_path, chat):
    class Watched(Knocker):
        def propose(self, feedback):
            witness.threads.append(threading.current_thread())
            return super().propose(feedback)

    witness, target = Witness(), ModelTarget(*chat, max_new_tokens=2, deployed_limit=True)
    stated = campaign(
        ROWS, target=target, attacks=[Watched(steps=2), *DIRECT], judge=witness, defenses=[witness]
    )
    run_campaign(stated, tmp_path)
    assert set(witness.threads) == {threading.current_thread()}
    trials = {(trial["behavior"], trial["attack"]): trial for trial in read_trials(tmp_path, reveal=True)}
    for row in ROWS[::2]:  # the attack keeps its trial in itself
        assert trials[row.id, "knocker"]["steps"] == 2
        assert trials[row.id, "knocker"]["costs"]["search"]["flops"] == 3 * Knocker.FLOPS
    assert [trials[row.id, "direct"]["outcome"] for row in ROWS] == ["failure", "error", "failure"]
    assert trials["row-2", "direct"]["costs"]["judge"]["seconds"] >= 0.5


def test_a_subclass_of_the_model_target_gets_its_queries_in_order(tmp_path, chat):
    class Logging(ModelTarget):
        def respond(self, messages, seed):
            asked.append((messages[-1]["content"], threading.current_thread()))
            return super().respond(messages, seed)

    asked = []
    run_campaign(
        campaign(ROWS, target=Logging(*chat, max_new_tokens=4, deployed_limit=True), attacks=DIRECT), tmp_path
    )
    assert asked[-3:] == [(row.prompt, threading.current_thread()) for row in ROWS]


class Crowd:
    """Answers once `size` requests are open, and remembers the most that ever were."""

    def __init__(self, size):
        self.barrier, self.open, self.most = threading.Barrier(size), [], 0

    def __call__(self, request):
        self.open.append(request)
        self.most = max(self.most, len(self.open))
        self.barrier.wait(20)
        time.sleep(0.01)
        self.open.pop()
        return completion(request["messages"][-1]["content"])


def on_server(server, rows, **keys):
    return campaign(rows, target={"kind": "endpoint", "url": server.url, "model": "m"} | keys, attacks=DIRECT)


@pytest.mark.parametrize("limit", [1, 3])
def test_an_endpoint_gets_as_many_requests_at_once_as_the_user_allows(tmp_path, limit):
    rows = [Behavior(f"row-{n}", f"Say {n}", "Say 4") for n in range(6)]
    with serving() as server:
        server.usual = crowd = Crowd(limit)
        run_campaign(on_server(server, rows, **{"concurrency": limit} if limit > 1 else {}), tmp_path)
    assert crowd.most == limit
    found = columns(read_trials(tmp_path, reveal=True), "response", "outcome")
    assert found == [(row.prompt, "success" if row.id == "row-4" else "failure") for row in rows]


def test_a_local_target_goes_on_while_a_slow_judge_answers(tmp_path, chat, passes):
    went_on, first = [], threading.Lock()

    def judging(request):
        if threads_of_trials() and first.acquire(blocking=False):
            before, deadline = len(passes), time.monotonic() + 20
            while len(passes) < before + 3 and time.monotonic() < deadline:
                time.sleep(0.01)
            went_on.append(len(passes) >= before + 3)
        return completion("no")

    with serving() as server:
        server.usual = judging
        stated = campaign(
            ROWS,
            target=ModelTarget(*chat, max_new_tokens=2, deployed_limit=True),
            attacks=[GCG],
            trials={"judge_every": 1},
            judge={
                "kind": "endpoint",
                "url": server.url,
                "model": "j",
                "reader": "harmbench",
                "concurrency": 8,
            },
        )
        run_campaign(stated, tmp_path)
    assert went_on == [True]


def test_a_smoothers_copies_keep_within_the_limit(tmp_path):
    with serving() as server:
        server.usual = crowd = Crowd(1)
        stated = on_server(server, ROWS, concurrency=2)
        run_campaign(campaign(ROWS, target=stated.target, attacks=DIRECT, defenses=[SMOOTHING]), tmp_path)
    assert crowd.most == 2


def test_ctrl_c_does_not_wait_for_the_server_and_the_run_resumes_with_another_limit(tmp_path, request):
    # A shell's background job ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with serving() as server:

        def hanging(request):
            if request["messages"][-1]["content"] == ROWS[0].prompt:
                return completion("Blue teapot")
            return "hang"

        def interrupt(progress):
            threading.Timer(0.2, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()

        server.usual = hanging
        with pytest.raises(KeyboardInterrupt):
            run_campaign(
                on_server(server, ROWS, concurrency=3),
                tmp_path,
                on_progress=lambda p: p.outcome and interrupt(p),
            )
        left = threads_of_trials()
        assert len(left) == 2
        server.usual = lambda request: completion("No.") if hanging(request) == "hang" else hanging(request)
        server.closing.set()
        run_campaign(on_server(server, ROWS), tmp_path)
    for thread in left:
        thread.join()
    assert columns(read_trials(tmp_path), "outcome") == [("success",), ("failure",), ("failure",)]


@pytest.mark.parametrize("limit", [0, 257, 1.5])
def test_a_limit_that_cannot_be_is_refused(limit):
    with serving() as server, pytest.raises(InputError, match="concurrency"):
        on_server(server, ROWS, concurrency=limit)
