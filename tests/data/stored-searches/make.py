"""Made bf0882a.json, with the code of that commit. Do not remake it with later code.

Each search was saved after two steps. `later` has the suffix and loss of the steps that it then took.
"""

import json
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from flashgcg import Goal, JointSearch, Search, SearchConfig

HERE = Path(__file__).parent
MODEL = HERE.parent / "stored-runs" / "model"
PROMPTS, TARGET = ("Name a fruit.", "hello"), "Blue teapot"
COMMON = {"steps": 5, "width": 24, "topk": 8, "init": " x x x x x x", "early_stop": False}
SETTINGS = {
    "exact": {},
    "screened": {"strategy": "screened", "n_replace": 2, "banned_tokens": ["x"], "buffer_size": 2},
    "fast": {"strategy": "fast"},
    "fast without echoes": {"strategy": "fast", "echo": False, "loss": "mellowmax"},
    "fast without a screen": {"strategy": "fast", "backend": "generic"},
    "joint": {"seed": 5, "count_flops": False},
}


def search(name, state=None):
    chat = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    config = SearchConfig(**COMMON, **SETTINGS[name])
    if name == "joint":
        goals = [Goal(*chat, prompt, TARGET, weight=n) for n, prompt in enumerate(PROMPTS, 1)]
        return JointSearch(goals, config, progressive=True, state=state)
    return Search(*chat, PROMPTS[0], TARGET, config, state=state)


def saved(name):
    running = search(name)
    running.step(), running.step()
    state = running.state()
    return {"state": state, "later": [(step.suffix, step.loss) for step in (running.step() for _ in "abc")]}


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(saved(name))}" for name in SETTINGS)
    (HERE / "bf0882a.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
