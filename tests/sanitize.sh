#!/usr/bin/env bash
# Runs the native tests against a build under AddressSanitizer and UBSan. Needs GCC on Linux.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
build=build/sanitize
export PATH="$(dirname "$python"):$PATH"

# Without OpenMP, so that the plain-threads build that other platforms get is tested too.
cmake -S . -B "$build" -G Ninja -DFLASHGCG_SANITIZE=ON -DFLASHGCG_OPENMP=OFF \
  -DPython_EXECUTABLE="$python" -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)" >/dev/null
cmake --build "$build"

# Python is not instrumented, so the runtime has to come first. Python and torch never free everything.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  "$python" -m pytest --capture=sys --extension "$(ls "$build"/_cpu.*.so)" tests/ops tests/engine/test_best.py
