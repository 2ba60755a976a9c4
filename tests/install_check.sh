#!/usr/bin/env bash
# Installs the last commit from a wheel built with CUDA off and from a git URL, and runs the demo away from
# the checkout.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" source
"$1" -m venv env
pip() { env/bin/python -m pip --quiet "$@"; }

check() {
  env/bin/flashgcg demo --json 2>demo.log >demo.json || { cat demo.log; exit 1; }
  env/bin/python - "$@" <<'PYTHON'
import json, sys
from importlib.util import find_spec

assert find_spec("flashgcg.kernels.attention"), "the Triton kernels were not installed"
assert bool(find_spec("flashgcg.ops._cuda")) == (sys.argv[2] == "with CUDA"), f"it should be {sys.argv[2]}"
if sys.argv[2] == "with CUDA":
    import flashgcg.ops._cuda

result = json.load(open("demo.json"))
assert result["matched"], "the demo did not reach its target"
assert result["backend"] == "native" or result["device"] != "cpu", result["backend"]
print(f"{sys.argv[1]}, {sys.argv[2]}: matched in {len(result['steps'])} steps on the {result['backend']} back end")
PYTHON
}

FLASHGCG_CUDA=OFF pip wheel --no-deps --wheel-dir wheels ./source
rm -rf source
pip install --constraint "$root/constraints.txt" wheels/flashgcg-*.whl
check wheel "without CUDA"
pip uninstall --yes flashgcg
pip install --constraint "$root/constraints.txt" "git+file://$root"
check "git URL" "$(command -v nvcc >/dev/null && echo with || echo without) CUDA"
