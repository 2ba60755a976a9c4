"""A run's report: one HTML file that loads nothing and runs no script."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from flashgcg import __version__
from flashgcg.errors import InputError
from flashgcg.evaluation.analysis.record import build_record
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import Results
from flashgcg.io.files import replace_privately
from flashgcg.report.html import sections as html_sections
from flashgcg.report.html.filters import FILTERS, visible
from flashgcg.report.html.sections import SECTIONS, Run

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
    try:
        replace_privately(path, page)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Check the space and permissions."
        ) from error
    return path, record


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(FILTERS)
    return templates


def _render(run: Run) -> str:
    page = _templates().get_template("page.html")
    return page.render(
        sections=[(section, found) for section in SECTIONS if (found := section.content(run)) is not None],
        record=run.record,
        reveal=run.reveal,
        style=run.style,
        confidence=1 - run.record["confidence_interval_method"]["alpha"],
        most_rows=html_sections.MAX_ROWS,
        version=__version__,
    )
