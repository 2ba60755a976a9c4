"""Switches one of the engine's savings off, for the rest of the process."""

from collections.abc import Callable
from dataclasses import replace

import torch

from flashgcg.engine import Job
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.decoder.passes import Output, Pass


def _tune(**fields: bool) -> None:
    Tuning.for_device = staticmethod(lambda _: Tuning(**fields))


def _run_every_row() -> None:
    run = Decoder.run

    def on_every_row(decoder: Decoder, work: Pass) -> Output:
        output = run(decoder, replace(work, wanted=None))
        return output if work.wanted is None else output._replace(states=output.states[work.wanted])

    Decoder.run = on_every_row


def _keep_duplicates() -> None:
    Job.distinct = lambda _, candidates: (torch.arange(len(candidates)),) * 2


SWITCHES: dict[str, Callable[[], None]] = {
    "the shared suffix": lambda: _tune(share_suffix=False),
    "skipping rows in the last layer": _run_every_row,
    "dropping duplicates": _keep_duplicates,
    "the bound on the target": lambda: _tune(bound_target=False),
    "the bounds on head and target": lambda: _tune(bound_head=False),
}
