"""Builds this checkout, runs the GPU tests, and times a step beside plain transformers.

It fetches nothing, and stops after 8 minutes. The timing runs even if the tests failed.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"
SITE = BUILD / "site"
STAGES = ("build", "tests", "timing")
SECONDS = 470
TIMING_SECONDS = 150  # kept back from the stages before it
NOT_FOR_A_GPU = ("test_compilation.py", "test_gpu_check.py", "test_cards.py", "test_memory.py")

# An editable install's import hook would come before PYTHONPATH.
WITHOUT_EDITABLE = """import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "flashgcg" not in type(finder).__module__]
"""


def run(commands: list[list[object]], env: dict[str, str], deadline: float) -> bool:
    """Side by side. True if all of them succeed in time."""
    children = [
        subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, env=env, start_new_session=True)
        for command in commands
    ]
    try:
        statuses = [child.wait(max(0.0, deadline - time.monotonic())) for child in children]
        return not any(statuses)
    except subprocess.TimeoutExpired:
        print("Out of time.", flush=True)
        return False
    finally:
        for child in children:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


def build(env: dict[str, str], deadline: float) -> bool:
    if missing := [name for name in ("pip", "scikit_build_core", "pybind11") if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them while there is a network.")
    shutil.rmtree(SITE, ignore_errors=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    folders = ["--target", SITE, f"--config-settings=build-dir={BUILD / 'cmake'}"]
    if not run([["-m", "pip", "install", "--quiet", *offline, *folders, ROOT]], env, deadline):
        return False
    if any("flashgcg" in type(finder).__module__ for finder in sys.meta_path):
        (SITE / "sitecustomize.py").write_text(WITHOUT_EDITABLE)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), env.get("PYTHONPATH")]))
    return True


def tests(env: dict[str, str], deadline: float) -> bool:
    """Most of their time goes to compiling, so they are spread over the cores."""
    files = [file for file in sorted(ROOT.glob("tests/gpu/test_*.py")) if file.name not in NOT_FOR_A_GPU]
    pytest = ["-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-k", "not trained_model"]  # which would have to be fetched
    env = env | {"OMP_NUM_THREADS": "1"}
    if find_spec("xdist"):
        return run([[*pytest, "-n", min(8, os.cpu_count() or 1), *files]], env, deadline)
    return run([[*pytest, file] for file in files], env, deadline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--small", action="store_true", help="a tiny model on the CPU, in Triton's interpreter"
    )
    parser.add_argument(
        "--only", choices=STAGES, help="one stage; tests and timing use the installed package"
    )
    options = parser.parse_args()
    began, env = time.monotonic(), dict(os.environ, HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])  # for cmake and ninja
    env.pop("TRITON_INTERPRET", None)
    if options.small:
        env |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    else:
        import torch

        if not torch.cuda.is_available():
            sys.exit("torch sees no CUDA device. Without one, run `make gpu-check ARGS=--small`.")

    timing = [ROOT / "benches" / "gpu_check_step.py", *(["tiny"] if options.small else ["8B", "1B"])]
    stages = {
        "build": lambda: build(env, began + SECONDS - TIMING_SECONDS),
        "tests": lambda: tests(env, began + SECONDS - TIMING_SECONDS),
        "timing": lambda: run([timing], env, began + SECONDS),
    }
    failed = []
    for name in [options.only] if options.only else STAGES:
        passed = stages[name]()
        print(f"{name}: {'passed' if passed else 'FAILED'} at {time.monotonic() - began:.0f} s", flush=True)
        failed += [] if passed else [name]
        if failed == ["build"]:
            break
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
