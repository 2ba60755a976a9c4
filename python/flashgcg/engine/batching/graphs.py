"""Replays a pass of fixed shape as a CUDA graph: one launch for the host in place of several hundred."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from flashgcg.errors import BackendError, FallbackWarning, first_line
from flashgcg.flops.counting import account, flop_phase, recorder, self_reported, tallying
from flashgcg.flops.tally import Tally
from flashgcg.models.memory import available_bytes, is_out_of_memory

T = TypeVar("T", bound=tuple[Any, ...])

# Capturing costs about as much as three plain calls, so work that comes back less often never pays for it.
_PLAIN_CALLS = 3


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class Graph:
    """Runs `work` plainly at first. Once it has come back a few times, captures it and replays it."""

    def __init__(self, device: torch.device, enabled: bool = True, *, books: bool = True) -> None:
        """Without `books`, the caller enters each replay in the ledger, as it must if their FLOPs differ."""
        self._books = books
        self._device, self._enabled = device, enabled and device.type == "cuda"
        self._forget([], [])

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def run(self, reads: Sequence[object], work: Callable[..., T], *inputs: Tensor) -> T:
        """`work(*inputs)`, which must not wait for the device, and must give the same when it is run twice.

        `reads` are the objects that hold its other tensors: with others, or other shapes, it starts anew. The
        result begins with a tensor, which checks the first replay. Every replay overwrites the same result.
        """
        if not self._enabled or recorder().watcher:  # an audit marks each launch
            return work(*inputs)
        shapes = [each.shape for each in inputs]
        if shapes != self._shapes or list(map(id, reads)) != list(map(id, self._reads)):
            self._forget(reads, shapes)
        self._calls += 1
        if self._calls <= _PLAIN_CALLS:
            return work(*inputs)
        if self._graph is None:
            return self._capture(work, inputs)
        for fixed, new in zip(self._inputs, inputs, strict=True):
            fixed.copy_(new)
        self._replay()
        result: T = self._result
        return result

    def _forget(self, reads: Sequence[object], shapes: list[torch.Size]) -> None:
        self._reads, self._shapes, self._calls = reads, shapes, 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._result: Any = None
        self._tally = Tally()

    def _replay(self) -> None:
        assert self._graph is not None
        self._graph.replay()
        if self._books:
            self._tally.book([account()])

    def _capture(self, work: Callable[..., T], inputs: Sequence[Tensor]) -> T:
        plain = work(*inputs)
        try:
            self._inputs = [each.clone() for each in inputs]
            result = self._result = self._record(work)
            with flop_phase("self-check"):
                self._replay()
            spread = plain[0].float().nan_to_num(0, 0, 0).norm()
            error = (result[0].float().nan_to_num(0, 0, 0) - plain[0].float().nan_to_num(0, 0, 0)).norm()
            if error > 8 * torch.finfo(plain[0].dtype).eps * spread:
                raise BackendError("its replay differs from the plain pass")
        except Exception as error:
            self._forget([], [])
            self._enabled = False
            if not is_out_of_memory(error):
                message = f"A CUDA graph cannot run here: {first_line(error)}. Launching each kernel instead."
                warnings.warn(message, FallbackWarning, stacklevel=2)
            with flop_phase("self-check"):  # a bad replay may have written to the caches
                return work(*inputs)
        return result

    def _record(self, work: Callable[..., T]) -> T:
        """`torch.cuda.graph` would also collect garbage and empty the cache, at 100 ms or more."""
        device, graph = self._device, torch.cuda.CUDAGraph()
        # The allocator frees nothing while it captures, not even the memory of graphs that are gone.
        free, reusable = available_bytes(device)
        if reusable > free:
            torch.cuda.empty_cache()
        with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
            torch.cuda.current_blas_handle()  # its workspace must not come from the graph's own memory
            with tallying() as tally, self_reported():
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    result = work(*self._inputs)
                finally:
                    graph.capture_end()
        self._graph, self._tally = graph, tally
        return result
