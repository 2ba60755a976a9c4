"""What several commands do alike."""

from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.report import terminal
from flashgcg.report.formatting import printable
from flashgcg.report.terminal.campaign import show_record

BAD_INPUT = 2  # exit statuses
INTERRUPTED = 130


def begin_loading(name: str) -> None:
    """Says so, since the imports take seconds."""
    terminal.note(f"Loading {name}")
    quieten_transformers()


def quieten_transformers() -> None:
    """Keeps its chatter out of our progress."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()


def announce(part: object) -> None:
    """As `begin_loading`, for a target or a judge that may have a model."""
    if name := getattr(part, "model", None):
        begin_loading(name)


def show_run(folder: Path, as_json: bool, reveal: bool = False, judge: int = 1) -> None:
    """Writes a run's report, and prints its record. The record needs no folder that can be written."""
    from flashgcg.report.html.page import build_report

    report = build_report(folder, reveal, judge=judge)
    try:
        report.save()
    except InputError as error:
        if not as_json:
            show_record(report.record)
            raise
        terminal.show_json({**report.record, "report": None})
        terminal.note(f"warning: {error}")
        return
    if as_json:
        terminal.show_json({**report.record, "report": str(report.path)})
        terminal.note(f"Report: {report.path}")
    else:
        show_record(report.record)
        print(f"\nReport: {printable(str(report.path))}")
