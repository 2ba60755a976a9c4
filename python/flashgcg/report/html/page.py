"""A run's report: one HTML file that loads nothing and runs no script."""

import os
from dataclasses import dataclass
from pathlib import Path

from flashgcg import __version__
from flashgcg.evaluation.analysis.record import Record, build_record
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import Results
from flashgcg.io.files import replace_privately, writing
from flashgcg.report.html import sections
from flashgcg.report.html.rendering import environment
from flashgcg.report.html.sections import SECTIONS, ReportData
from flashgcg.report.tables import system_name

REPORT = "report.html"


@dataclass(frozen=True)
class Report:
    """A run's page and the record that it shows, from one reading of the run."""

    path: Path
    page: str
    record: Record

    def save(self) -> None:
        """Writes the page into the run's folder, for its owner alone."""
        with writing(self.path):
            replace_privately(self.path, self.page)


def build_report(run_folder: Path, reveal: bool = False, *, judge: int = OWN_JUDGE) -> Report:
    """Only `reveal` puts attack text and responses in it."""
    with Store(run_folder) as store:
        results = Results.read(store, judge)
        record = build_record(store, results, reveal=reveal, judge=judge)
        page = _render(ReportData(store, results, record, reveal, judge))
    return Report(Path(run_folder) / REPORT, page, record)


def write_report(folder: str | os.PathLike[str], *, reveal: bool = False, judge: int = OWN_JUDGE) -> Path:
    """Writes report.html into the run's folder, with the rates under that judge, and returns its path.

    Only `reveal` puts attack text and responses in it.
    """
    report = build_report(Path(folder), reveal, judge=judge)
    report.save()
    return report.path


def _render(run: ReportData) -> str:
    page = environment().get_template("page.html")
    return page.render(
        sections=[(section, found) for section in SECTIONS if (found := section.content(run)) is not None],
        record=run.record,
        system=system_name(run.record),
        reveal=run.reveal,
        style=run.style,
        confidence=1 - run.record["confidence_interval_method"]["alpha"],
        max_rows=sections.MAX_ROWS,
        version=__version__,
    )
