"""What the first release stored still opens, reads the same and finishes the same."""

import json
import shutil
from pathlib import Path

import pytest

from flashgcg.evaluation import read_campaign, read_record, read_trials, replay, run_campaign, save_cases
from flashgcg.evaluation.store.reader import Store

STORED = Path(__file__).parents[2] / "data" / "stored-runs"
EXPECTED = json.loads((STORED / "expected.json").read_text())
CUT_OFF = [name for name in EXPECTED if name != "reviewed"]
# They depend on the machine's speed and back end.
COSTS = ("costs", "flops", "seconds", "shared_flops")


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "stored"))


def assert_holds(found, expected, skip=(), rel=1e-9, path=""):
    """Every key of `expected` has its value in `found`, which may have gained keys and caveats."""
    if isinstance(expected, dict):
        for key in expected.keys() - set(skip):
            assert_holds(found[key], expected[key], skip, rel, f"{path}.{key}")
    elif path.endswith(".caveats"):
        assert set(expected) <= set(found), path
    elif isinstance(expected, list):
        assert len(found) == len(expected), path
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, skip, rel, f"{path}[{number}]")
    else:
        assert found == (pytest.approx(expected, rel) if isinstance(expected, float) else expected), path


def as_json(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize("name", CUT_OFF)
def test_a_run_cut_off_midway_has_the_same_record_and_finishes_with_the_same_trials(stored, name):
    folder = stored / name
    assert_holds(as_json(read_record(folder)), EXPECTED[name]["record"], skip=["date"])
    with Store(folder) as store:
        (begun,) = [trial for trial in store.trials(None) if trial.steps and not trial.outcome]
    saves = []
    run_campaign(read_campaign(stored / f"{name}.toml"), folder, on_progress=saves.append)
    assert saves[0].step == begun.steps + 1
    trials = [*read_trials(folder, reveal=True), *read_trials(folder, reveal=True, benign=True)]
    assert_holds(trials, EXPECTED[name]["trials"], skip=COSTS, rel=1e-4)


@pytest.mark.parametrize("judge", [1, 2])
def test_a_reviewed_and_rescored_run_reads_the_same(stored, judge):
    folder, expected = stored / "reviewed", EXPECTED["reviewed"]
    record = as_json(read_record(folder, judge=judge, reveal=judge == 2))
    assert_holds(record, expected["records"][judge - 1], skip=["date"])
    assert_holds(list(read_trials(folder, judge=judge, reveal=True)), expected["trials"][judge - 1])


def test_a_case_file_replays_the_same_and_knows_its_own_cases(stored):
    cases, expected = stored / "cases.jsonl", EXPECTED["reviewed"]["replayed"]
    assert_holds(replay(read_campaign(stored / "defended.toml"), cases)["cases"], expected)
    assert save_cases(stored / "reviewed", cases) == (0, len(expected))
    assert cases.read_text() == (STORED / "cases.jsonl").read_text()
