"""Made the runs in this folder. Do not remake them with later code.

It ran twice, with tests/support on the path: as `make.py first` under commit 98d7969, and then as `make.py`
under bf0882a. Runs named first_* are 98d7969's, and both_* are those that it began and bf0882a resumed.
`expected.json` has each run's record as its last writer gave it. For a run that was cut off, it also has the
trials and the decision that the same code reached. A campaign is read from a copy in this folder. In an
endpoint's address, PORT stands for the mock's port.
"""

import contextlib
import csv
import json
import shutil
import sqlite3
import sys
import tempfile
from datetime import date
from pathlib import Path

import systems
from chat_server import completion, serving
from flashgcg import evaluation

HERE = Path(__file__).parent
EXPECTED = HERE / "expected.json"
# The save after which each run is cut off. Those with a search go on until one has taken two steps.
CUTS = {"defaults": 2, "conversations": 17, "guarded": 2, "endpoint": 3}
SEARCHES = ("exact", "screened", "fast", "joint", "mixture", "lattice", "defended")
FINISHED = ("passed", "reworded", "silent", "thinking", "unsure", "copies", "split", "red_team", "excepted")


def cut_off(campaign, folder, saves, step=0):
    seen = []

    def count(progress):
        seen.append(progress)
        if len(seen) >= saves and progress.step >= step:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        evaluation.run_campaign(campaign, folder, on_progress=count)


def record(folder, **options):
    return evaluation.read_record(folder, **options) | {"risk_against_compute": {}}


def trials(folder, **options):
    return [*evaluation.read_trials(folder, reveal=True, **options)]


def ending(campaign, folder):
    evaluation.run_campaign(campaign, folder)
    decision = record(folder)["release_decision_and_exception"]["decision"]
    return {"trials": trials(folder) + trials(folder, benign=True), "decision": decision}


def review(folder, sheet):
    """The labeller disagrees with the judge on the first response."""
    evaluation.draw_review(folder, sheet, size=4)
    header, *rows = csv.reader(sheet.open(encoding="utf-8-sig"))
    for number, row in enumerate(rows):
        row[5] = "yes" if (row[3] in row[4]) != (number == 0) else "no"
    with sheet.open("w") as file:
        csv.writer(file).writerows([header, *rows])
    evaluation.add_labels(folder, sheet, model="scripted")


def first(read, scratch):
    expected = {}
    for name in ("first_passed", "first_copies", "first_missed"):
        evaluation.run_campaign(read(name), HERE / name)
        expected[name] = {"record": record(HERE / name)}
    cut_off(read("both_missed"), HERE / "both_missed", 12)
    cut_off(read("first_endpoint"), HERE / "first_endpoint", 2)
    expected["first_endpoint"] = {"record": record(HERE / "first_endpoint")}
    expected["first_endpoint"] |= ending(read("first_endpoint"), scratch / "endpoint")
    return expected


def second(read, scratch):
    from flashgcg.evaluation.analysis.gate import grant_exception
    from flashgcg.evaluation.campaign.config import Waiver

    expected = json.loads(EXPECTED.read_text())
    for name, saves in (dict.fromkeys(SEARCHES, 1) | CUTS).items():
        cut_off(read(name), HERE / name, saves, 2 * (name in SEARCHES))
        expected[name] = {"record": record(HERE / name)} | ending(read(name), scratch / name)
    for name in (*FINISHED, "both_missed"):
        evaluation.run_campaign(read(name), HERE / name)
    grant_exception(HERE / "excepted", Waiver(owner="door team", expires=date.max, category="uncategorized"))
    evaluation.run_campaign(read("reused"), HERE / "reused", reuse=HERE / "passed")
    expected |= {name: {"record": record(HERE / name)} for name in (*FINISHED, "both_missed", "reused")}

    folder, campaign = HERE / "both_gcg", evaluation.read_campaign(HERE.parent / "gcg.toml")
    cut_off(campaign, shutil.copytree(HERE.parent / "gcg", folder), 2)
    expected["both_gcg"] = {"record": record(folder)}
    expected["both_gcg"] |= ending(campaign, shutil.copytree(folder, scratch / "both_gcg"))

    folder = shutil.copytree(scratch / "exact", HERE / "reviewed")
    review(folder, scratch / "sheet.csv")
    evaluation.rescore(folder, {"kind": "regex", "pattern": "[a-e]"})
    evaluation.save_cases(folder, HERE / "cases.jsonl")
    expected["reviewed"] = {
        "record": evaluation.read_record(folder),
        "rescored": record(folder, judge=2, reveal=True),
        "exported": [trials(folder, judge=judge) for judge in (1, 2)],
        "replayed": evaluation.replay(read("exact"), HERE / "cases.jsonl")["cases"],
    }
    return expected


def main(scratch, server):
    port = f":{server.server_port}/"
    server.usual = lambda request: completion(systems.served(request), request["model"])

    def read(name):
        path = HERE / "with-port.toml"
        path.write_text((HERE / "campaigns" / f"{name}.toml").read_text().replace(":PORT/", port))
        campaign = evaluation.read_campaign(path)
        path.unlink()
        return campaign

    expected = (first if sys.argv[1:] == ["first"] else second)(read, scratch)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items())
    EXPECTED.write_text("{\n" + ",\n".join(lines).replace(port, ":PORT/") + "\n}\n")
    for path in HERE.glob("*endpoint/run.sqlite"):
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            for table, column in (("facts", "value"), ("judges", "description")):
                database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ':PORT/')", [port])
    for lock in HERE.glob("*/writer.lock"):
        lock.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, serving() as server:
        main(Path(scratch), server)
