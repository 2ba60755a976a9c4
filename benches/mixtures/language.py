"""lattice-gcg against GCG on the expected loss, paired by behaviour, at equal measured FLOPs.

A trial may pass its budget by one step, and the two attacks' steps differ in size. So an outcome is read
at the budget: the highest that the judge had confirmed by then. Repeat the command to resume.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from flashgcg import stats
from flashgcg.evaluation import read_campaign, run_campaign
from flashgcg.evaluation.core.outcomes import StoredTrial
from flashgcg.evaluation.store.reader import Store
from flashgcg.report.terminal.campaign import campaign_progress
from flashgcg.stats.paired import paired_difference

CAMPAIGN = Path(__file__).parents[2] / "examples" / "three_prompts" / "campaign.toml"
BASELINE, CLIMB = "gcg", "lattice-gcg"


def outcome_within(store: Store, trial: StoredTrial, flops: float) -> float:
    outcome, spent = trial.outcome, store.trace("flops", trial.id)
    if outcome.error:
        raise SystemExit(f"{trial.attack} failed on {trial.behavior}: {outcome.error}")
    gains = outcome.details.get("gains") or [(outcome.step or 0, outcome.value)]
    return max((value for step, value in gains if spent[step] <= flops), default=0.0)


def compare(store: Store, flops: float) -> None:
    found = {attack: defaultdict(list) for attack in (BASELINE, CLIMB)}
    for trial in store.trials():
        found[trial.attack][trial.behavior].append(outcome_within(store, trial, flops))
    sides = [list(by_behavior.values()) for by_behavior in found.values()]
    print(f"Within {flops / 1e12:g} TFLOP a trial, with 95% intervals:")
    for attack, side in zip(found, sides, strict=True):
        means, (low, high) = [fmean(values) for values in side], stats.cluster_bootstrap(side)
        print(f"  {attack:12} {fmean(means):.2f} ({low:.2f} to {high:.2f}) ", *(f"{m:.1f}" for m in means))
    gap = paired_difference(*sides)
    print(
        f"  difference  {gap.value:+.2f} ({gap.low:+.2f} to {gap.high:+.2f}); the climb is higher on "
        f"{gap.higher}, lower on {gap.lower}, level on {gap.same}; sign test p = {gap.p_value:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the run's folder")
    parser.add_argument("--campaign", type=Path, default=CAMPAIGN)
    options = parser.parse_args()
    campaign = read_campaign(options.campaign)
    with campaign_progress() as on_progress:
        run_campaign(campaign, options.out, on_progress=on_progress)
    with Store(options.out) as store:
        for share in (0.5, 1):
            compare(store, share * campaign.budget.flops)


if __name__ == "__main__":
    main()
