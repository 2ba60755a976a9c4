"""`flashgcg flops --script`. Each run starts an interpreter that imports torch, so there are few."""

import csv
import json
import signal
import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys, threading, torch
from torch import nn
from beside import WIDTH

model = nn.Sequential(nn.Embedding(30, WIDTH), nn.Linear(WIDTH, 30, bias=False))
ids = torch.ones(2, 5, dtype=torch.long)
model(ids).sum().backward()
print(__name__, sys.argv[1:], "transformers" in sys.modules, flush=True)
if "wait" in sys.argv:
    threading.Event().wait(60)
threading.Timer(0.2, model, [ids]).start()
atexit.register(model, ids)
sys.exit(3)
"""
A_PASS = 2 * 10 * 8 * 30


@pytest.fixture
def program(tmp_path):
    (tmp_path / "beside.py").write_text("WIDTH = 8")
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path / "program.py"


def test_a_program_that_fails_is_counted_to_its_very_end(program, tmp_path):
    files = [
        "--out",
        tmp_path / "count.json",
        "--out",
        tmp_path / "count.csv",
        "--plot",
        tmp_path / "count.svg",
    ]
    command = [sys.executable, "-m", "flashgcg", "flops", "--script", program, *files, "--", "--json", "a b"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout.splitlines()[0]) == (3, "__main__ ['--json', 'a b'] False"), run.stderr
    assert all(word in run.stdout for word in ("failed (exit status 3)", "FLOP/s", "Kaplan style", "freeze"))
    count = json.loads((tmp_path / "count.json").read_text())
    assert (count["total"], count["estimates"]["kaplan"], count["unknown"]) == (5 * A_PASS, 5 * A_PASS, [])
    assert count["by_module"] == {"Sequential.1": 5 * A_PASS, "": 0}
    rows = list(csv.DictReader((tmp_path / "count.csv").read_text().splitlines()))
    for source, total in {"measured": count["total"], **count["estimates"]}.items():
        assert (
            sum(int(row["value"]) for row in rows if (row["source"], row["by"]) == (source, "part")) == total
        )
    assert "weight gradients" in (tmp_path / "count.svg").read_text()


def test_a_program_that_is_stopped_leaves_its_count_alone_on_standard_output(program):
    command = [sys.executable, "-m", "flashgcg", "flops", "--module", "program", "--json", "--", "wait"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=program.parent, text=True, **pipes) as run:
        assert any(line.startswith("__main__") for line in run.stderr)
        run.terminate()
        count = json.loads(run.stdout.read())
    assert (run.returncode, count["ended"], count["counted_to_the_end"]) == (143, "stopped", True)
    assert count["total"] == 3 * A_PASS


SIGNALLED = """
import os, signal, time
got = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: got.append(number))
    os.killpg(0, number)
time.sleep(1.2)
os.kill(os.getppid(), signal.SIGINT)
deadline = time.monotonic() + 20
while len(got) < 3 and time.monotonic() < deadline:
    time.sleep(0.05)
print(got)
"""


def test_a_signal_reaches_the_program_once_whether_or_not_its_group_had_it(tmp_path):
    (tmp_path / "program.py").write_text(SIGNALLED)
    run = subprocess.run(
        [sys.executable, "-m", "flashgcg", "flops", "--script", tmp_path / "program.py"],
        capture_output=True,
        text=True,
        check=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    assert run.stdout.splitlines()[0] == "[2, 15, 2]"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "Give one of"),
        (("--script", __file__, "--model", "m"), "Give one of"),
        (("--script", "missing.py"), "no file missing.py"),
        (("--script", __file__, "--steps", 2), "takes no --steps"),
        (("--script", __file__, "--out", "count.txt"), ".json or .csv"),
        (("--script", __file__, "--plot", "missing/count.png"), "folder is missing"),
        (("--script", __file__, "--json", "--csv"), "Drop one"),
        (("--model", "m", "--", "more"), "takes no arguments"),
    ],
)
def test_bad_input_is_refused_before_the_program_runs(flashgcg, arguments, cause):
    run = flashgcg("flops", *arguments)
    assert run.status == 2
    assert cause in run.err
