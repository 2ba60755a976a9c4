"""Results on standard output; progress and notes on standard error."""

from flashgcg.report.terminal.base import note, show_fields, show_json, show_table

__all__ = ["note", "show_fields", "show_json", "show_table"]
