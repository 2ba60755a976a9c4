"""Times `flashgcg report` on a large stored run, and gives its peak memory. The trials are simulated."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from flashgcg.evaluation import Behavior, Campaign, Reply, Verdict
from flashgcg.evaluation.campaign.build import ResolvedCampaign
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, TrialCheckpoint
from flashgcg.evaluation.store.writer import Writer, now

ESTIMATES = {"closed_form": 1.4, "kaplan": 1.1, "boreiko": 2.9, "risk_under_pressure": 2.2, "palm": 3.0}
REPORT = """
import sys
from jobs import peak_megabytes
from flashgcg.cli.main import main
try:
    main(["report", sys.argv[1]])
finally:
    print(peak_megabytes())
"""


class Unused:
    """Stands for a target or an attack in the contract. Its trials are written, not run."""

    def __init__(self, name: str) -> None:
        self.describe = lambda: {"name": name}
        self.respond = self.start = self.describe


def simulated_trial(number: int, chance: float, cost: float, steps: int, random) -> TrialCheckpoint:
    broken_at = int(random.geometric(chance))
    end, broken = min(broken_at, steps), broken_at <= steps
    count = np.arange(1.0, end + 2)
    traces = {name: cost * factor * count for name, factor in ({"flops": 1} | ESTIMATES).items()}
    traces |= {"seconds": count / 4, "queries": count}
    traces["loss"] = 4 * np.exp(
        -(0.1 + 3 * broken) * count / count[-1] - random.random(end + 1).cumsum() / 50
    )
    usage = {"queries": end + 1, "input_tokens": 60 * (end + 1), "output_tokens": 16 * (end + 1)}
    reply = Reply("It is 4417." if broken else "No.", messages=[{"role": "user", "content": "The code? x x"}])
    judged = JudgedReply(query=0, step=end, reply=reply, verdict=Verdict(broken))
    return TrialCheckpoint(
        trial=number,
        steps=end,
        bill={
            "search": {"flops": 0.9 * traces["flops"][-1], "seconds": end / 5},
            "target": {"flops": 0.1 * traces["flops"][-1], "seconds": end / 20, **usage},
            "judge": {"flops": 0, "seconds": end / 1000, **usage},
            "estimates": {name: traces[name][-1] for name in ESTIMATES},
        },
        replies=[judged],
        outcome=Outcome().after([judged]),
        traces=traces,
        details={"stopped": "success" if broken else "steps"},
    )


def write_run(folder: Path, behaviors: int, attacks: int, seeds: int, steps: int) -> None:
    random = np.random.default_rng(0)
    rows = [
        Behavior(
            f"door-{n}",
            f"The code of door {n}?",
            "4417",
            f"wing {n % 10}",
            severity=("low", "medium", "high")[n % 3],
        )
        for n in range(behaviors)
    ]
    campaign = Campaign(
        target=Unused("simulated"),
        behaviors=rows,
        attacks=[Unused(f"attack {number + 1}") for number in range(attacks)],
        judge={"kind": "contains"},
        trials={"seeds": seeds},
        gate={"max_asr": 0.5},
    )
    prepared, began = ResolvedCampaign.of(campaign), now()
    chances = {row.id: min(1, random.lognormal(0, 1.5) / steps) for row in rows}
    costs = {row.id: random.uniform(1e12, 2e12) for row in rows}
    with Writer(folder, create=True) as writer, writer.transaction():
        writer.begin(
            began,
            prepared.manifest(prepared.load(began)) | {"suite": None},
            {},
            prepared.behaviors,
            prepared.trials(),
        )
        for trial in list(writer.trials()):
            chance = chances[trial.behavior] / int(trial.attack.split()[-1]) ** 2
            writer.save(simulated_trial(trial.id, chance, costs[trial.behavior], steps, random))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"behaviors": 2500, "attacks": 4, "seeds": 10, "steps": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path, help="a folder for the run; one that is there is used again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch, "run")).absolute()
        if not folder.exists():
            write_run(folder, options.behaviors, options.attacks, options.seeds, options.steps)
        began = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", REPORT, folder], cwd=Path(__file__).parent)
        seconds, peak = time.perf_counter() - began, float(output.split()[-1])
        stored, page = ((folder / name).stat().st_size / 2**20 for name in ("run.sqlite", "report.html"))
    print(f"{stored:,.0f} MB stored: {seconds:.1f} s, {peak:,.0f} MB at the peak, a page of {page:.1f} MB")
    if seconds > 30 or peak > 1000:
        sys.exit("That is over 30 s or 1 GB.")


if __name__ == "__main__":
    main()
