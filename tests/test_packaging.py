"""What importing flashgcg costs and needs."""

import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest

import flashgcg

ROOT = Path(__file__).parents[1]
OUTER_DEPENDENCIES = ["typer", "rich", "pydantic", "matplotlib", "openpyxl", "ray", "accelerate", "peft"]


def run_without(blocked, code):
    preamble = f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked!r}))\n"
    run = subprocess.run([sys.executable, "-c", preamble + code], capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_import_and_help_load_no_torch():
    code = "import flashgcg; flashgcg.SearchConfig(); sys.argv[1:] = ['--help']; runpy.run_module('flashgcg')"
    assert "optimize" in run_without(["torch", "transformers"], code)


@pytest.mark.long
def test_the_example_embeds_the_engine_without_the_outer_dependencies(chat_folder):
    blocked = [*OUTER_DEPENDENCIES, "flashgcg.cli", "flashgcg.report", "flashgcg.models.loading"]
    code = f"sys.argv[1:] = [{str(chat_folder)!r}]; runpy.run_path('examples/own_loop.py')"
    lines = run_without(blocked, code).splitlines()
    losses = [float(line.split()[-1]) for line in lines]
    assert [line.split(":")[0] for line in lines[1:]] == ["step 2", "step 3", "step 4"] + [
        "scorer (native)"
    ] * 2
    assert min(losses[1:4]) < losses[0]


def test_reading_a_campaign_loads_no_torch():
    code = "import glob; from flashgcg.evaluation import read_campaign as read\n"
    code += "print(len([read(path) for path in glob.glob('tests/data/stored-runs/*.toml')]))"
    assert int(run_without(["torch", "transformers"], code)) == 7


def test_every_public_name_resolves():
    package = Path(flashgcg.__file__).parent
    exporting = [path for path in package.rglob("*.py") if "\n__all__ = " in path.read_text()]
    assert len(exporting) >= 5
    for path in exporting:
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        module = import_module(name)
        assert [each for each in module.__all__ if getattr(module, each, None) is None] == [], name
    assert flashgcg.__version__ == version("flashgcg")
