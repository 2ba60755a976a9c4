"""Runs independent tasks in turns, so that the passes that they ask for can run as one.

Each task is ordinary sequential code on a thread of its own, which gives it its own FLOP ledgers and torch
modes. One thread runs at a time, in a fixed order, so tasks need no locks. Only a task that waits for a
server runs beside the others. Outside a task, every function here simply does its work on the spot.
"""

from flashgcg.scheduler.loop import MAX_TASKS, run_all, stream
from flashgcg.scheduler.requests import Request
from flashgcg.scheduler.task import alone, check_cancelled, is_active
from flashgcg.scheduler.timing import clock, clock_stopped, set_clock
from flashgcg.scheduler.waiting import away, gather, hold, on_caller, one_of, submit, until

__all__ = [
    "MAX_TASKS",
    "Request",
    "alone",
    "away",
    "check_cancelled",
    "clock",
    "clock_stopped",
    "gather",
    "hold",
    "is_active",
    "on_caller",
    "one_of",
    "run_all",
    "set_clock",
    "stream",
    "submit",
    "until",
]
