"""Several runs on one page, which loads nothing and runs no script."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flashgcg import __version__
from flashgcg.io.files import replace_privately, writing
from flashgcg.report.formatting import unit_name
from flashgcg.report.html.charts import risk_chart, series_style
from flashgcg.report.html.rendering import environment
from flashgcg.report.tables import backend_notes, paired_rows, setting_text


def save_comparison(comparison: Mapping[str, Any], path: Path, reveal: bool) -> None:
    """For its owner alone. `reveal` says whether the comparison holds private settings."""
    with writing(path):
        replace_privately(path, _render(comparison, reveal))


def _render(comparison: Mapping[str, Any], reveal: bool) -> str:
    runs = comparison["runs"]
    styles = {run["name"]: series_style(number) for number, run in enumerate(runs)}
    charts = {
        attack: risk_chart(
            {name: entry["by_cap"] for name, entry in zip(styles, found["runs"], strict=True)},
            styles.__getitem__,
            "compute",
            f"cap on a trial's {unit_name(found['unit'])}",
            stairs=True,
        )
        for attack, found in comparison["compute"].items()
    }
    pairs = [(run, paired_rows(run["against_first"], (runs[0]["name"], run["name"]))) for run in runs[1:]]
    page = environment().get_template("comparison.html")
    return page.render(
        **{key: comparison[key] for key in ("of", "runs", "compute", "obstacles", "alpha")},
        notes=backend_notes(comparison),
        styles=styles,
        charts=charts,
        pairs=pairs,
        setting_text=setting_text,
        reveal=reveal,
        version=__version__,
    )
