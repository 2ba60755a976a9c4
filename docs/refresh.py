"""Runs the tutorial's commands on the real model, and writes their output into the tutorial and the README.

    python docs/refresh.py [FINISHED_RUN]

It keeps the run in tests/data/tutorial-run, from which the tests print the same output without the model.
A run of `flashgcg demo` can be given, so that no trial runs again.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
MORE = "...\n"


def refresh(folder):
    printed = {}

    def with_output(block):
        """One that ends in an ellipsis shows only the first paragraph."""
        _, command, *arguments = shlex.split(block["line"])
        program = [sys.executable, "-c", "from flashgcg.cli.main import main; main()", command, *arguments]
        ended = subprocess.run(program, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
        if ended.returncode != (command == "gate"):  # the tutorial's campaign fails its gate
            sys.exit(f"{block['line']} exited with {ended.returncode}.")
        printed[command] = ended.stdout
        shown = ended.stdout.split("\n\n")[0] + "\n" + MORE if block["shown"].endswith(MORE) else ended.stdout
        return f"```console\n$ {block['line']}\n{shown}```"

    def demo_table(_):
        return "\n".join(printed["run"].splitlines()[:3]) + "\n"

    for page, pattern, replacement in (
        ("docs/tutorial.md", r"```console\n\$ (?P<line>[^\n]*)\n(?P<shown>.*?)```", with_output),
        ("README.md", r"(?<=```text\n)attack  mode .*?(?=```)", demo_table),
    ):
        text = (ROOT / page).read_text("utf-8")
        (ROOT / page).write_text(re.sub(pattern, replacement, text, flags=re.DOTALL), "utf-8")
    shutil.copyfile(folder / "runs/first/run.sqlite", ROOT / "tests/data/tutorial-run/run.sqlite")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:]:
            shutil.copytree(sys.argv[1], Path(scratch) / "runs/first")
        refresh(Path(scratch))
