"""What every command does before it loads a model."""

from flashgcg.report.terminal import base as terminal


def begin_loading(name: str) -> None:
    """Says so, since the imports take seconds, and keeps transformers' chatter out of our progress."""
    terminal.note(f"Loading {name}")
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
