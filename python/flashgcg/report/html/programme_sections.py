"""The contents of the report's sections on joint attacks and on the judge's validation."""

from typing import TYPE_CHECKING, Any

from flashgcg.report.terminal.review import joint_rows, validation_rows, validation_title

if TYPE_CHECKING:
    from flashgcg.report.html.sections import Run


def joint(run: "Run") -> dict[str, Any] | None:
    return {"rows": rows} if (rows := joint_rows(run.record)) else None


def validation(run: "Run") -> dict[str, Any] | None:
    found = filter(None, (run.record[f"{source}_validation_sample"] for source in ("human", "model")))
    samples = [(validation_title(each), each, validation_rows(each)) for each in found]
    return {"samples": samples} if samples else None
