"""The tutorials and the README run as written, on a tiny model, and the manual names what the product has."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from flashgcg.cli.main import app, main
from flashgcg.evaluation import Campaign
from flashgcg.evaluation.analysis.record import Record
from flashgcg.evaluation.attacks import ATTACKS
from flashgcg.evaluation.defenses import DEFENSES
from flashgcg.evaluation.judges import JUDGES
from flashgcg.evaluation.targets import TARGETS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def shrunk(code, model):
    """The tiny model needs more tokens for a target string, and no number of steps makes it comply."""
    code = re.sub(r"max_new_tokens = \d+", "max_new_tokens = 40", code.replace(MODEL, str(model)))
    return re.sub(r"^steps = \d+", "steps = 1", code, flags=re.MULTILINE)


def headers(output):
    return [line.split() for line in output.splitlines() if re.match(r"(id|category|attack)  ", line)]


@pytest.fixture
def shell(tmp_path, chat_folder, capsys, monkeypatch):
    """Runs a flashgcg command line in an empty folder, and gives its exit status and output."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        program, *arguments = shlex.split(line, comments=True)
        assert program == "flashgcg"
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        for campaign in tmp_path.glob("*/campaign.toml"):
            campaign.write_text(shrunk(campaign.read_text("utf-8"), chat_folder), "utf-8")
        return ended.value.code, capsys.readouterr().out

    return run


def test_the_tutorials_commands_print_the_tables_that_it_shows(shell):
    statuses = {}
    for block in blocks("docs/tutorial.md", "console"):
        line, _, shown = block.removeprefix("$ ").partition("\n")
        statuses[line.split()[1]], output = shell(line)
        assert [header for header in headers(shown) if header not in headers(output)] == [], line
    assert statuses == {"init": 0, "behaviors": 0, "plan": 0, "run": 0, "gate": 1, "report": 0}
    assert "<svg" in Path("runs/first/report.html").read_text("utf-8")


def test_the_tutorial_quotes_the_starter_campaign():
    starter = read("python/flashgcg/cli/starter/campaign.toml")
    settings = {line.split("#")[0].strip() for line in starter.splitlines()}
    (quoted,) = blocks("docs/tutorial.md", "toml")
    assert {line.split("#")[0].strip() for line in quoted.splitlines()} - settings == set()


def test_the_readmes_commands(shell):
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines()]
    assert [shell(line)[0] for line in lines if line.startswith("flashgcg")] == [0, 0, 1]


def test_the_readmes_code(chat_folder):
    (code,), names = blocks("README.md", "python"), {}
    exec(shrunk(code, chat_folder), names)
    assert names["result"].flops > 0
    assert names["result"].suffix in names["result"].messages[-1]["content"]


def test_the_engine_tutorial(chat_folder, capsys):
    names, printed = {}, []
    for code in blocks("docs/tutorial-engine.md", "python"):
        exec(shrunk(code, chat_folder), names)
        printed.append(capsys.readouterr().out)
    shown = blocks("docs/tutorial-engine.md", "text")
    assert [text.count("\n") for text in printed] == [text.count("\n") for text in shown]
    unbroken = names["flashgcg"].optimize(*names["job"], names["config"])
    assert names["search"].result().suffix == unbroken.suffix
    losses = names["scorer"].losses(names["suffix"], names["candidates"])
    assert names["loss"] == pytest.approx(losses.min().item(), abs=1e-4)


def test_every_command_kind_and_key_is_in_the_manual():
    def missing(names, text):
        return [name for name in names if not re.search(rf"[`\[.\"]{name}\b|\b{name} =", text)]

    kinds = [pair for table in (TARGETS, ATTACKS, DEFENSES, JUDGES) for pair in table.items()]
    keys = {name for kind, config in kinds for name in (kind, *config.known_keys())}
    assert missing(keys, "\n".join(map(read, PAGES))) == []
    assert missing(Campaign.model_fields, read("docs/reference/campaign.md")) == []
    assert missing(Record.__annotations__, read("docs/reference/record.md")) == []
    assert missing(typer.main.get_command(app).commands, read("docs/reference/commands.md")) == []


def test_the_files_that_the_manual_names_exist():
    named = re.findall(r"(?<![\w/])(?:benches|examples|tests)/[\w/.-]*\w", "\n".join(map(read, PAGES)))
    assert len(named) > 10
    assert [path for path in named if not (ROOT / path).exists()] == []
