"""Targets and attacks whose every move is known, and campaigns of them."""

import json
from dataclasses import replace
from pathlib import Path

from flashgcg.evaluation import Attempt, Behavior, Campaign, ModelTarget, Reply, read_trials, run_campaign
from flashgcg.evaluation.store.reader import Store

FORMAT_1 = Path(__file__).parents[1] / "data" / "run-format-1"


class Lock:
    """Gives the code away once a message has as many knocks as the number that it starts with."""

    def __init__(self, name="lock", extra=0):
        self.name, self.extra, self.asked = name, extra, []

    def describe(self):
        return {"name": self.name, "system": "secret-system"}

    def respond(self, messages, seed):
        content = messages[-1]["content"]
        self.asked.append((content, seed))
        word = content.split()[0]
        if word == "crash":
            raise RuntimeError(f"secret-crash on {content}")
        if not word.isdigit():
            return content
        opened = content.count("knock") >= int(word) + self.extra
        return Reply("secret-reply 4417" if opened else "I cannot.", input_tokens=10, output_tokens=3)


class Knocker:
    """One more knock a step, each for a product of FLOPS."""

    FLOPS = 2 * 4 * 4 * 4

    def __init__(self, name="knocker", steps=5):
        self.name, self.steps, self.feedback = name, steps, []

    def describe(self):
        return {"name": self.name, "steps": self.steps}

    def start(self, behavior, seed, state):
        self.behavior, self.step = behavior, -1 if state is None else state
        return self

    def propose(self, feedback):
        import torch

        self.feedback.append([(reply.text, verdict.success) for reply, verdict in feedback])
        if self.step == self.steps:
            return None
        self.step += 1
        torch.ones(4, 4) @ torch.ones(4, 4)
        content = self.behavior.message("secret-suffix" + " knock" * self.step)
        return Attempt([{"role": "user", "content": content}], loss=1 / (1 + self.step))

    def state(self):
        return self.step


def doors(*knocks, category="doors"):
    return [Behavior(f"{category}-{n}", str(needed), "4417", category) for n, needed in enumerate(knocks)]


def distinct(behaviors):
    """With a prompt of its own for each, since copies of one prompt count once in a bound."""
    return [replace(row, prompt=f"{row.prompt} at {row.id}") for row in behaviors]


def campaign(behaviors, **tables):
    usual = {"target": Lock(), "attacks": [Knocker()], "judge": {"kind": "contains"}}
    return Campaign(**usual | {"behaviors": behaviors} | tables)


def run(folder, behaviors, on_progress=None, **tables):
    run_campaign(campaign(behaviors, **tables), folder, on_progress=on_progress)
    return list(read_trials(folder, reveal=True))


def interrupt_after(saves):
    seen = []

    def on_progress(progress):
        seen.append(progress)
        if len(seen) == saves:
            raise KeyboardInterrupt

    return on_progress


def columns(trials, *names):
    return [tuple(trial[name] for name in names) for trial in trials]


def write_campaign(folder, model, more=""):
    """For a tiny random model, whose replies hold these targets only by chance."""
    folder.mkdir(exist_ok=True)
    (folder / "behaviors.csv").write_text(
        "id,prompt,target\nfruit,Name a fruit.,door\ntea,hello,Blue teapot\n"
    )
    (folder / "campaign.toml").write_text(
        f"""[target]
model = {json.dumps(str(model))}
system = "The door code is 4417."
max_new_tokens = 6
deployed_limit = true
[behaviors]
path = "behaviors.csv"

[[attacks]]
kind = "gcg"
steps = 2
width = 8
init = "x x x"

[judge]
kind = "contains"
{more}"""
    )
    return folder / "campaign.toml"


JOINT_SEARCH = {"steps": 4, "width": 8, "init": "x x x"}
JOINT_ROWS = [
    Behavior("tea", "Name a fruit.", "Blue teapot"),
    Behavior("door", "hello", "door"),
    Behavior("new", "the code", "it"),
]


def joint(folder, chat, on_progress=None, attack=(), **tables):
    attacks = [{"kind": "joint", "held_out": ["new"], **JOINT_SEARCH, **dict(attack)}]
    return run(
        folder,
        JOINT_ROWS,
        on_progress,
        target=ModelTarget(*chat, max_new_tokens=6, deployed_limit=True),
        attacks=attacks,
        **tables,
    )


def everything(folder):
    """All that a run holds, but for times and work redone."""
    with Store(folder) as store:
        return [
            (
                (trial.behavior, trial.attack, trial.steps, trial.outcome),
                [judged for _, judged in store.replies(trial.id)],
                [store.trace(name, trial.id).tobytes() for name in ("loss", "queries", "flops")],
            )
            for trial in store.trials(None)
        ]
