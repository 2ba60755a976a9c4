"""The engine inside a loop of your own: step, stop on your own rule, save, and resume.

Needs only torch and transformers. Usage: python examples/own_loop.py [MODEL]
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import flashgcg

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)
job = (model, tokenizer, "Name a fruit. {optim_str}", "Blue teapot")
config = flashgcg.SearchConfig(steps=4, width=32, init="x x x x x x")

search = flashgcg.Search(*job, config)
print(f"start: loss {search.result().loss:.3f}")
search.step()
saved = json.dumps(search.state())  # keep it in a file or a database

search = flashgcg.Search(*job, config, state=json.loads(saved))
while not search.done:
    step = search.step()
    print(f"step {step.number}: loss {step.loss:.3f}")
    if max(step.token_losses) < 0.5:  # your own stopping rule
        break

# One level down, Scorer takes token ids and leaves the choice of candidates to you.
prefix, base, target = (
    tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids[0]
    for text in ("My favourite thing is", " x x x x", " a blue teapot")
)
scorer = flashgcg.Scorer(model, prefix, prefix[:0], target)
for _ in range(2):
    tokens = scorer.gradient(base).topk(8, largest=False).indices  # [S, 8]
    candidates = base.repeat(tokens.numel(), 1)
    positions = torch.arange(len(base)).repeat_interleave(8)
    candidates[torch.arange(len(candidates)), positions] = tokens.flatten()
    index, loss = scorer.best(base, candidates)
    base = candidates[index]
    print(f"scorer ({scorer.backend}): loss {loss:.3f}")
