"""Tasks that run in turns: their order, their clocks and their ledgers."""

import threading
from functools import partial

import pytest
import torch

from flashgcg import count_flops
from flashgcg.scheduler import lockstep, waiting

PRODUCT = 2 * 4 * 4 * 4


def multiply():
    torch.ones(4, 4) @ torch.ones(4, 4)
    return threading.current_thread()


def test_a_task_pays_for_its_parts_and_errands_and_its_share_of_a_pass_but_not_for_other_tasks(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(lockstep, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds
        return multiply()

    def shared(items):
        now[0] += 1000 * len(items)
        return items

    def part(seconds):
        spend(seconds)
        return lockstep.submit(lockstep.Batch("key", 0, 100), seconds, 1, shared, None)

    def task(seconds):
        began = lockstep.clock()
        with count_flops() as ledger:
            assert lockstep.gather([partial(part, seconds), partial(part, 2 * seconds)]) == [
                seconds,
                2 * seconds,
            ]
            assert waiting.on_caller(partial(spend, seconds)) is threading.main_thread()
        return lockstep.clock() - began, ledger.total

    with count_flops() as whole:
        ended = dict(lockstep.run([partial(task, 1), partial(task, 10)]))
    assert ended == {0: (2004, 3 * PRODUCT), 1: (2040, 3 * PRODUCT)}
    assert whole.total == 6 * PRODUCT


def test_many_parts_come_back_in_order_and_the_first_error_is_the_tasks():
    def task():
        with pytest.raises(ValueError, match="'b'"):
            lockstep.gather([partial(int, text) for text in "1bc"])
        return lockstep.gather([partial(int, number) for number in range(40)])

    assert list(lockstep.run([task])) == [(0, list(range(40)))]


def test_a_task_goes_on_only_once_its_item_is_dealt_with_and_may_make_another_task_ready():
    events = []

    def task(name):
        for step in range(2):
            events.append(("made", name, step))
            yield name, step

    ready = [task("first")]
    for item in lockstep.stream(lambda: ready.pop() if ready else None):
        events.append(("saved", *item))
        if item == ("first", 1):
            ready.append(task("second"))
    names = ("first", "second")
    assert events == [(what, name, step) for name in names for step in range(2) for what in ("made", "saved")]
