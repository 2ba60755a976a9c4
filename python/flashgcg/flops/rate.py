"""What the machine's matrix products can do."""

import time
from statistics import median

import torch

_REPEATS = 9


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of torch's product on warm square matrices, grown until one takes 20 ms."""
    generator = torch.Generator().manual_seed(0)
    for size in (256, 512, 1024, 2048, 4096, 8192):
        x = torch.randn(size, size, generator=generator).to(device, dtype)
        out, seconds = torch.empty_like(x), []
        for _ in range(_REPEATS):
            began = time.perf_counter()
            torch.mm(x, x.T, out=out)[0, 0].item()  # reading a value waits for the device
            seconds.append(time.perf_counter() - began)
        if min(seconds) > 0.02:
            break
    return 2 * size**3 / median(seconds)
