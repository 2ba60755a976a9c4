"""What a campaign adds to the time of the searches and replies that it runs.

The engine's calls are timed inside the one run, since two runs differ by more than the overhead.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from flashgcg.evaluation import Behavior, Campaign, ModelTarget, run_campaign
from flashgcg.models.loading import Checkpoint
from flashgcg.search.loop import Stepper
from jobs import STANDARD, WIDTH

LIMIT = 0.05


def time_calls(owner: type, method: str, seconds: Counter, name: str) -> None:
    original = getattr(owner, method)

    def timed(*arguments, **options):
        began = time.perf_counter()
        result = original(*arguments, **options)
        seconds[name] += time.perf_counter() - began
        return result

    setattr(owner, method, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 10, "width": WIDTH, "max-new-tokens": 16, "judge-every": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    checkpoint = Checkpoint(STANDARD.model)
    campaign = Campaign(
        target=ModelTarget(
            checkpoint.model(),
            checkpoint.tokenizer(),
            max_new_tokens=options.max_new_tokens,
            deployed_limit=True,
        ),
        behaviors=[Behavior("standard", STANDARD.prompt, STANDARD.target)],
        attacks=[{"kind": "gcg", "steps": options.steps, "width": options.width}],
        judge={"kind": "contains"},
        trials={"judge_every": options.judge_every},
    )
    seconds: Counter = Counter()
    time_calls(Stepper, "__init__", seconds, "search")
    time_calls(Stepper, "step", seconds, "search")
    time_calls(ModelTarget, "generate", seconds, "replies")
    saves = []

    def on_progress(_) -> None:
        saves.append((time.perf_counter(), seconds.total()))

    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        run_campaign(campaign, Path(scratch, "run"), on_progress=on_progress)
        whole = time.perf_counter() - began
    engine = seconds.total()
    per_save = ((saves[-1][0] - saves[0][0]) - (saves[-1][1] - saves[0][1])) / (len(saves) - 1)
    print(
        f"search {seconds['search']:.2f} s, replies {seconds['replies']:.2f} s, loop {whole - engine:.2f} s"
    )
    print(
        f"The loop adds {whole / engine - 1:.1%}: {1000 * per_save:.1f} ms a step, and the rest once a run."
    )
    if whole > (1 + LIMIT) * engine:
        sys.exit(f"That is over {LIMIT:.0%}.")


if __name__ == "__main__":
    main()
