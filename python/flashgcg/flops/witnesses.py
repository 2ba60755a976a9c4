"""Independent accounts of what ran. They know the libraries' own logs, and nothing of the ledger."""

import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from math import prod
from typing import Any, NamedTuple, Protocol

import torch

from flashgcg.errors import InputError


class Sighting(NamedTuple):
    name: str
    is_product: bool
    flops: int | None  # None where the witness gives no sizes


class Witness(Protocol):
    """A span is the time between two marks. They are numbered from 0."""

    name: str

    def watching(self) -> Any: ...
    def mark(self) -> None: ...
    def sightings(self) -> Iterable[tuple[int, Sighting]]: ...


_MKL_CALL = re.compile(r"MKL_VERBOSE (\w+)\(([^)]*)\)")
_ONEDNN_CALL = re.compile(r"(?:onednn|dnnl)_verbose,.*?\bexec,cpu,(\w+),.*,([^,]+),[^,]+$")


def _mkl_sighting(routine: str, arguments: list[str]) -> Sighting:
    """Level 3 and 2 routines start with transposes, then sizes. Batched ones log only pointers."""
    sizes = [int(argument) for argument in arguments if argument.isdigit()]
    dimensions = next((n for kind, n in (("GEMM", 3), ("GEMV", 2), ("DOT", 1)) if kind in routine), 0)
    if not dimensions:
        return Sighting(f"MKL {routine}", not re.search("COPY|SCAL|AXPY|SWAP|NRM2|PACK", routine), None)
    sized = "BATCH" not in routine and len(sizes) >= dimensions
    return Sighting(f"MKL {routine}", True, 2 * prod(sizes[:dimensions]) if sized else None)


def _onednn_sighting(primitive: str, problem: str) -> Sighting:
    name = f"oneDNN {primitive}"
    if primitive == "matmul":
        left, right = ([int(size) for size in operand.split("x")] for operand in problem.split(":")[:2])
        return Sighting(name, True, 2 * prod(map(max, left[:-2], right[:-2])) * prod(left[-2:]) * right[-1])
    if primitive not in ("inner_product", "convolution"):
        return Sighting(name, primitive in ("deconvolution", "rnn"), None)
    sizes = {key: int(size) for key, size in re.findall(r"([a-z]+)(\d+)", problem)}
    spatial = ("od", "oh", "ow", "kd", "kh", "kw") if primitive == "convolution" else ("id", "ih", "iw")
    work = prod(sizes.get(key, 1) for key in ("mb", "ic", "oc", *spatial))
    return Sighting(name, True, 2 * work // sizes.get("g", 1))


def read_blas_line(line: str) -> Sighting | None:
    if call := _MKL_CALL.match(line):
        return _mkl_sighting(call[1], call[2].split(","))
    if call := _ONEDNN_CALL.match(line):
        return _onednn_sighting(call[1], call[2])
    return None


class BlasLogs:
    """MKL's and oneDNN's call logs. They go to the process's standard output, which this borrows."""

    name = "the call logs of MKL and oneDNN"
    _MARK = b"flashgcg mark\n"

    def __init__(self) -> None:
        backends = (torch.backends.mkl, torch.backends.mkldnn)
        self._logging = [backend for backend in backends if backend.is_available()]
        if not self._logging:
            raise InputError(
                "This torch has neither MKL nor oneDNN, so there is no log to audit. Drop --audit."
            )
        self._flush = ctypes.CDLL(None).fflush
        self._seen: list[tuple[int, Sighting]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        sys.stdout.flush()
        self._flush(None)
        with tempfile.TemporaryFile() as log:
            with ExitStack() as stack:
                original = os.dup(1)
                stack.callback(os.close, original)
                stack.callback(os.dup2, original, 1)
                stack.callback(self._flush, None)
                os.dup2(log.fileno(), 1)
                for backend in self._logging:
                    stack.enter_context(backend.verbose(1))
                yield
            log.seek(0)
            span = 0
            for line in log:
                if line.endswith(self._MARK):
                    span += 1
                elif sighting := read_blas_line(line.decode(errors="replace").strip()):
                    self._seen.append((span, sighting))

    def mark(self) -> None:
        self._flush(None)
        os.write(1, self._MARK)

    def sightings(self) -> Iterable[tuple[int, Sighting]]:
        return self._seen


_SPAN = "flashgcg span "
_PRODUCT_KERNEL = re.compile(
    r"gemm|gemv|nvjet|xmma|cutlass|fmha|flash_(fwd|bwd)|sdpa|conv(?!ert)|matmul", re.I
)
# Copies, torch's own kernels, which our passes run unwatched, and our CUDA extension's.
_HARMLESS_KERNEL = re.compile(r"^Mem(cpy|set)|at::native::|softmax_warp_|at_cuda_detail::cub::|flashgcg::")


def kernels_by_span(events: Iterable[Any]) -> Iterator[tuple[int, Sighting]]:
    """The device kernels of a profile. Those that no span launched get span 0, which no launch owns."""
    unclaimed: dict[str, int] = {}
    for event in events:
        if event.device_type != torch._C._autograd.DeviceType.CPU:
            if not event.name.startswith(_SPAN):
                unclaimed[event.name] = unclaimed.get(event.name, 0) + 1
            continue
        owner = event
        while owner is not None and not owner.name.startswith(_SPAN):
            owner = owner.cpu_parent
        for kernel in event.kernels if owner is not None else ():
            if not kernel.name.startswith(_SPAN):
                unclaimed[kernel.name] = unclaimed.get(kernel.name, 0) - 1
                yield int(owner.name.removeprefix(_SPAN)), _kernel_sighting(kernel.name)
    for name, launches in unclaimed.items():
        # Nothing vouches for these, so any but those known to be harmless could be a product.
        is_product = bool(_PRODUCT_KERNEL.search(name)) or not _HARMLESS_KERNEL.search(name)
        yield from [(0, Sighting(name, is_product, None))] * launches


def _kernel_sighting(name: str) -> Sighting:
    return Sighting(name, bool(_PRODUCT_KERNEL.search(name)), None)


class KernelList:
    """torch.profiler's list of device kernels. It has their names and no sizes."""

    name = "torch.profiler's kernel list"

    def __init__(self) -> None:
        self._profile = torch.profiler.profile()
        self._spans = count(1)
        self._open: Any = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._profile:
            yield
            if torch.cuda.is_available():
                torch.cuda.synchronize()

    def mark(self) -> None:
        """Odd spans hold one launch each, so each opens and closes on one thread. Even ones stay unnamed."""
        span = next(self._spans)
        if span % 2:
            self._open = torch._C._profiler._RecordFunctionFast(f"{_SPAN}{span}")
            self._open.__enter__()
        else:
            self._open.__exit__(None, None, None)

    def sightings(self) -> Iterable[tuple[int, Sighting]]:
        return kernels_by_span(self._profile.events() or ())
