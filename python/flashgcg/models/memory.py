"""Telling a lack of memory from other errors, and how much a GPU has left."""

import torch

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cublas_status_alloc_failed",
    "allocation_failed",
    "cudnn_status_alloc_failed",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    text = str(error).lower()
    return isinstance(error, RuntimeError) and any(sign in text for sign in _OUT_OF_MEMORY)


def available_bytes(gpu: torch.device) -> tuple[int, int]:
    """Those that the driver has free, and those that torch's allocator holds and could reuse."""
    return torch.cuda.mem_get_info(gpu)[0], torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
