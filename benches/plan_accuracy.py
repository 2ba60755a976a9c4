"""`flashgcg plan` against the FLOPs that a run then measures, for each strategy.

Usage: python benches/plan_accuracy.py [--model NAME] [--width 128] [--steps 3] [--job standard]
"""

import argparse
import tempfile

from flashgcg.evaluation import Behavior, Campaign, read_trials, run_campaign
from flashgcg.evaluation.planning.plan import plan_campaign
from flashgcg.search.config import STRATEGIES
from jobs import ALL, MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--job", choices=ALL, default="standard")
    given = parser.parse_args()
    job, search = ALL[given.job], {"kind": "gcg", "width": given.width, "steps": given.steps}
    campaign = Campaign(
        target={"model": given.model, "system": job.system, "max_new_tokens": 8, "deployed_limit": True},
        behaviors=[Behavior("job", job.prompt, job.target)],
        attacks=[search | {"name": strategy, "strategy": strategy} for strategy in STRATEGIES],
        judge={"kind": "regex", "pattern": "a text that no reply holds"},
        trials={"judge_every": given.steps},
    )
    planned = {line["attack"]: line for line in plan_campaign(campaign, rate=1e12)["lines"]}
    with tempfile.TemporaryDirectory() as folder:
        run_campaign(campaign, folder)
        for trial in read_trials(folder):
            name, measured = trial["attack"], trial["flops"]
            line = planned[name]
            errors = [f"{flops / measured - 1:+.0%}" for flops in (line["flops"], *line["flops_range"])]
            print("{:10} measured {:10,.2f} GFLOP, plan {} ({} to {})".format(name, measured / 1e9, *errors))


if __name__ == "__main__":
    main()
