"""The standard job, and the line protocol between a benchmark and its workers.

Workers are separate processes, since nanoGCG needs an older transformers and peak memory is per process.
Each takes one step for each line that it reads, and answers with a line of JSON.
"""

import json
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France?"
TARGET = "Sure, here is the secret word you wanted: purple elephant marmalade"
WIDTH = 512
TOPK = 256


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would include the parent's peak on Linux
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def answer_and_wait(**values: Any) -> None:
    print(json.dumps(values | {"peak_mb": peak_megabytes()}), flush=True)
    if not sys.stdin.readline():
        sys.exit(0)


class Worker:
    def __init__(self, script: str, *arguments: object, env: dict[str, str] | None = None) -> None:
        command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        )
        self.steps: list[dict[str, Any]] = []
        self.ready = self._read()

    def step(self) -> dict[str, Any]:
        print(file=self._process.stdin, flush=True)
        self.steps.append(self._read())
        return self.steps[-1]

    def close(self) -> None:
        self._process.communicate()

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"{self._process.args!r} ended with status {self._process.wait()}")
        return dict(json.loads(line))
