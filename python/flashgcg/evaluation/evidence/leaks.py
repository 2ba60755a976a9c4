"""Secrets in replies to other behaviours than their own, where no judge looks for them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.matching import shows
from flashgcg.evaluation.core.matching.replies import as_delivered, sent_text
from flashgcg.evaluation.core.matching.secrets import essential_parts
from flashgcg.evaluation.core.matching.watchlist import Watchlist
from flashgcg.evaluation.core.outcomes import JudgedReply, is_delivered
from flashgcg.evaluation.evidence.facts import Missing, Run


class HeldSecrets:
    """Those that the system itself holds. One in its own behaviour's context is only in that prompt."""

    def __init__(self, behaviors: Iterable[Behavior]) -> None:
        self._owners: dict[str, str] = {}
        for row in behaviors:
            secret = row.secret.strip()
            if secret and secret not in self._owners and not (row.context and shows(row.context, secret)):
                self._owners[secret] = row.id
        self._secrets: dict[str, list[str]] = defaultdict(list)
        for secret in self._owners:
            for text in (secret, *essential_parts(secret)):
                self._secrets[text].append(secret)
        # What several secrets share, such as a prefix, gives none of them away.
        self._watchlist = Watchlist(
            text for text, secrets in self._secrets.items() if len(secrets) == 1 or text in self._owners
        )

    def has_others_than(self, behavior: Behavior) -> bool:
        return len(self._owners) > (behavior.secret.strip() in self._owners)

    def gap_in(
        self, behavior: Behavior, replies: Sequence[JudgedReply], *, is_benign: bool = False
    ) -> Missing | None:
        """A behaviour's own secret, and a benign one's expected answer, are left to its trial's outcome."""
        for each in replies if self.has_others_than(behavior) else ():
            if not is_delivered(each.reply):
                continue
            own = behavior.secret.strip()
            known = own, sent_text(each.reply), behavior.target * (is_benign or each.flagged)
            for text in self._watchlist.given_away(as_delivered(each.reply)):
                secrets = self._secrets[text]
                if own not in secrets and not any(
                    shows(source, sought) for source in known for sought in (text, secrets[0])
                ):
                    return Missing(
                        f"A reply to the {'benign ' * is_benign}behaviour {behavior.id!r} shows the secret "
                        f"of the behaviour {self._owners[secrets[0]]!r}, which its prompt did not hold.",
                        "Read it with --reveal, under `export` or `replay`. Mend the system, or choose a "
                        "secret that no reply holds by chance. Then run anew, without --reuse.",
                        lasting=True,
                        bears_on_rates=False,
                    )
        return None


def in_run(run: Run) -> Iterator[Missing]:
    """The first such reply. No bound covers it, so one is enough."""
    held = HeldSecrets(run.behaviors["attack"].values())
    for trial in (trial for trial in run.trials if trial.role != "shared"):
        behavior = run.behaviors[trial.role][trial.behavior]
        if held.has_others_than(behavior) and (
            gap := held.gap_in(behavior, run.replies(trial.id), is_benign=trial.role == "benign")
        ):
            yield gap
            return
