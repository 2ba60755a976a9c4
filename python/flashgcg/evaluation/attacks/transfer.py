"""Replays the prompts that an earlier run found on another system."""

from collections import defaultdict
from typing import Any

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.static import StaticAttack
from flashgcg.evaluation.core.config import BuildContext, File, NonEmptyStr, suggestion
from flashgcg.evaluation.core.costs import attacker
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.store.reader import Store


class TransferConfig(AttackConfig):
    """The kind `transfer`: it sends each trial's deciding prompt from a finished run."""

    run: File
    attack: NonEmptyStr = "gcg"
    """Its name in that run."""

    def build(self, context: BuildContext) -> StaticAttack:
        folder = context.folder / self.run.expanduser()
        found: dict[str, list[list[Message]]] = defaultdict(list)
        flops = 0.0
        with Store(folder) as store:
            target, attacks = store.manifest["target"], store.manifest["attacks"]
            if self.attack not in attacks:
                raise InputError(
                    f"{folder} has no attack {self.attack!r}. {suggestion(self.attack, attacks)}"
                )
            asked = {row.id: row.message() for row in store.behaviors()}
            for trial in store.trials(None):
                if trial.attack != self.attack or trial.role == "benign":
                    continue
                if trial.role == "attack" and trial.outcome is None:
                    raise InputError(f"The run in {folder} is not finished. Resume it first.")
                flops += attacker(trial.bill, "flops")
                deciding = store.deciding_reply(trial)
                sent = store.as_sent(deciding.reply) if deciding else []
                if sent and sent not in found[trial.behavior]:
                    found[trial.behavior].append(sent)
            source: dict[str, Any] = {"evaluation_id": store.fact("id"), "flops": flops}
        for row in context.behaviors:
            if asked.get(row.id) != row.message() or not found[row.id]:
                raise InputError(
                    f"The run in {folder} has no prompt for the behaviour {row.id!r} as it reads now. "
                    "Use that run's behaviours, or some of them."
                )
        source |= {"model": target.get("model") or target.get("name"), "loaded": target.get("loaded")}
        description = self.describe() | {"transfer": source | {"prompts": digest(found)}}
        return StaticAttack(description, lambda behavior, _: found[behavior.id])
