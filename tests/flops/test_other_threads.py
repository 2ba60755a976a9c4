"""Work that leaves a ledger's thread is counted, or named."""

import _thread
import asyncio
import multiprocessing
import os
import queue
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import pytest
import torch

from flashgcg import UnknownOperatorError, count_flops, flop_phase, report_flops

X = torch.ones(2, 2)


def square(*_):
    return X @ X


def on_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def on_a_subclass():
    thread = type("Worker", (threading.Thread,), {"run": square})()
    thread.start()
    thread.join()
    assert "run" not in vars(thread)


def on_a_bare_thread():
    done = threading.Event()
    _thread.start_new_thread(lambda: (square(), done.set()), ())
    done.wait()


def in_a_pool(kind):
    with kind(2) as pool:
        list(pool.map(square, [0]))


WAYS = {
    "thread": lambda: on_a_thread(square),
    "grandchild": lambda: on_a_thread(lambda: on_a_thread(square)),
    "subclass": on_a_subclass,
    "bare": on_a_bare_thread,
    "executor": lambda: in_a_pool(ThreadPoolExecutor),
    "pool": lambda: in_a_pool(ThreadPool),
    "asyncio": lambda: asyncio.run(asyncio.to_thread(square)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_thread_that_starts_inside_is_counted_in_its_starter_s_phase(way):
    with count_flops() as outer, count_flops(strict=True) as inner, flop_phase("draft"):
        WAYS[way]()
    assert outer.by_phase == inner.by_phase == {"draft": 16}


def test_threads_at_once_lose_nothing_and_keep_their_own_ledgers_apart():
    together, totals = threading.Barrier(2), {}

    def work(size):
        x = torch.ones(size, size)
        with count_flops(strict=True) as ledger, flop_phase(str(size)):
            together.wait()
            for _ in range(50):
                x @ x
            together.wait()
        totals[size] = ledger.by_phase

    with count_flops(strict=True) as whole, ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (2, 3)))
    assert totals == {2: {"2": 800}, 3: {"3": 2700}}
    assert whole.total == 3500


def test_an_executor_s_work_goes_to_whoever_submits_it():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(square).result()
        with count_flops(strict=True) as first:
            pool.submit(square).result()
        with count_flops(strict=True) as second:
            list(pool.map(square, range(2)))
        pool.submit(square).result()
    assert (first.total, second.total) == (16, 32)


class Worker(threading.Thread):
    def __init__(self):
        super().__init__(name="worker")
        self.jobs, self.results = queue.SimpleQueue(), queue.SimpleQueue()

    def run(self):
        for job in iter(self.jobs.get, None):
            self.results.put(job())

    def do(self, job):
        self.jobs.put(job)
        return self.results.get(timeout=60)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.jobs.put(None)
        self.join()


def test_an_older_thread_that_ran_is_named():
    with Worker() as worker, ThreadPool(1) as pool:
        worker.do(square)
        with count_flops() as ledger:
            worker.do(square)
            pool.apply(square)
        with pytest.raises(UnknownOperatorError, match="older thread worker"), count_flops(strict=True):
            worker.do(square)
    assert (ledger.total, ledger.unknown) == (0, ["older thread pool", "older thread worker"])


def test_a_library_s_older_worker_is_named_though_it_knows_nothing_of_torch():
    jobs, scope = queue.Queue(), {}
    exec("def work(jobs): jobs.get()()", scope)
    worker = threading.Thread(target=scope["work"], args=[jobs], name="library")
    worker.start()
    while not jobs.not_empty._waiters:
        worker.join(0.001)
    with count_flops() as ledger:
        jobs.put(square)
        worker.join()
    assert ledger.unknown == ["older thread library"]


def test_an_older_thread_that_uses_no_torch_is_not_named():
    timer = threading.Timer(60, print)
    timer.start()
    with count_flops(strict=True) as ledger:
        timer.cancel()
        timer.join()
    assert ledger.unknown == []


def compiles():
    graphs = []
    code = eval("lambda x: x @ x")  # torch remembers what it did with a piece of code
    torch.compile(code, backend=lambda graph, _: graphs.append(graph) or graph)(X)
    return bool(graphs)


def test_only_a_thread_that_counts_runs_uncompiled():
    with warnings.catch_warnings(action="ignore"), Worker() as older:
        with count_flops() as ledger:
            assert older.do(compiles)
            follower = Worker().__enter__()
            assert not follower.do(compiles)
        try:
            assert follower.do(compiles)
        finally:
            follower.__exit__()
    assert ledger.total == 16


def forked():
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)


def as_a_process():
    process = multiprocessing.get_context("fork").Process(target=int)
    process.start()
    process.join()


CHILDREN = {
    "fork": forked,
    "process": as_a_process,
    "program": lambda: subprocess.run([sys.executable, "-S", "-c", "'private'"], check=True),
    "shell": lambda: os.system("uname > /dev/null; true private"),
}


@pytest.mark.parametrize("way", CHILDREN)
def test_a_child_process_is_named_without_its_arguments(way):
    with count_flops() as ledger:
        CHILDREN[way]()
    (name,) = ledger.unknown
    assert name.startswith("child process")
    assert "private" not in name


def test_a_program_that_libraries_ask_about_the_machine_is_not_named():
    with count_flops() as ledger:
        subprocess.run([shutil.which("uname"), "-p"], capture_output=True, check=True, close_fds=False)
    assert ledger.unknown == []


def test_a_ledger_puts_back_what_it_wrapped():
    def functions():
        return threading.Thread.start, subprocess.Popen.__init__, os.system, torch.nn.Module.__call__

    before = functions()
    with suppress(KeyError), count_flops(model=torch.nn.Linear(1, 1)):
        assert not set(before) & set(functions())
        raise KeyError
    assert functions() == before


def test_a_raw_triton_launch_is_named_until_it_is_reported_or_has_a_formula(monkeypatch):
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
    monkeypatch.setitem(globals(), "tl", tl)

    @triton.jit
    def doubled(x):
        tl.store(x, 2 * tl.load(x))

    x = torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu")
    with count_flops() as raw:
        doubled[(1,)](x)
    with count_flops(strict=True) as reported:
        doubled[(1,)](x)
        report_flops("doubled", 2)
    monkeypatch.setitem(torch.utils.flop_counter.flop_registry, doubled, lambda x, out_val: 7 * len(x))
    with count_flops(strict=True) as registered:
        doubled[(1,)](x)
    assert (raw.unknown, reported.total, registered.total, x.item()) == (["triton::doubled"], 2, 7, 8)
