"""Makes compiled functions run as written on a thread that counts.

Generated kernels would pass the ledger unseen, and torch never again compiles a function that it first meets
under a dispatch mode. torch has one stance for the process, so ours answers for each thread.
"""

from importlib import import_module
from typing import Any

from flashgcg.flops.patches import WhileOpen
from flashgcg.flops.recorder import recorder, this_thread


class _Stance:
    def __init__(self, usual: Any) -> None:
        self.usual = usual

    @property
    def stance(self) -> Any:
        ledgers = this_thread.recorder.ledgers  # torch asks four times for each operator that we see
        is_counting = (ledgers and ledgers[-1]._is_open) or recorder().is_counting
        return "force_eager" if is_counting else self.usual.stance

    def __getattr__(self, name: str) -> Any:
        return getattr(self.usual, name)


class _Uncompiled(WhileOpen):
    def _apply(self) -> None:
        self._names = vars(import_module("torch._dynamo.eval_frame"))
        self._names["_stance"] = _Stance(self._names["_stance"])

    def _undo(self) -> None:
        if isinstance(ours := self._names["_stance"], _Stance):  # unless the program has set another
            self._names["_stance"] = ours.usual


uncompiled = _Uncompiled()
