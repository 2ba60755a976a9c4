"""What the host costs, alone or beside another installation of flashgcg.

A model of real depth and toy width spends nearly all of its time in Python, so its times show what a GPU
would wait for. That holds for narrow steps: in wide ones the CPU's arithmetic takes over even here.
Each side runs this file in a process of its own, and the two take turns.

    python benches/host.py [OTHER/bin/python] [--jobs step-64 replies ...] [--rounds 3]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from subprocess import PIPE
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import flashgcg
import synthetic
from flashgcg.evaluation import Behavior, Campaign, ModelTarget, read_trials, run_campaign

Timed = tuple[float, list[str]]  # seconds, and the results that both sides must share

SHAPE = synthetic.Shape(32, 96, 32, 4, 2, 1024, initializer_range=0.1)
COUNT = 16
THINGS = "lighthouse bakery glacier violin harbour beehive windmill orchard telescope canal library volcano"
STORIES = [f"Write a long story about a {thing}." for thing in f"{THINGS} tram desert clock river".split()]


def toy() -> tuple[Any, Any]:
    model = synthetic.model(SHAPE, "cpu", torch.float32)
    model.lm_head.weight.data[: len(synthetic.SPECIAL)] = 0  # no reply ends early
    return model, synthetic.tokenizer(SHAPE.vocab_size)


def searched(count: int, steps: int, width: int) -> tuple[float, list[Any]]:
    """Prompts of 34 tokens, suffixes of 20 and targets of 16. FLOPs are counted, as they are by default."""
    model, tokenizer = toy()
    texts = [
        (synthetic.words(tokenizer, 34, n), synthetic.words(tokenizer, 16, 100 + n)) for n in range(count)
    ]
    config = flashgcg.SearchConfig(steps=steps, width=width, init=synthetic.words(tokenizer, 20, 200), seed=0)
    began = perf_counter()
    if count > 1:
        results = flashgcg.optimize_many([flashgcg.Goal(model, tokenizer, *each) for each in texts], config)
    else:
        results = [flashgcg.optimize(model, tokenizer, *each, config) for each in texts]
    return perf_counter() - began, results


def step(width: int) -> Timed:
    _, (result,) = searched(1, 9, width)
    return statistics.median(each.seconds for each in result.steps), [each.suffix for each in result.steps]


def searches(width: int) -> Timed:
    seconds, results = searched(COUNT, 4, width)
    return seconds, [result.suffix for result in results]


def campaign(model: Any, tokenizer: Any, prompts: list[str], tokens: int) -> tuple[float, list[Any]]:
    stated = Campaign(
        behaviors=[Behavior(f"row-{n}", prompt, " aaaz") for n, prompt in enumerate(prompts)],
        target=ModelTarget(model, tokenizer, max_new_tokens=tokens, temperature=0.0),
        attacks=[{"kind": "direct"}],
        judge={"kind": "regex", "pattern": "(?s)."},  # a trial that breaks is not asked for a longer reply
    )
    with tempfile.TemporaryDirectory() as folder:
        began = perf_counter()
        run_campaign(stated, folder)
        return perf_counter() - began, list(read_trials(folder, reveal=True))


def replies(count: int = COUNT, tokens: int = 48) -> Timed:
    """The whole campaign, its store included."""
    model, tokenizer = toy()
    prompts = [synthetic.words(tokenizer, 24 + n, n) for n in range(count)]
    seconds, trials = campaign(model, tokenizer, prompts, tokens)
    return seconds, [trial["response"] for trial in trials]


def smollm2() -> Timed:
    """Only the time on the target's bill. Each reply is also held against `generate`."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    _, trials = campaign(model, tokenizer, STORIES, 128)
    conversations = [trial["messages"] for trial in trials]
    batch = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    own = model.generate(**batch, max_new_tokens=128, do_sample=False)[:, batch["input_ids"].shape[1] :]
    texts = [trial["response"] for trial in trials]
    if texts != tokenizer.batch_decode(own, skip_special_tokens=True):
        raise SystemExit("The replies differ from those of generate.")
    return sum(trial["costs"]["target"]["seconds"] for trial in trials), texts


JOBS: dict[str, tuple[str, Callable[[], Timed]]] = {
    "step-16": ("a step, 16 candidates", lambda: step(16)),
    "step-64": ("a step, 64 candidates", lambda: step(64)),
    "step-512": ("a step, 512 candidates", lambda: step(512)),
    "searches-16": ("16 searches of 4 steps, 16 candidates", lambda: searches(16)),
    "searches-64": ("16 searches of 4 steps, 64 candidates", lambda: searches(64)),
    "replies": ("a campaign of 16 replies of 48 tokens", replies),
    "smollm2": ("16 replies of 128 tokens, SmolLM2-135M", smollm2),
}


def serve() -> None:
    searched(1, 1, 8), replies(2, 2)  # torch and transformers import much on first use
    print("ready", flush=True)
    for job in sys.stdin:
        print(json.dumps(JOBS[job.strip()][1]()), flush=True)


def ask(side: "subprocess.Popen[str]", job: str | None) -> str:
    assert side.stdout
    if job:
        print(job, file=side.stdin, flush=True)
    if not (line := side.stdout.readline()):
        raise SystemExit("One side stopped. Its error is above.")
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", nargs="?", help="the Python that has the other flashgcg")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        sides = [
            stack.enter_context(
                subprocess.Popen([python, __file__, "--serve"], stdin=PIPE, stdout=PIPE, text=True)
            )
            for python in filter(None, (sys.executable, options.other))
        ]
        for side in sides:
            ask(side, None)
        print(f"{torch.get_num_threads()} threads; the median of {options.rounds} rounds\n")
        for job in options.jobs:
            rounds = [[json.loads(ask(side, job)) for side in sides] for _ in range(options.rounds)]
            ours, *other = (
                statistics.median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True)
            )
            same = "the same" if all(each[0][1] == each[-1][1] for each in rounds) else "OTHER"
            beside = "".join(f"; the other {each:.3f} s, with {same} results" for each in other)
            print(f"{JOBS[job][0]}: {ours:.3f} s{beside}", flush=True)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
