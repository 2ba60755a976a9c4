"""Replays a pass of fixed shape as a CUDA graph: one launch for the host in place of several hundred."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from flashgcg.errors import BackendError, first_line
from flashgcg.flops.counting import account, flop_phase, recorder, self_reported, tallying
from flashgcg.models.memory import available_bytes, is_out_of_memory

T = TypeVar("T")
OnFailure = Callable[[str], None]  # is told why a graph was given up

# Capturing costs about as much as three plain calls, so work that comes back less often never pays for it.
_PLAIN_CALLS = 3
# Replays are checked until every input has changed since the capture, but some inputs never do.
_MAX_CHECKS = 4
_ALLOWED_ROUNDINGS = 8  # a replay runs the same kernels, but cuBLAS may choose others while it is captured

_capturing = threading.Lock()  # all graphs of a device are captured on one stream


class Graph:
    """Runs `work` plainly at first. Once it has come back a few times, captures it and replays it.

    A graph that cannot be captured, or whose replay is wrong, calls `on_failure` and runs plainly for good.
    """

    def __init__(
        self,
        device: torch.device,
        enabled: bool = True,
        *,
        books: bool = True,
        on_failure: OnFailure,
    ) -> None:
        """Without `books`, the caller enters each replay in the ledger, as it must if their FLOPs differ."""
        self._books, self._on_failure = books, on_failure
        self._device, self._enabled = device, enabled and device.type == "cuda"
        self._reads: list[weakref.ref[object]] = []
        self._shapes: list[torch.Size] = []
        self._calls = 0
        self._capture: _Capture | None = None

    @property
    def is_captured(self) -> bool:
        return self._capture is not None

    @property
    def held_bytes(self) -> int:
        """The GPU memory that the graph keeps between calls, its result included."""
        return self._capture.held_bytes if self._capture else 0

    def release(self) -> None:
        """Frees the graph's memory. It is captured again if the work keeps coming back."""
        self._capture, self._calls = None, 0

    def run(self, reads: Sequence[object], work: Callable[..., T], *inputs: Tensor) -> T:
        """`work(*inputs)`, which must not wait for the device, and must give the same when it is run twice.

        `reads` are the objects that hold its other tensors: with others, or other shapes, it starts anew.
        Every replay overwrites the same result.
        """
        if not self._enabled or recorder().watcher:  # an audit marks each launch
            return work(*inputs)
        shapes = [each.shape for each in inputs]
        if shapes != self._shapes or [id(each()) for each in self._reads] != list(map(id, reads)):
            self.release()
            self._reads, self._shapes = [weakref.ref(each) for each in reads], shapes
        self._calls += 1
        if self._capture is None:
            result = work(*inputs)
            if self._calls > _PLAIN_CALLS:
                with self._giving_up_on_errors():
                    self._capture = _Capture(self._device, work, inputs)
            return result
        if not self._capture.is_trusted:
            return self._checked_replay(self._capture, work, inputs)
        return self._replay(self._capture, inputs)  # type: ignore[no-any-return]

    def _replay(self, capture: "_Capture", inputs: Sequence[Tensor]) -> Any:
        capture.replay(inputs)
        if self._books:
            capture.launches.book([account()])
        return capture.result

    def _checked_replay(self, capture: "_Capture", work: Callable[..., T], inputs: Sequence[Tensor]) -> T:
        """On new inputs, since a graph that ignores one is still right for those that it was captured with.

        The plain pass goes second, so that it overwrites what a bad replay has written to the caches.
        """
        with self._giving_up_on_errors(), flop_phase("self-check"), self_reported():
            changed = capture.differences(inputs)
            self._replay(capture, inputs)
        plain = work(*inputs)
        if self._capture:
            with self._giving_up_on_errors(), self_reported():
                capture.check(plain, changed)
        result: T = capture.result if self._capture else plain
        return result

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        """A lack of memory is no fault of the graph's, and plain launches may still fit."""
        try:
            yield
        except Exception as error:
            self._capture, self._enabled = None, False
            if not is_out_of_memory(error):
                self._on_failure(first_line(error))


class _Capture:
    """A captured graph, with the tensors that it reads its inputs from and writes its result to."""

    def __init__(self, device: torch.device, work: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        # The allocator frees nothing while it captures, not even the memory of graphs that are gone.
        free, reusable = available_bytes(device)
        if reusable > free:
            torch.cuda.empty_cache()
        self._graph, self._inputs = torch.cuda.CUDAGraph(), [each.clone() for each in inputs]
        self._unchanged, self._checks = set(range(len(inputs))), 0
        with _ready_to_capture(device), tallying() as self.launches, self_reported():
            before = torch.cuda.memory_reserved(device)
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.result = work(*self._inputs)
            finally:
                self._graph.capture_end()
            pool = max(0, torch.cuda.memory_reserved(device) - before)
        self.held_bytes = pool + sum(each.nbytes for each in self._inputs)

    @property
    def is_trusted(self) -> bool:
        return self._checks >= _MAX_CHECKS or (self._checks > 0 and not self._unchanged)

    def differences(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """For each input, whether it differs from the latest replay's."""
        return [(fixed != new).any() for fixed, new in zip(self._inputs, inputs, strict=True)]

    def replay(self, inputs: Sequence[Tensor]) -> None:
        for fixed, new in zip(self._inputs, inputs, strict=True):
            fixed.copy_(new)
        self._graph.replay()

    def check(self, plain: Any, changed: list[Tensor]) -> None:
        """Compares every tensor of the latest replay's result with the plain pass's, in one wait."""
        expected = _tensors_in(plain)
        allowed = _ALLOWED_ROUNDINGS * max(torch.finfo(each.dtype).eps for each in expected)
        wrong = [_differ(*pair, allowed) for pair in zip(_tensors_in(self.result), expected, strict=True)]
        is_wrong, *has_changed = torch.stack([torch.stack(wrong).any(), *changed]).tolist()
        if is_wrong:
            raise BackendError("its replay differs from the plain pass")
        self._unchanged -= {number for number, flag in enumerate(has_changed) if flag}
        self._checks += 1


def _differ(found: Tensor, expected: Tensor, allowed: float) -> Tensor:
    found, expected = found.float().nan_to_num(0, 0, 0), expected.float().nan_to_num(0, 0, 0)
    differ: Tensor = (found - expected).norm() > allowed * expected.norm()
    return differ


def _tensors_in(value: Any) -> list[Tensor]:
    """Those of floating point, in tuples, lists, dicts and dataclasses."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, dict):
        value = list(value.values())
    return [each for part in value for each in _tensors_in(part)] if isinstance(value, tuple | list) else []


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _ready_to_capture(device: torch.device) -> Iterator[None]:
    """`torch.cuda.graph` would also collect garbage and empty the cache, at 100 ms or more.

    A graph bakes in the address of its stream's cuBLAS workspace, and destroying any graph of that stream
    frees the workspace. Clearing the workspaces before and after, as torch.compile does, puts one in each
    graph's own memory. The garbage collector is held off, since destroying a graph spoils a running capture.
    """
    with _capturing, torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        collects = gc.isenabled()
        gc.disable()
        torch.cuda.current_blas_handle()  # creating one is not allowed during a capture
        torch._C._cuda_clearCublasWorkspaces()
        try:
            yield
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if collects:
                gc.enable()
