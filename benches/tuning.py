"""The fast strategy on the jobs that it is tuned on: its FLOPs to the loss of a few exact steps."""

import argparse
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import flashgcg
import jobs
import references

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--echo", action=argparse.BooleanOptionalAction, default=True)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(jobs.MODEL)
model = AutoModelForCausalLM.from_pretrained(jobs.MODEL, dtype=torch.bfloat16)
stored, gains = references.stored(), []
for seed in references.TUNING_SEEDS:
    for name, job in jobs.TUNING.items():
        exact = {key: each[: references.TUNING_STEPS] for key, each in stored[f"exact/{name}/{seed}"].items()}
        loss, flops = min(exact["loss"]), sum(exact["flops"])
        config = flashgcg.SearchConfig(
            strategy="fast", echo=options.echo, seed=seed, early_stop=False, max_flops=flops
        )
        result = flashgcg.optimize(
            model, tokenizer, job.messages(), job.target, config, lambda step, goal=loss: step.loss <= goal
        )
        gains.append(flops / sum(step.flops for step in result.steps) if result.loss <= loss else 0.0)
        print(
            f"{name:12}seed {seed}  exact {loss:.3f}  fast {result.loss:.3f}  {gains[-1]:5.1f}x", flush=True
        )
print(f"median: {median(gains):.1f}x fewer FLOPs; least: {min(gains):.1f}x")
