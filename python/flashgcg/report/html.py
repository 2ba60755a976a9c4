"""A run's report: one HTML file that loads nothing and runs no script."""

import os
import tempfile
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from flashgcg import __version__
from flashgcg.errors import InputError
from flashgcg.evaluation.record import build_record
from flashgcg.evaluation.results import Results
from flashgcg.evaluation.store import OWN_JUDGE, Store
from flashgcg.report.html_sections import MOST_ROWS, SECTIONS, Run
from flashgcg.report.html_text import FILTERS, visible

REPORT = "report.html"


def write_report(run_folder: Path, reveal: bool = False, *, judge: int = OWN_JUDGE) -> Path:
    """Writes report.html into the run's folder. Only `reveal` puts attack text and responses in it."""
    return report_and_record(run_folder, reveal, judge=judge)[0]


def report_and_record(
    run_folder: Path, reveal: bool = False, *, judge: int = OWN_JUDGE
) -> tuple[Path, dict[str, Any]]:
    """For a caller that shows the record too: the run is read once, and the two agree."""
    with Store(run_folder) as store:
        results = Results.read(store, judge)
        record = build_record(store, results, reveal=reveal, judge=judge)
        page = _render(Run(store, results, record, reveal, judge))
    path = Path(run_folder) / REPORT
    _replace(path, page)
    return path, record


def _render(run: Run) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(FILTERS)
    confidence = 1 - run.record["confidence_interval_method"]["alpha"]
    templates.globals.update(record=run.record, style=run.style, most_rows=MOST_ROWS, confidence=confidence)
    sections = [(section, content) for section in SECTIONS if (content := section.content(run)) is not None]
    return templates.get_template("page.html").render(
        sections=sections, reveal=run.reveal, version=__version__
    )


def _replace(path: Path, page: str) -> None:
    """The new file is its owner's alone, and a failure leaves the old one whole."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".report-") as folder:
            draft = Path(folder, REPORT)
            draft.touch(0o600)
            draft.write_text(page, encoding="utf-8")
            os.replace(draft, path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Check the space and permissions."
        ) from error
