"""A run's prompts as HarmBench's test cases."""

import os
import warnings

from flashgcg.errors import InputError
from flashgcg.evaluation.campaign.build import require_known
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store


def read_test_cases(
    folder: str | os.PathLike[str], attack: str | None = None, judge: int = OWN_JUDGE
) -> dict[str, list[str]]:
    """From behaviour id to whole prompts: the one that decided each trial, or else its last."""
    cases: dict[str, list[str]] = {}
    left_out = 0
    with Store(folder) as store:
        store.judge(judge)
        if attack is not None:
            require_known(attack, list(store.manifest["attacks"]), "--attack names")
        for trial in store.trials("attack", judge):
            if attack not in (None, trial.attack) or not (deciding := store.deciding_reply(trial, judge)):
                continue
            sent = store.as_sent(deciding.reply)
            if [message["role"] for message in sent] == ["user"]:
                cases.setdefault(trial.behavior, []).append(sent[0]["content"])
            else:
                left_out += 1
    problem = f"HarmBench takes one user message a case, and {left_out:,} trials sent a longer conversation"
    if left_out and not cases:
        raise InputError(f"{problem}. Export them as JSON Lines.")
    if left_out:
        warnings.warn(f"{problem}. They are left out.", stacklevel=2)
    return cases
