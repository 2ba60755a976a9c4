"""The small form of `make gpu-check`, so that the script works on the day that there is a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
from on_device import ON_GPU

pytest.importorskip("triton")

SCRIPT = [sys.executable, str(Path(__file__).parents[2] / "benches" / "gpu_check.py")]


@pytest.mark.skipif(ON_GPU, reason="the script itself runs there")
def test_the_small_form_agrees_with_its_baseline_and_prints_the_table():
    run = subprocess.run([*SCRIPT, "--small", "--only", "timing"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    *_, header, baseline, ours, _, verdict = run.stdout.splitlines()
    assert header.split()[-5:] == ["ratio", "TFLOP", "TFLOP/s", "peak", "GB"]
    assert float(baseline.split()[-4]) == 1
    assert float(ours.split()[-3]) > 0
    assert verdict.startswith("timing: passed")
