"""CUDA graphs: a capture runs nothing, and a replay reads the addresses that were captured."""

import weakref

import torch
from torch import Tensor

from pretend.machine import Pool, Stream, storage_of, tag_of

WORKSPACE_BYTES = 4096


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def _mapped(function, kind, value):
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: _mapped(function, kind, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, kind, each) for each in value)
    return value


class _Address:
    """What a graph keeps of a tensor: where it lay, and no reference to it."""

    def __init__(self, tensor):
        storage, self._tag = storage_of(tensor), tag_of(tensor)
        self._constant = None if self._tag else tensor.clone()  # the host's values are baked in
        self._storage, self._bytes = weakref.ref(storage), storage.nbytes()
        self._dtype, self._layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def read(self, pool, scratch):
        """A freed tensor's place is still there if it is in the graph's own `pool`."""
        if self._tag is None:
            return self._constant
        if (storage := self._storage()) is None:
            if self._tag.pool is not pool:
                raise RuntimeError(
                    f"CUDA error: a graph reads freed memory ({self._dtype}, {self._layout[1]})"
                )
            if self._tag not in scratch:
                scratch[self._tag] = torch.full([self._bytes], 255, dtype=torch.uint8).untyped_storage()
            storage = scratch[self._tag]
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class CUDAGraph:
    def __init__(self):
        self._machine, self._nodes, self._stream = Stream.machine, [], None
        self.pool, self.is_spoilt = None, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        machine, self._stream = self._machine, self._machine.current_stream()
        if not self._stream.cuda_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self.pool = Pool(self._stream.device.index)
        machine.pools.add(self.pool)
        machine.thread.capturing = self

    def capture_end(self):
        self._machine.thread.capturing = None
        if self.is_spoilt:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._machine.activity.captures += 1

    def add(self, name, function, arguments, options, outputs):
        """A replay will copy what `function` returns to `outputs`."""
        with self._machine.on_host():
            self._nodes.append((name, function, _mapped(_Address, Tensor, (arguments, options, outputs))))

    def replay(self):
        machine, scratch = self._machine, {}
        machine.launched("graph", self.pool.gpu)
        machine.activity.replays += 1
        with machine.on_host():
            for name, function, operands in self._nodes:
                arguments, options, outputs = _mapped(
                    lambda at: at.read(self.pool, scratch), _Address, operands
                )
                for output, value in zip(outputs, tensors_in(function(*arguments, **options)), strict=False):
                    output.copy_(value)
                machine.activity.ran[name] += 1

    def __del__(self):
        """In torch 2.13 this frees the cuBLAS workspaces of the stream that it was captured on."""
        if self._stream is None:
            return
        if capturing := self._machine.thread.capturing:  # as the garbage collector may
            capturing.is_spoilt = True
        for key in [key for key in self._machine.workspaces if key[1] == self._stream]:
            del self._machine.workspaces[key]


def use_blas(machine, gpu):
    """cuBLAS takes a workspace for each thread and stream at its first product, and a graph bakes that in."""
    key = machine.thread.blas_handle, machine.current_stream(gpu)
    if (workspace := machine.workspaces.get(key)) is None:
        with machine.on_host():
            workspace = machine.claim(torch.empty(WORKSPACE_BYTES, dtype=torch.uint8), gpu)
        machine.workspaces[key] = workspace
    if graph := machine.thread.capturing:
        graph.add("workspace", lambda _: None, (workspace,), {}, [])
