"""MkDocs hooks for the pages that have their source elsewhere: the repository's root and the command line."""

from pathlib import Path

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from typer.cli import get_docs_for_click

from flashgcg.cli.main import app

_ROOT = Path(__file__).parents[1]
_FROM_ROOT = {"index.md": "README.md", "CONTRIBUTING.md": "CONTRIBUTING.md", "LICENSE": "LICENSE"}
_COMMANDS = "<!-- make docs puts each command's help here -->"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for page, source in _FROM_ROOT.items():
        text = (_ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri != "reference/commands.md":
        return markdown
    root = typer.main.get_command(app)
    sections = [
        get_docs_for_click(obj=command, ctx=typer.Context(command), indent=1, call_prefix="flashgcg")
        for command in root.commands.values()
    ]
    return markdown.replace(_COMMANDS, "\n".join(sections))
