"""A run that is stored today, opened by a release whose tables and behaviours have more keys."""

import dataclasses

import pytest

from flashgcg import InputError, SearchConfig
from flashgcg.evaluation import Behavior, Campaign, ModelTarget, read_record, rescore, run_campaign
from flashgcg.evaluation.analysis.compare import compare
from flashgcg.evaluation.attacks.suffix import configs as attacks
from flashgcg.evaluation.campaign import build as assembly
from flashgcg.evaluation.campaign import manifest as terms
from flashgcg.evaluation.campaign.config import Gate, Trials, Waiver
from flashgcg.evaluation.core.config import Config
from flashgcg.evaluation.judges.text import ContainsJudge
from flashgcg.evaluation.store import reader as store
from scripted import Knocker, Lock, doors, interrupt_after, run

WAIVER = {"owner": "door team", "expires": "2999-01-01", "category": "doors"}


class LaterTrials(Trials):
    retries: int = 2


class LaterWaiver(Waiver):
    ticket: str = "none"


class LaterGate(Gate):
    exceptions: list[LaterWaiver]


class LaterContains(ContainsJudge):
    whole_words: bool = False


class Alerts(Config):
    level: int = 1


class LaterCampaign(Campaign):
    trials: LaterTrials = LaterTrials()
    gate: LaterGate
    alerts: Alerts = Alerts()


@dataclasses.dataclass(frozen=True)
class LaterBehavior(Behavior):
    language: str = "en"


@dataclasses.dataclass(frozen=True)
class LaterConfig(SearchConfig):
    momentum: float = 0.5


@pytest.fixture
def upgraded(tmp_path, monkeypatch):
    """Stores an unfinished run and a whole one, upgrades, and gives a way to run the same campaign."""
    gate = {"max_asr": 0.5, "exceptions": [WAIVER]}
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "unfinished", doors(3, 9), interrupt_after(2), gate=gate)
    run(tmp_path / "whole", doors(3, 9), gate=gate)
    stated = assembly.ResolvedCampaign.stated_manifest
    monkeypatch.setattr(store, "Behavior", LaterBehavior)
    monkeypatch.setattr(
        assembly.ResolvedCampaign,
        "stated_manifest",
        lambda self: stated(self) | {"alerts": self.campaign.alerts.describe()},
    )

    def run_later(name, language="en", **tables):
        rows = [LaterBehavior(**vars(row), language=language) for row in doors(3, 9)]
        usual = {
            "target": Lock(),
            "attacks": [Knocker()],
            "judge": LaterContains(kind="contains"),
            "gate": gate,
        }
        run_campaign(LaterCampaign(behaviors=rows, **usual | tables), tmp_path / name)

    return run_later


def test_new_keys_at_their_defaults_resume_and_compare(tmp_path, upgraded):
    upgraded("unfinished")
    upgraded("later")
    assert read_record(tmp_path / "later")["generation_parameters_and_seeds"]["retries"] == 2
    for pair in (("unfinished", "later"), ("later", "whole")):
        found = compare(*(tmp_path / name for name in pair))
        assert (found["comparable"], found["runs"][1]["against_first"]["differences"]) == (True, [])
    assert rescore(tmp_path / "whole", LaterContains(kind="contains")) == 1
    assert rescore(tmp_path / "whole", LaterContains(kind="contains", whole_words=True)) == 2


class Sturdier(Lock):
    def describe(self):
        return super().describe() | {"bolts": 2}


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"trials": {"retries": 3}}, "trials.retries"),
        ({"alerts": {"level": 2}}, "alerts"),
        ({"judge": LaterContains(kind="contains", whole_words=True)}, "judge.whole_words"),
        ({"gate": {"max_asr": 0.5, "exceptions": [WAIVER | {"ticket": "7"}]}}, "gate.exceptions"),
        (
            {"gate": {"max_asr": 0.5, "exceptions": [WAIVER], "categories": {"doors": 0.9}}},
            "gate.categories.doors",
        ),
        ({"gate": {"exceptions": [WAIVER]}}, "gate.max_asr"),
        ({"attacks": [Knocker(), Knocker("second")]}, "attacks.second"),
        ({"target": Sturdier()}, "target.bolts"),
        ({"language": "fr"}, "behaviors.revision"),
    ],
)
def test_a_real_change_is_still_refused_and_named(tmp_path, upgraded, change, place):
    with pytest.raises(InputError, match=f"has changed.*{place} was"):
        upgraded("unfinished", **change)
    upgraded("later", **change)
    pair = compare(tmp_path / "whole", tmp_path / "later")["runs"][1]["against_first"]
    assert place in [each["place"] for each in pair["differences"]]


def test_a_search_resumes_once_its_settings_and_fingerprint_have_grown(tmp_path, chat, monkeypatch):
    def search(on_progress=None, **more):
        attack = {"kind": "gcg", "steps": 2, "width": 4, "init": "x x x", **more}
        return run(
            tmp_path, doors(1), on_progress, target=ModelTarget(*chat, max_new_tokens=1), attacks=[attack]
        )

    with pytest.raises(KeyboardInterrupt):
        search(interrupt_after(3))
    describe = ModelTarget.describe
    monkeypatch.setattr(
        ModelTarget,
        "describe",
        lambda self: (d := describe(self)) | {"loaded": d["loaded"] | {"adapters": 0}},
    )
    for module in (attacks, terms):
        monkeypatch.setattr(module, "SearchConfig", LaterConfig)
    with pytest.raises(InputError, match=r"attacks\.gcg\.momentum was None and is 0\.9"):
        search(momentum=0.9)
    assert search(momentum=0.5)[0]["steps"] == 2
