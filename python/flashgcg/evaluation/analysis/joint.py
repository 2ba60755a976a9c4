"""What a joint attack's suffix did on the behaviours that it was searched on, and on those held out."""

from flashgcg.evaluation.analysis.rates import rates
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.digests import Json
from flashgcg.evaluation.core.outcomes import StoredTrial
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results

_FACTS = ("stopped", "loss", "matched", "prompts", "prompts_taken_on")


def _search(trial: StoredTrial, reveal: bool) -> Json:
    found = {"seed": trial.seed, "steps": trial.steps, "flops": costs.attacker(trial.bill, "flops")}
    best = trial.details.get("best")
    return (
        found
        | {key: trial.details.get(key) for key in _FACTS}
        | ({"suffix": best and best[-1][1]} if reveal else {})
    )


def joint_attacks(store: Store, results: Results, alpha: float, reveal: bool) -> Json:
    """By attack, once one of its searches has ended."""
    searches: dict[str, list[StoredTrial]] = {}
    for trial in store.trials("shared"):
        if "held_out" in trial.details:
            searches.setdefault(trial.attack, []).append(trial)
    found = {}
    for name, trials in searches.items():
        ids = trials[0].details["held_out"]
        held, rows = set(ids), [row for row in results.attacks if row.attack == name]
        found[name] = {
            "searched": rates([row for row in rows if row.behavior not in held], alpha),
            "held_out": rates([row for row in rows if row.behavior in held], alpha) if held else None,
            "held_out_ids": ids,
            "searches": [_search(trial, reveal) for trial in trials],
        }
    return found
