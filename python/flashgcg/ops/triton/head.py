"""Products with the vocabulary: logits, their ranking, and losses."""

import torch
from torch import Tensor

from flashgcg.kernels.head import head_matmul_logsumexp, vocabulary_matmul
from flashgcg.ops import tiles
from flashgcg.ops.operands import Linear
from flashgcg.ops.triton.checks import expect, expect_head, require
from flashgcg.ops.triton.launcher import Launcher, blocks


class HeadOps(Launcher):
    def logits(self, x: Tensor, head: Linear) -> Tensor:
        return self._vocabulary_product("logits", x, head, 1.0, None, None)

    def ranked_logits(
        self, x: Tensor, head: Linear, scale: float, banned: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        require(0 < k <= len(head.weight), "k must be between 1 and the row's length")
        expect("banned", banned, (len(head.weight),), torch.bool, dense=True)
        winners = self._empty(len(x), blocks(len(head.weight), tiles.HEAT), dtype=torch.int64)
        flags = None if banned is None else banned.view(torch.uint8)
        values = self._vocabulary_product("ranked_logits", x, head, scale, flags, winners)
        return values, self._last_round(values, banned, winners, k)

    def _last_round(self, values: Tensor, banned: Tensor | None, winners: Tensor, k: int) -> Tensor:
        """`lowest_k`, reading only the heats with the k lowest winners."""
        heats = winners.topk(min(k, winners.shape[1]), largest=False).indices.sort().values
        tokens = (heats[..., None] * tiles.HEAT + torch.arange(tiles.HEAT, device=self.device)).flatten(1)
        listed = tokens.clamp(max=values.shape[1] - 1)
        out_of_race = tokens != listed if banned is None else (tokens != listed) | banned[listed]
        return tokens.gather(1, super().lowest_k(values.gather(1, listed), out_of_race, k))

    def _vocabulary_product(
        self, name: str, x: Tensor, head: Linear, scale: float, banned: Tensor | None, winners: Tensor | None
    ) -> Tensor:
        expect_head(x, head)
        (rows, width), vocabulary = x.shape, len(head.weight)
        out, tile = self._empty(rows, vocabulary, dtype=torch.float32), tiles.product(width, 64, x.dtype)
        grid = (blocks(rows, tile["ROWS"]), blocks(vocabulary, tile["TOKENS"]))
        arguments = (x, *head, banned, out, winners, x.stride(0), float(scale), rows, vocabulary)
        tile = tile | {"HEAT": tiles.HEAT}
        self._launch(name, vocabulary_matmul, grid, tile, *arguments, flops=2 * out.numel() * width)
        return out

    def head_losses(self, x: Tensor, head: Linear, targets: Tensor, softcap: float | None) -> Tensor:
        expect("targets", targets := targets.contiguous(), (len(x),), torch.int64)
        return self._head_losses(x[:, None], head, None, targets, softcap)[:, 0]

    def head_bounds(self, x: Tensor, head: Linear, tokens: Tensor, softcap: float | None) -> Tensor:
        expect("tokens", tokens := tokens.contiguous(), (x.shape[1], tokens.shape[1]), torch.int64)
        return self._head_losses(x, head, tokens, None, softcap)

    def _head_losses(
        self, x: Tensor, head: Linear, subsets: Tensor | None, targets: Tensor | None, softcap: float | None
    ) -> Tensor:
        expect_head(x, head)
        (rows, positions, width), vocabulary = x.shape, len(head.weight)
        columns, tile = (
            vocabulary if subsets is None else subsets.shape[1],
            tiles.product(width, 128, x.dtype),
        )
        grid = (blocks(rows, tile["ROWS"]), blocks(columns, tile["TOKENS"]), positions)
        sums = self._empty(rows, positions, grid[1], dtype=torch.float32)
        chosen = sums.new_full((rows, positions), torch.nan)  # stays so for a target that no tile holds
        self._launch(
            "head_losses",
            head_matmul_logsumexp,
            grid,
            tile,
            *(x, *head, subsets, targets, sums, chosen, x.stride(0), x.stride(1)),
            *(float(softcap) if softcap else None, rows, columns, vocabulary),
            flops=2 * x.numel() * columns,
        )
        return sums.logsumexp(2) - chosen
