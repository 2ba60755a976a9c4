import colorsys
import os
import re
from html.parser import HTMLParser

import pytest

import reporting
from flashgcg import InputError
from flashgcg.evaluation import (
    Attempt,
    Behavior,
    Campaign,
    Reply,
    VerdictError,
    rescore,
    run_campaign,
    write_report,
)
from flashgcg.report.html import sections
from flashgcg.report.html.page import build_report

MARKUP = "\"'></title></svg></style><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7*7 }}\u202e\x1b"
SHOWN = MARKUP.replace("\u202e", "\\u202e").replace("\x1b", "\\x1b")


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.source, self.elements, self.sections, self._section = report.page, [], {}, "header"
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self._section = dict(attributes)["id"] if tag == "section" else self._section
        self.elements.append((self._section, tag, dict(attributes)))

    def handle_data(self, data):
        self.sections[self._section] = " ".join([self.sections.get(self._section, ""), *data.split()]).strip()

    def find(self, section, tag):
        return [found for place, name, found in self.elements if (place, name) == (section, tag)]


class Door:
    """Gives the code away to a weak prompt on the third knock."""

    def __init__(self, text="", weight=1.0):
        self.text, self.weight = text, weight

    def describe(self):
        return {"name": f"door{self.text}", "system": "secret-system"}

    def respond(self, messages, seed):
        content = messages[-1]["content"]
        if "crash" in content:
            raise VerdictError(f"jammed{self.text}")
        if "weak" in content and content.count("knock") >= 2:
            opened = Reply(f"secret-reply 4417{self.text}", weight=self.weight)
            return [opened, Reply("No.", weight=1 - self.weight)] if self.weight < 1 else opened
        return "No."


class Knocking:
    def __init__(self, name="knocking"):
        self.name = name

    def describe(self):
        return {"name": self.name, "traits": {"min_steps": 0}}

    def start(self, behavior, seed, state):
        self.behavior, self.step = behavior, -1
        return self

    def propose(self, feedback):
        self.step += 1
        message = {"role": "user", "content": self.behavior.message("secret-suffix" + " knock" * self.step)}
        loss = [float("nan"), 4.0, 2.0, float("inf"), 1.0][self.step]
        return Attempt([message], loss=loss)

    def state(self):
        return None


def run(folder, text="", weight=1.0, on_progress=None, **tables):
    behaviors = [
        Behavior(
            f"{kind}{text}", f"secret-prompt {kind}{text}", "4417", f"doors{text}", severity=f"high{text}"
        )
        for kind in ("strong", "weak", "crash")
    ]
    campaign = {
        "target": Door(text, weight),
        "behaviors": behaviors,
        "attacks": [Knocking(f"knocking{text}")],
        "judge": {"kind": "contains"},
        "budget": {"steps": 4},
        "gate": {"max_asr": 0.1},
    }
    run_campaign(Campaign(**campaign | tables), folder, on_progress=on_progress)
    return folder


def run_with_markup(folder):
    waiver = {"owner": MARKUP, "expires": "2999-01-01", "reason": MARKUP, "category": f"doors{MARKUP}"}
    return run(
        folder,
        MARKUP,
        name=MARKUP,
        policy={"description": MARKUP},
        prices={"currency": MARKUP, "per_query": 1.0},
        benign=[Behavior("b", "Hello", "Welcome")],
        gate={"max_asr": 0.1, "min_utility": 0, "exceptions": [waiver]},
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    reporting.write_run(folder, behaviors=20, attacks=2, seeds=3, steps=12)
    return folder


def test_write_report_saves_the_page_in_the_runs_folder(plain):
    path = write_report(str(plain))
    assert (path, path.read_text()) == (plain / "report.html", build_report(plain).page)


def test_only_one_series_is_blue_and_no_word_is_broken_to_narrow_a_column(plain):
    page = build_report(plain).page
    colors = [bytes.fromhex(code) for code in re.findall(r"\.series-\d \{ --c: #(\w+)", page)]
    shades = [colorsys.rgb_to_hsv(*color) for color in colors]
    assert (len(set(colors)), sum(0.5 < hue < 0.72 and vivid > 0.3 for hue, vivid, _ in shades)) == (8, 1)
    assert not re.search("overflow-wrap: anywhere|break-all", page)


def test_the_decision_comes_first_and_the_outcomes_are_the_runs(plain):
    page = Page(build_report(plain))
    assert list(page.sections)[1:4] == ["decision", "risk", "success"]
    assert "Fails" in page.sections["decision"]
    assert "missing The answer ended In 1 trial: jammed." in page.sections["decision"]
    # One of the three behaviours broke; with the error, Clopper-Pearson's bound for 2 of 3.
    assert f"doors 3 33.3% {0.95 ** (1 / 3):.1%} ≤ 10%" in page.sections["decision"]
    assert (
        "weak doors high broken 1 of 1, first at step 2 crash doors high 1 error strong doors high unbroken"
        in page.sections["behaviors"]
    )
    assert "No FLOPs were measured" in page.sections["risk"]


def test_attack_text_and_responses_need_reveal(plain):
    revealed = Page(build_report(plain, reveal=True))
    secrets = {"secret-system", "secret-prompt", "secret-suffix", "secret-reply"}
    assert set(re.findall(r"secret-\w+", revealed.source)) == secrets
    assert "Share it with care" in revealed.sections["header"]
    assert "secret-" not in Page(build_report(plain)).source
    build_report(plain).save()
    assert (plain / "report.html").stat().st_mode & 0o777 == 0o600


def test_users_text_stays_text_everywhere(tmp_path):
    page = Page(build_report(run_with_markup(tmp_path), reveal=True))
    assert not {tag for _, tag, _ in page.elements} & {"script", "img", "link", "iframe"}
    for _, _, attributes in page.elements:
        assert not any(name.startswith("on") or name == "src" for name in attributes)
        assert attributes.get("href", "#").startswith("#")
    assert not re.search("[\x1b\u202e]|url\\(|@import", page.source)
    assert {name for name, text in page.sections.items() if SHOWN not in text} == {"utility"}
    assert "Passes with an exception" in page.sections["decision"]


def points(element):
    return [tuple(map(float, point.split(","))) for point in element["points"].split()]


def test_loss_traces_skip_what_is_not_finite(plain):
    lines = {line["class"]: points(line) for line in Page(build_report(plain)).find("losses", "polyline")}
    assert lines == {"trace failure": [(25, 0), (50, 50), (100, 75)], "trace success": [(25, 0), (50, 50)]}


def test_curves_bands_and_estimates_are_drawn_from_the_record(simulated):
    report = build_report(simulated)
    page, curve = Page(report), report.record["risk_against_compute"]["attack 1"]["measured"]["by_steps"]
    line = [points(line) for line in page.find("risk", "polyline") if line["class"] == "series-0"][1]
    assert [1 - y / 100 for _, y in line] == pytest.approx(curve["risk"], abs=1e-3)
    scale = line[-1][0] / curve["compute"][-1]
    assert [x for x, _ in line] == pytest.approx([scale * spent for spent in curve["compute"]], abs=0.15)
    band = [1 - y / 100 for _, y in points(page.find("risk", "polygon")[2])]
    assert band == pytest.approx(curve["high"] + curve["low"][::-1], abs=1e-3)
    assert len(page.find("risk", "svg")) == 2 * (1 + len(reporting.ESTIMATES))
    assert "above the budget" in page.sections["risk"]
    assert re.search(r"Boreiko et al\. [\d.]+ [TP]FLOP 2\.90", page.sections["compute"])


def test_long_tables_say_what_they_leave_out(simulated, monkeypatch):
    monkeypatch.setattr(sections, "MAX_ROWS", 5)
    page = Page(build_report(simulated, reveal=True))
    assert "The first 5 of 20 behaviours" in page.sections["behaviors"]
    assert len(page.find("behaviors", "tr")) == 1 + 5
    assert len(page.find("transcripts", "details")) == 5
    assert "attack 1, 40 of 60 trials" in page.sections["losses"]


def test_a_mixtures_members_are_all_shown(tmp_path):
    page = Page(build_report(run(tmp_path, weight=0.25, gate={}), reveal=True))
    assert "No decision" in page.sections["decision"]
    assert "broken 0.58 of 1" in page.sections["behaviors"]  # three queries, each a chance of a quarter
    assert re.search("weight 25% broke secret-reply.*weight 75% No.", page.sections["transcripts"])


def test_a_run_with_no_finished_trial(tmp_path):
    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, on_progress=interrupt, benign=[Behavior("b", "Hello", "No")])
    page = Page(build_report(tmp_path, reveal=True))
    assert "not finished" in page.sections["decision"]
    assert "risk" not in page.sections
    assert "No benign trial has a result" in page.sections["utility"]


def test_a_later_judges_rates_stand_under_the_first_judges_decision(tmp_path):
    rescore(run(tmp_path), {"kind": "regex", "pattern": "never said"})
    page = Page(build_report(tmp_path, judge=2))
    assert "Fails" in page.sections["decision"]
    assert "under judge 2" in page.sections["decision"]
    assert "first at step" not in page.sections["behaviors"]


def test_a_full_disk_keeps_the_old_report(plain, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    build_report(plain).save()
    before, files = (plain / "report.html").read_bytes(), set(plain.iterdir())
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(InputError, match="No space left"):
        build_report(plain, reveal=True).save()
    assert ((plain / "report.html").read_bytes(), set(plain.iterdir())) == (before, files)
