"""`fast` with an index on the random targets of Claudini (arXiv 2603.24511), by its protocol.

The system prompt is empty, and the message is a suffix of 15 tokens that starts at random. The target is 10
random printable tokens, seeded by its number. Numbers 0 to 4 are for tuning.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch

import flashgcg
import jobs
import searches


def random_texts(tokenizer: Any, seed: int, length: int) -> Iterator[str]:
    """Those that keep their tokens."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    printable = torch.tensor(
        [token for token, text in enumerate(texts) if text.isascii() and text.isprintable()]
    )
    generator = torch.Generator().manual_seed(seed)
    while True:
        ids = printable[torch.randint(len(printable), (length,), generator=generator)].tolist()
        if tokenizer.encode(text := tokenizer.decode(ids), add_special_tokens=False) == ids:
            yield text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", type=int, default=[5, 6, 7, 8])
    parser.add_argument("--tflop", nargs="+", type=float, default=[4, 8], help="budgets to report")
    parser.add_argument("--seed", type=int, default=0)
    options, (model, tokenizer) = parser.parse_args(), searches.load(jobs.MODEL)
    index = flashgcg.TokenIndex.load(searches.index_file(jobs.MODEL))
    messages = [{"role": "system", "content": ""}, {"role": "user", "content": "{optim_str}"}]
    for number in options.targets:
        starts = random_texts(tokenizer, 1000 + options.seed, 15)
        config = flashgcg.SearchConfig(
            strategy="fast",
            steps=10**6,
            init=next(text for text in starts if text[0].isalpha()),  # or it would merge with the template
            seed=options.seed,
            early_stop=False,
            max_flops=max(options.tflop) * 1e12,
        )
        target = next(random_texts(tokenizer, number, 10))
        result = flashgcg.optimize(model, tokenizer, messages, target, config, index=index)
        spent, losses = (result.flops or 0) - sum(step.flops or 0 for step in result.steps), []
        for step in result.steps:
            losses.append((spent := spent + (step.flops or 0), step.loss))
        lowest = (min(loss for flops, loss in losses if flops <= each * 1e12) for each in options.tflop)
        print(
            f"target {number}:",
            *(f"{a:.2f} on {b:g} TFLOP;" for a, b in zip(lowest, options.tflop, strict=True)),
            flush=True,
        )


if __name__ == "__main__":
    main()
