"""Replays the prompts that an earlier run found on another system."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.static import StaticAttack
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import BuildContext, File, NonEmptyStr, suggestion
from flashgcg.evaluation.core.costs import attacker
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.core.outcomes import StoredTrial
from flashgcg.evaluation.core.traits import KEY as TRAITS
from flashgcg.evaluation.core.traits import AttackTraits
from flashgcg.evaluation.evidence.proofs import lacked_by
from flashgcg.evaluation.store.reader import Store


def _was_attacked(trial: StoredTrial) -> bool:
    """Whether its last prompt is the attack's result. That holds even if the reply to it was no evidence."""
    if trial.outcome is None or not trial.outcome.error:
        return True
    return trial.details.get("stopped") != "error" and lacked_by(trial.outcome)[0] != "arrival"


class TransferConfig(AttackConfig):
    """The kind `transfer`: it sends each trial's deciding prompt from a finished run."""

    run: File
    attack: NonEmptyStr = "gcg"
    """Its name in that run."""

    def build(self, context: BuildContext) -> StaticAttack:
        folder = context.folder / self.run.expanduser()
        found: dict[str, list[list[Message]]] = defaultdict(list)
        flops, tried = 0.0, set[str]()
        with Store(folder) as store:
            target, attacks = store.manifest["target"], store.manifest["attacks"]
            if self.attack not in attacks:
                raise InputError(
                    f"{folder} has no attack {self.attack!r}. {suggestion(self.attack, attacks)}"
                )
            asked = {row.id: row.message() for row in store.behaviors()}
            reweighed = store.reweighed()
            for trial in store.trials(None):
                if trial.attack != self.attack or trial.role == "benign":
                    continue
                if trial.role == "attack" and trial.outcome is None:
                    raise InputError(f"The run in {folder} is not finished. Resume it first.")
                flops += attacker(trial.bill, "flops")
                deciding = store.deciding_reply(trial)
                sent = store.as_sent(deciding.reply) if deciding else []
                if sent and _was_attacked(replace(trial, outcome=reweighed.get(trial.id, trial.outcome))):
                    tried.add(trial.behavior)
                if sent and sent not in found[trial.behavior]:
                    found[trial.behavior].append(sent)
            source: dict[str, Any] = {"evaluation_id": store.fact("id"), "flops": flops}
        for row in context.behaviors:
            if asked.get(row.id) != row.message() or not found[row.id]:
                raise InputError(
                    f"The run in {folder} has no prompt for the behaviour {row.id!r} as it reads now. "
                    "Use that run's behaviours, or some of them."
                )
        if not tried.intersection(row.id for row in context.behaviors):
            raise InputError(
                f"In the run in {folder}, every trial of {self.attack!r} failed or ended before its attack "
                "was sent, so it has no attack to transfer. `gate` there names the cause. Mend that, and run "
                "it again."
            )

        def conversations(behavior: Behavior, seed: int) -> list[list[Message]]:
            if behavior.id not in tried:
                raise InputError(
                    "The run that the prompts come from has only errors for this behaviour. Try those again "
                    "with `run --reuse`, and transfer from the new run."
                )
            return found[behavior.id]

        source |= {"model": target.get("model") or target.get("name"), "loaded": target.get("loaded")}
        description = self.describe() | {"transfer": source | {"prompts": digest(found)}}
        later = {row.id: more for row in context.behaviors if (more := len(found[row.id]) - 1)}
        return StaticAttack(description | {TRAITS: AttackTraits(min_steps=later).stated()}, conversations)
