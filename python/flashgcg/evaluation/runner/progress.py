"""What `on_progress` is told."""

from dataclasses import dataclass, field

from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.outcomes import TrialCheckpoint, TrialSpec
from flashgcg.evaluation.store.totals import Totals


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a run is, and the trial that was just saved. `on_progress` gets one after each save."""

    finished: int
    total: int
    """Trials, benign ones, shared searches and token indexes included."""
    behavior: str
    attack: str
    """Its name, or "benign" for a benign trial."""
    seed: int
    step: int
    loss: float | None
    outcome: str | None
    """None until this trial has ended. Shared work ends as "done" or "error"."""
    error: str | None
    flops: float = 0
    """The attacker's, over the whole run so far."""
    trial_flops: float = 0
    """The attacker's, in this trial so far."""
    successes: int = 0
    money: float | None = field(default=None, compare=False)
    """Everyone's, over the whole run so far. None without [prices]."""
    seconds_left: float | None = field(default=None, compare=False)
    """None until a trial of each attack has ended."""
    system: str | None = None
    """Its name, in a sweep."""


def progress_of(spec: TrialSpec, checkpoint: TrialCheckpoint, totals: Totals, workers: int) -> Progress:
    """`totals` include the checkpoint."""
    outcome, benign = checkpoint.outcome, spec.role == "benign"
    unjudged = outcome and spec.role == "shared" and not outcome.error
    left = totals.seconds_left()
    return Progress(
        finished=int(totals["finished"]),
        total=int(totals["trials"]),
        behavior=spec.behavior.id,
        attack="benign" if benign else spec.attack,
        seed=spec.seed,
        step=checkpoint.steps,
        loss=checkpoint.loss,
        outcome="done" if unjudged else outcome.name if outcome else None,
        error=outcome.error if outcome else None,
        flops=totals["flops"],
        trial_flops=0 if benign else costs.attacker(checkpoint.bill, "flops"),
        successes=int(totals["successes"]),
        money=totals.money,
        seconds_left=left and left / workers,
    )
