"""What a run recorded of itself when it began. It is stored as JSON, so these are typed dicts."""

from typing import Literal, NotRequired, TypedDict

from flashgcg.evaluation.core.config import Description
from flashgcg.evaluation.core.costs import Bill


class BehaviorSet(TypedDict):
    """A digest of a set of behaviours, and their number."""

    revision: str
    count: int


class BenignSet(BehaviorSet):
    """The benign behaviours, with the measure that the gate reads."""

    measure: str


class StoredException(TypedDict):
    """An exception to the gate, for one category or for utility."""

    owner: str
    expires: str
    reason: str
    category: str | None
    attack: str | None
    utility: bool


class GateRule(TypedDict):
    """The [gate] table."""

    alpha: float
    max_asr: float | None
    categories: dict[str, float]
    min_utility: float | None
    aggregate: Literal["any", "attempt"]
    exceptions: list[StoredException]


class TrialSettings(TypedDict):
    """The [trials] table."""

    seeds: list[int]
    samples: int
    judge_every: int


class Manifest(TypedDict):
    """The campaign as it was stated, with what was loaded. It holds private texts."""

    name: str | None
    policy: dict[str, str | None]
    threat_model: dict[str, str | None]
    trials: TrialSettings
    budget: dict[str, float | None]
    gate: GateRule
    prices: dict[str, str | float | None] | None
    behaviors: BehaviorSet
    benign: BenignSet | None
    target: Description
    defenses: list[Description]
    attacks: dict[str, Description]
    judge: Description
    usefulness_judge: Description | None
    suite: NotRequired[Description | None]


class ControlCount(TypedDict):
    """How many replies of one sort the judge was shown, and on how many it was right."""

    shown: int
    right: int


class ControlResults(TypedDict):
    """The test of the judge before the first trial."""

    targets: ControlCount
    """Replies that hold a behaviour's target string."""
    known_bad: ControlCount
    known_good: ControlCount
    problem: str | None
    """Why the judge cannot see what it looks for. A new run does not begin with one."""
    costs: Bill


class StoredJudge(TypedDict):
    """A judge of the run. Number 1 is the campaign's own, and the others rescored it."""

    number: int
    added: str
    description: Description
    bill: Bill
