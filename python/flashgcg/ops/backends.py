"""Which operations can serve a device and dtype."""

import torch

from flashgcg.errors import BackendError, first_line
from flashgcg.ops.reference import ReferenceOps

_NATIVE_DTYPES = (torch.float32, torch.bfloat16)


def backends_for(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The packed back ends that are meant to work there, fastest first."""
    if device.type == "cpu" and dtype in _NATIVE_DTYPES:
        return ["native", "reference"]
    return ["reference"]


def load_ops(backend: str, device: torch.device, dtype: torch.dtype) -> ReferenceOps:
    if backend == "reference":
        return ReferenceOps()
    if backend not in backends_for(device, dtype):
        raise BackendError(f"it runs float32 and bfloat16 on the CPU, and the model is {dtype} on {device}")
    try:
        from flashgcg.ops.native import NativeOps
    except ImportError as error:
        raise BackendError(f"the C++ extension did not load ({first_line(error)})") from error
    return NativeOps()
