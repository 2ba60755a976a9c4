"""Selection and candidates on the CUDA extension. Importing this fails when that was not built.

On CPU tensors the extension runs the same kernel bodies on the host.
"""

from typing import Any

import torch
from torch import Tensor

from flashgcg.flops.counting import launch
from flashgcg.ops import _cuda, tiles
from flashgcg.ops.buffers import as_matrix, upload
from flashgcg.ops.operands import PLAN_LINES, Plan, kernel_kind
from flashgcg.ops.triton import TritonOps

_HOST = (-1, 0)


class CudaOps(TritonOps):
    def _call(self, kernel: str, *arguments: Any) -> None:
        plain = [as_matrix(each, self.device) if isinstance(each, Tensor) else each for each in arguments]
        function = getattr(_cuda, kernel)

        def run() -> None:
            if self.device.type != "cuda":
                function(_HOST, *plain)
                return
            with torch.cuda.device(self.device):
                function((self.device.index, torch.cuda.current_stream(self.device).cuda_stream), *plain)

        launch(f"cuda::{kernel}", kernel_kind(kernel), arguments, run)

    def lowest_k(self, values: Tensor, banned: Tensor | None, k: int) -> Tensor:
        return self._last_round(values, banned, None, k)

    def _last_round(self, values: Tensor, banned: Tensor | None, winners: Tensor | None, k: int) -> Tensor:
        out = self._empty(len(values), k, dtype=torch.int64)
        scratch = self._empty(len(values), 2 * k, dtype=torch.int64)
        self._call("lowest_k", values, banned, winners, tiles.HEAT, scratch, out)
        return out

    def draw_candidates(self, base: Tensor, top: Tensor, width: int, seed: int, step: int) -> Tensor:
        out = self._empty(width, len(base), dtype=torch.int64)
        self._call("draw_candidates", base, top, seed, step, out)
        return out

    def first_occurrences(self, candidates: Tensor) -> Tensor:
        hashes, out = (self._empty(len(candidates), dtype=torch.int64) for _ in range(2))
        self._call("hash_rows", candidates, hashes)
        self._call("first_occurrences", candidates, hashes, out)
        return out

    def _pack(self, tokens: Tensor, spans: Tensor, origin: int, rows: int) -> Plan:
        lines = self._empty(PLAN_LINES, rows, dtype=torch.int64)
        self._call("pack_rows", tokens, upload(spans, self.device), origin, lines)
        return Plan(lines)
