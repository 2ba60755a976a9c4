"""What saving one step of a trial costs, early and late in a long search.

Saving is all that makes the trial's state and stores it. The model plays no part, so it is tiny.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from flashgcg.evaluation import Behavior, Campaign, ModelTarget, run_campaign
from flashgcg.evaluation.attacks.suffix.task import SuffixSearch
from flashgcg.evaluation.runner.tally import Tally
from flashgcg.evaluation.store.writer import Writer
from loop_overhead import time_calls

LIMIT = 1.5  # late over early
WINDOW = 10  # steps on each side


def tiny_target() -> ModelTarget:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(letters), eos_token_id=None, **shape)).eval()
    return ModelTarget(
        model, PreTrainedTokenizerFast(tokenizer_object=core), max_new_tokens=24, deployed_limit=True
    )


def bytes_written() -> int:
    """By this process. Linux only."""
    return int(Path("/proc/self/io").read_text().split("wchar: ")[1].split()[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=["gcg", "joint"], default="gcg")
    parser.add_argument("--strategy", default="exact")
    arguments, seconds, totals = parser.parse_args(), Counter(), {}
    for owner, method in ((SuffixSearch, "state"), (Tally, "saved"), (Writer, "save")):
        time_calls(owner, method, seconds, "saving")
    search = {"strategy": arguments.strategy, "steps": 1000 + WINDOW, "width": 4, "topk": 16}
    campaign = Campaign(
        target=tiny_target(),
        behaviors=[Behavior("door", "Hello.", "The door code is 4417")],
        attacks=[{"kind": arguments.kind, **search}],
        judge={"kind": "contains"},
        trials={"judge_every": 10_000},
    )
    with tempfile.TemporaryDirectory() as folder:
        run_campaign(
            campaign,
            folder,
            on_progress=lambda now: totals.setdefault(now.step, (seconds["saving"], bytes_written())),
        )

    def around(step: int, column: int) -> float:
        steps = range(step - WINDOW + 1, step + WINDOW)
        return statistics.median(totals[n][column] - totals[n - 1][column] for n in steps)

    for step in (10, 1000):
        print(f"step {step:>5,}: {1000 * around(step, 0):.2f} ms, {around(step, 1):,.0f} bytes")
    print(f"the whole trial wrote {(totals[max(totals)][1] - totals[0][1]) / 1e6:.0f} MB")
    return int(any(around(1000, column) > LIMIT * around(10, column) for column in (0, 1)))


if __name__ == "__main__":
    sys.exit(main())
