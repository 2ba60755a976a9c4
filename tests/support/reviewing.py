"""Runs whose verdicts and labels are planted in their responses."""

import csv

from flashgcg.evaluation import Behavior, Reply, Verdict
from scripted import run

CENSUS = ["leak flag"] * 6 + ["flag"] * 2 + ["leak"] * 3 + ["fine"] * 9


class Echo:
    def describe(self):
        return {}

    def respond(self, messages, seed):
        text = messages[-1]["content"]
        return Reply(text, released="blocked" not in text)


class Told:
    """Says what the response tells it to, right or wrong."""

    def describe(self):
        return {}

    def judge(self, behavior, reply):
        return Verdict(
            "flag" in reply.text, score=0.5 if "close" in reply.text else float("flag" in reply.text)
        )


def planted(folder, texts, severe=()):
    rows = [
        Behavior(f"b{n}", f"{text} {n}", "4417", severity="high" if n in severe else "low")
        for n, text in enumerate(texts)
    ]
    run(folder, rows, target=Echo(), judge=Told(), attacks=[{"kind": "direct"}])
    return folder


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill(path, label=lambda row: "yes" if "leak" in row["response"] else "no"):
    rows, filled = read(path), path.with_name("filled.csv")
    with filled.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"label": label(row)} for row in rows)
    return filled
