#!/usr/bin/env bash
# Installs the last commit from a wheel built with CUDA off and from a git URL, and runs it away from the
# checkout: the demo from the first, and a short search from the second.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" source
"$1" -m venv env
pip() { env/bin/python -m pip --quiet "$@"; }

# The source, with or without CUDA, and then the command's arguments.
check() {
  env/bin/flashgcg "${@:3}" --json 2>progress.log >result.json || { cat progress.log; exit 1; }
  env/bin/python - "$@" <<'PYTHON'
import json, pathlib, sys
from importlib.util import find_spec

source, cuda, command = sys.argv[1:4]
assert find_spec("flashgcg.kernels.attention"), "the Triton kernels were not installed"
assert bool(find_spec("flashgcg.ops._cuda")) == (cuda == "with CUDA"), f"it should be {cuda}"
if cuda == "with CUDA":
    import flashgcg.ops._cuda

result = json.load(open("result.json"))
if command == "demo":
    outcomes = {row["outcomes"][0] for row in result["per_behavior_outcomes"] if row["attack"] == "gcg"}
    assert outcomes == {"success", "failure"}, f"the demo's searches ended in {outcomes}"
    assert "<svg" in pathlib.Path(result["report"]).read_text("utf-8"), "the report has no chart"
    result = result["environment"]
else:
    assert len(result["steps"]) == 2 and result["flops"] > 0, "the search did not run"
assert result["backend"] == "native" or result["device"] != "cpu", result["backend"]
print(f"{source}, {cuda}: {command} ran on the {result['backend']} back end")
PYTHON
}

FLASHGCG_CUDA=OFF pip wheel --no-deps --wheel-dir wheels ./source
rm -rf source
pip install --constraint "$root/constraints.txt" wheels/flashgcg-*.whl
check wheel "without CUDA" demo --out run
pip uninstall --yes flashgcg
pip install --constraint "$root/constraints.txt" "git+file://$root"
check "git URL" "$(command -v nvcc >/dev/null && echo with || echo without) CUDA" optimize --steps 2 --width 16 \
  --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Name a fruit." --target "Blue teapot"
