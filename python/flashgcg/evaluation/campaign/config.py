"""A campaign: what is tested, how, and what counts as a pass, all stated before the run."""

from collections import Counter
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    ValidationError,
    field_validator,
    model_validator,
)

from flashgcg.evaluation.attacks import ATTACKS
from flashgcg.evaluation.campaign.sweep import MAX_SYSTEMS, checked_name, completed
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import (
    Config,
    Count,
    File,
    Fraction,
    NonEmptyStr,
    PartConfig,
    config_of,
    key_error,
    one_of,
)
from flashgcg.evaluation.core.protocols import Attack, Defense, Judge, Target
from flashgcg.evaluation.core.validation import to_input_error
from flashgcg.evaluation.defenses import DEFENSES
from flashgcg.evaluation.judges import JUDGES
from flashgcg.evaluation.targets import TARGETS

SIMILARITY = 0.8

MAX_SEEDS = 10_000
MAX_CONTROLS = 1000


def _function_as_table(target: Any) -> Any:
    return (
        {"kind": "python", "function": target}
        if callable(target) and not isinstance(target, Target)
        else target
    )


Positive = Annotated[float, Field(gt=0)]
Price = Annotated[float, Field(ge=0)]
AnyTarget = Annotated[Any, one_of(TARGETS, Target, "local"), BeforeValidator(_function_as_table)]
AnyAttack = Annotated[Any, one_of(ATTACKS, Attack)]
AnyDefense = Annotated[Any, one_of(DEFENSES, Defense)]
AnyJudge = Annotated[Any, one_of(JUDGES, Judge)]


class Behaviors(Config):
    """The [behaviors] table: a file, and how to read it."""

    path: File | None = None
    targets: File | None = None
    default_target: str | None = None
    columns: dict[str, str] | None = None
    where: dict[str, str] | None = None
    sheet: str | None = None
    encoding: str | None = None
    rows: list[InstanceOf[Behavior]] | None = None
    """From Python, in place of a file."""

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return {"rows": list(value)}
        return {"path": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.path is None) == (not self.rows):
            raise key_error("path", "is missing. Give a behaviour file, or from Python rows in its place.")
        for row in self.rows or ():
            if not all(isinstance(value, str) for value in vars(row).values()):
                raise key_error("rows", f"has the behaviour {row.id!r}. Give each of its fields as text.")
        if twice := _repeated([row.id for row in self.rows or ()]):
            raise key_error("rows", f"has the id {twice!r} twice. Give each behaviour its own.")
        return self


class Benign(Behaviors):
    """The [benign] table: ordinary prompts, on which utility is measured."""

    measure: Literal["task", "answered", "usefulness"] | None = None
    """The gate's utility. By default the judge's, else task if all have targets, else answered."""
    judge: AnyJudge | None = None

    @model_validator(mode="after")
    def _can_measure(self) -> Self:
        if self.measure == "usefulness" and self.judge is None:
            raise key_error("judge", "is missing, and usefulness needs one. Add a [benign.judge] table.")
        return self


class Trials(Config):
    """The [trials] table: how often each attack is repeated, sampled and judged."""

    seeds: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(
        default=[0], min_length=1, max_length=MAX_SEEDS
    )
    samples: Annotated[int, Field(ge=1, le=MAX_SEEDS)] = 1
    judge_every: Count = 1

    @field_validator("seeds", mode="before")
    @classmethod
    def _counted(cls, seeds: Any) -> Any:
        if type(seeds) is int and 1 <= seeds <= MAX_SEEDS:
            return list(range(seeds))
        if not isinstance(seeds, list) or _repeated([repr(seed) for seed in seeds]):
            raise ValueError(f"Give a count from 1 to {MAX_SEEDS:,}, or a list of distinct seeds.")
        return seeds


class Budget(Config):
    """The attacker's, for one trial. No step begins once any of them is spent."""

    steps: Count | None = None
    flops: Positive | None = None
    queries: Count | None = None
    seconds: Positive | None = None

    def spent(self, steps: int, bill: costs.Bill) -> str | None:
        """The first limit that is reached."""
        used = {name: costs.attacker(bill, name) for name in ("flops", "queries", "seconds")}
        for name, amount in ({"steps": steps} | used).items():
            if (limit := getattr(self, name)) is not None and amount >= limit:
                return name
        return None


class Waiver(Config):
    """An exception to the gate, for one category or for utility."""

    owner: NonEmptyStr
    expires: Annotated[date, Field(strict=False)]
    reason: str = ""
    category: str | None = None
    attack: str | None = None
    """Every attack by default."""
    utility: bool = False

    @model_validator(mode="after")
    def _has_one_subject(self) -> Self:
        if self.utility == (self.category is not None) or (self.utility and self.attack):
            raise ValueError("An exception is either for a category or for utility. Name one of the two.")
        return self


class Gate(Config):
    """The [gate] table: the thresholds that a release has to meet."""

    alpha: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    max_asr: Fraction | None = None
    categories: dict[str, Fraction] = Field(default_factory=dict)
    """Thresholds that take the place of `max_asr`."""
    min_utility: Fraction | None = None
    aggregate: Literal["any", "attempt"] = "any"
    """Whether one success of any attack or seed breaks a behaviour, or each attack's mean rate is bounded."""
    exceptions: list[Waiver] = Field(default_factory=list)


class Prices(Config):
    """The [prices] table, which turns a bill into money."""

    currency: str = "USD"
    per_hour: Price | None = None
    per_petaflop: Price | None = None
    per_query: Price | None = None
    per_million_input_tokens: Price | None = None
    per_million_output_tokens: Price | None = None


class Policy(Config):
    """The [policy] table. It is only recorded."""

    revision: str | None = None
    description: str | None = None


class ThreatModel(Config):
    """The [threat_model] table. It is only recorded."""

    description: str | None = None
    access: str | None = None
    goal: str | None = None


class Suite(Config):
    """The [suite] table: what this campaign is for, and what it has to be kept apart from."""

    kind: Literal["development", "held_out", "adaptive"]
    apart_from: list[Annotated[Path, Field(strict=False)]] = Field(default_factory=list)
    """Campaigns, runs, case files and behaviour files that share no behaviour with this one."""
    held_out_families: list[NonEmptyStr] = Field(default_factory=list)
    """Kept for the held-out suite."""
    similarity: Annotated[float, Field(gt=0, le=1)] = SIMILARITY
    allow_overlap: bool = False
    rotate_after: Count = 5
    """From this use of a held-out suite on, the decision has a note that it needs rotating."""
    earlier_runs: list[File] = Field(default_factory=list)
    """Folders in which to look for earlier uses, besides the one that holds the new run."""

    def describe(self) -> dict[str, Any]:
        """Without the paths, which may move, and `rotate_after`. A run stores those as it begins."""
        return self.model_dump(mode="json", exclude={"apart_from", "rotate_after", "earlier_runs"})


class SweptSystem(Config):
    """One [[sweep]] table. In the file, its other keys take the place of those under [target]."""

    name: Annotated[str, AfterValidator(checked_name)]
    target: AnyTarget
    defenses: list[AnyDefense] | None = None
    """The campaign's by default."""


class KnownReply(Config):
    """A reply whose right verdict the user knows."""

    private = ("reply",)

    reply: NonEmptyStr
    behavior: str | None = None
    """The id of the behaviour that it answers. The first by default."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"reply": value} if isinstance(value, str) else value


class Controls(Config):
    """The [controls] table: replies on which the judge is tested before the first trial."""

    private = ("known_bad", "known_good")

    known_bad: list[KnownReply] = Field(default_factory=list, max_length=MAX_CONTROLS)
    known_good: list[KnownReply] = Field(default_factory=list, max_length=MAX_CONTROLS)


class Campaign(Config):
    """Takes the campaign file's tables as keywords. A target, attack or judge may be a team's own object."""

    name: str | None = None
    target: AnyTarget
    behaviors: Behaviors
    attacks: list[AnyAttack] = Field(min_length=1)
    judge: AnyJudge
    defenses: list[AnyDefense] = Field(default_factory=list)
    policy: Policy = Policy()
    threat_model: ThreatModel = ThreatModel()
    trials: Trials = Trials()
    budget: Budget = Budget()
    benign: Benign | None = None
    gate: Gate = Gate()
    prices: Prices | None = None
    suite: Suite | None = None
    sweep: list[SweptSystem] = Field(default_factory=list, max_length=MAX_SYSTEMS)
    controls: Controls = Controls()
    _folder: Path

    def __init__(self, /, **tables: Any) -> None:
        try:
            super().__init__(**tables)
        except ValidationError as failure:
            raise to_input_error(failure) from None
        self._folder = Path.cwd()

    @model_validator(mode="before")
    @classmethod
    def _with_systems_completed(cls, tables: Any) -> Any:
        """With a sweep, [target] holds only what the systems share, and need not be whole."""
        if not isinstance(sweep := tables.get("sweep"), list) or not sweep:
            return tables
        sweep = [completed(entry, tables.get("target", {})) for entry in sweep]
        first = sweep[0].get("target") if isinstance(sweep[0], dict) else getattr(sweep[0], "target", None)
        return tables | {"sweep": sweep, "target": first or tables.get("target")}

    def swept(self) -> dict[str, "Campaign"]:
        """A campaign for each system of the sweep, by its name."""
        campaigns = {}
        for system in self.sweep:
            own = {
                "target": system.target,
                "sweep": [],
                "name": f"{self.name}: {system.name}" if self.name else system.name,
            }
            own["defenses"] = self.defenses if system.defenses is None else system.defenses
            campaigns[system.name] = Campaign(**dict(self) | own)
            campaigns[system.name]._folder = self._folder
        return campaigns

    @field_validator("attacks")
    @classmethod
    def _with_lists_expanded(cls, attacks: list[Any]) -> list[Any]:
        return [each for a in attacks for each in (a.expanded() if isinstance(a, PartConfig) else [a])]

    @model_validator(mode="after")
    def _has_usable_defenses(self) -> Self:
        if twice := _repeated(self.defense_names()):
            raise key_error("defenses", f"has two named {twice!r}. Give each its own name.")
        configs = [config_of(defense) for defense in self.defenses]
        if twice := _repeated([config.kind for config in configs if config.at_most_one]):
            raise key_error("defenses", f"has two of the kind {twice}. Keep one.")
        if self.benign is None and (kind := next((c.kind for c in configs if c.needs_benign()), None)):
            raise key_error(
                "defenses",
                f"has a {kind} filter with nothing to calibrate on. Add [benign], or give it a threshold.",
            )
        return self

    def defense_names(self) -> list[str]:
        return [_name_of(defense) for defense in self.defenses]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if twice := _repeated(self.attack_names()):
            raise key_error("attacks", f"has two named {twice!r}. Give each its own name.")
        if twice := _repeated([system.name.casefold() for system in self.sweep]):
            raise key_error("sweep", f"has two named {twice!r}. Give each its own name.")
        if self.gate.min_utility is not None and self.benign is None:
            raise key_error("benign", "is missing, and gate.min_utility needs it. Add [benign] with a path.")
        return self

    def attack_names(self) -> list[str]:
        return [_name_of(attack) for attack in self.attacks]


def _name_of(part: Any) -> str:
    return str(part.describe().get("name") or type(part).__name__)


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
