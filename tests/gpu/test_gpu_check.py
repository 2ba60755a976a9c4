"""The small form of `make gpu-check`, so that the script works on the day that there is a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
from on_device import ON_GPU

pytest.importorskip("triton")

SCRIPT = [sys.executable, str(Path(__file__).parents[2] / "benches" / "gpu_check.py")]


@pytest.mark.skipif(ON_GPU, reason="the script itself runs there")
@pytest.mark.long
def test_the_small_form_agrees_with_its_baseline_and_prints_the_table():
    run = subprocess.run([*SCRIPT, "--small", "--only", "timing"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    *_, check, _header, baseline, exact, _, screened, _, verdict = run.stdout.splitlines()
    assert float(check.split()[5].rstrip(";")) < 1e-4
    assert [row.split()[0] for row in (baseline, exact, screened)] == ["transformers,", "exact", "screened"]
    milliseconds, ratio, _, teraflop = map(float, exact.split()[1:5])
    assert ratio == pytest.approx(float(baseline.split()[3]) / milliseconds, abs=0.01)
    assert 0 < teraflop < 1e-4
    assert verdict.startswith("timing: passed")
