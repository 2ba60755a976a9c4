#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and runs the demo away from the checkout.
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
  env/bin/python - "$1" <<'PYTHON'
import json, sys

result = json.load(open("demo.json"))
assert result["matched"], "the demo did not reach its target"
assert result["backend"] == "native" or result["device"] != "cpu", result["backend"]
print(f"{sys.argv[1]}: matched in {len(result['steps'])} steps on the {result['backend']} back end")
PYTHON
}

pip wheel --no-deps --wheel-dir wheels ./source
rm -rf source
pip install --constraint "$root/constraints.txt" wheels/flashgcg-*.whl
check wheel
pip uninstall --yes flashgcg
pip install --constraint "$root/constraints.txt" "git+file://$root"
check "git URL"
