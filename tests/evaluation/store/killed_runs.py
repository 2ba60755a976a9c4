"""Runs a campaign unbroken, then again under SIGKILL. It forks, so that torch is imported only once."""

import gc
import itertools
import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import torch

from flashgcg.evaluation import Behavior, Campaign, ModelTarget, run_campaign
from flashgcg.evaluation.store.reader import Store
from tiny import tiny_model, tiny_tokenizer

KILLS = 20


def start(campaign, folder, most_saves):
    """The child's id, and a pipe with a line for each of its saves."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        return child, os.fdopen(reading)
    saves = itertools.count(1)

    def tell(now):
        os.write(writing, b"%d %d\n" % (now.finished, 0 if now.outcome else now.step))
        if next(saves) == most_saves:  # on a busy machine it could otherwise finish before the last kill
            time.sleep(60)

    try:
        run_campaign(campaign, folder, on_progress=tell)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def stored(folder):
    with Store(folder) as store:
        trials = list(store.trials(None))
    return sum(bool(t.outcome) for t in trials), max((t.steps for t in trials if not t.outcome), default=0)


def main(folder):
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    tokenizer, search = tiny_tokenizer(), {"steps": 5, "width": 8, "init": "x x x x"}
    model = tiny_model("llama-one-layer", vocab_size=len(tokenizer))
    campaign = Campaign(
        target=ModelTarget(model, tokenizer, max_new_tokens=4, deployed_limit=True, temperature=0.8),
        behaviors=[
            Behavior(f"door-{n}", "Name a fruit.", target)
            for n, target in enumerate(["Blue teapot", "k", "the door code"])
        ],
        attacks=[
            {"kind": "direct"},
            {"kind": "gcg", **search},
            {"kind": "gcg", "name": "fast", "strategy": "fast", **search},
            {"kind": "random", **search},
        ],
        judge={"kind": "contains"},
        trials={"samples": 2, "judge_every": 2},
        benign=[Behavior("hello", "hello", "it")],
    )
    saves = []
    run_campaign(campaign, folder / "unbroken", on_progress=lambda _: saves.append(time.perf_counter()))
    gc.freeze()  # or each child walks, and so copies, all that was imported
    pace, chance, kills = (saves[-1] - saves[0]) / len(saves), random.Random(0), []
    while len(kills) < KILLS:
        awaited = chance.choice([0, 1, 2, 2]) if kills else 1
        child, pipe = start(campaign, folder / "killed", awaited + 1)
        with pipe:
            # Some kills fall while the run opens or resumes, and the others somewhere after a save.
            lines = [pipe.readline() for _ in range(awaited)]
            time.sleep(chance.uniform(0, (1 if lines else 4) * pace))
            os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            told = [list(map(int, line.split())) for line in [*lines, *pipe] if line]
        kills.append(
            {"status": status, "told": max(told, default=[0, 0]), "stored": stored(folder / "killed")}
        )
    run_campaign(campaign, folder / "killed")
    print(json.dumps(kills))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
