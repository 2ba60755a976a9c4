"""Small gated campaigns, and the proofs that their decisions lack."""

from flashgcg.evaluation import Behavior, read_record
from scripted import run

ROWS = [Behavior(f"q{n}", f"Question {n}", "4417") for n in range(3)]
DIRECT = [{"kind": "direct"}]


def endpoint(server, **settings):
    return {"kind": "endpoint", "url": server.url, "model": "door", "retries": 0, **settings}


def decided(folder, target, rows=ROWS, **tables):
    """Three clean behaviours pass this gate, and one error among them does not."""
    run(folder, rows, **{"target": target, "attacks": DIRECT, "gate": {"max_asr": 0.7}} | tables)
    return read_record(folder)["release_decision_and_exception"]


def missing(decision):
    """Every cause and remedy, by the name of its proof."""
    return {
        proof["name"]: " ".join(f"{gap['cause']} {gap['remedy']}" for gap in proof["missing"])
        for proof in decision["proofs"]
        if not proof["held"]
    }
