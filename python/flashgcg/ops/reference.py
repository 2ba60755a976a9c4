"""Every operation in plain torch. These are the definitions that the other back ends are tested against."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from flashgcg.ops.buffers import upload
from flashgcg.ops.operands import Activation, Attention, KeyValues, Linear, Norm, Plan, Rotation

# With 1,024 rows, a tile of float32 logits takes 16 MB whatever the vocabulary's size.
VOCABULARY_TILE = 4096


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.float()
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _logits(x: Tensor, head: Linear, tokens: slice | Tensor) -> Tensor:
    bias = None if head.bias is None else head.bias[tokens].float()
    return F.linear(x.float(), head.weight[tokens].float(), bias)


def _tiles(head: Linear) -> list[slice]:
    return [slice(at, at + VOCABULARY_TILE) for at in range(0, len(head.weight), VOCABULARY_TILE)]


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class ReferenceOps:
    """Activations are [rows, features] in the model's dtype. Sums, softmax and losses are float32."""

    name = "reference"

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return F.linear(x, linear.weight, linear.bias)

    def gated_activation(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        gate = gate.float()
        gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
        return (gate * up).to(up.dtype)

    def gated_linear(self, x: Tensor, gate: Linear, up: Linear, activation: Activation) -> Tensor:
        return self.gated_activation(self.linear(x, gate), self.linear(x, up), activation)

    def add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        update_norm: Norm | None,
        norm: Norm,
        dtype: torch.dtype,
    ) -> Tensor:
        """Adds `update_norm(update)` to the float32 `residual` in place, and returns `norm(residual)`."""
        if update is not None:
            residual += _normalise(update, update_norm)
        return _normalise(residual, norm).to(dtype)

    def rotary(
        self, x: Tensor, positions: Tensor, rotation: Rotation, head_size: int, norm: Norm | None
    ) -> None:
        """Normalises each head if `norm` is given, then rotates its leading dimensions, in place."""
        heads = _normalise(x.unflatten(1, (-1, head_size)), norm)
        cos, sin = rotation.cos[positions, None], rotation.sin[positions, None]
        half = cos.shape[-1]
        first, second, rest = heads.split([half, half, head_size - 2 * half], -1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).flatten(1))

    def scatter_rows(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        out.index_copy_(0, slots, x)

    def attention(
        self, queries: Tensor, shared: KeyValues, own: KeyValues, plan: Plan, attention: Attention
    ) -> Tensor:
        """Each row over the keys that `plan` gives it. What it does not see may hold anything, NaN too."""
        size, device = attention.head_size, queries.device
        out = torch.empty(queries.shape, dtype=queries.dtype, device=device)
        for block in plan.blocks:
            keys, values = (
                torch.cat([from_shared[block.shared], from_own[block.own]]).float().unflatten(1, (-1, size))
                for from_shared, from_own in zip(shared, own, strict=True)
            )
            # A zero weight does not cancel a NaN value. Moved to its key, only rows that see it get it.
            finite = values.isfinite().all(-1, keepdim=True)
            keys, values = keys.where(finite, torch.nan), values.where(finite, 0.0)

            _, position, shared_keys, first_slot, slot = plan.lines[:, block.rows, None]
            shared_at = torch.arange(block.shared.stop, device=device)
            own_at = torch.arange(block.own.start, block.own.stop, device=device)
            visible = torch.cat([shared_at < shared_keys, (first_slot <= own_at) & (own_at <= slot)], 1)
            if attention.window:
                visible &= torch.cat([position - shared_at, slot - own_at], 1) < attention.window

            grouped = queries[block.rows].float().unflatten(1, (keys.shape[1], -1, size))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * attention.scale
            weights = soft_cap(scores, attention.softcap).where(visible, -torch.inf).softmax(-1)
            out[block.rows] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
        return out

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        """`linear` for a few rows and a whole vocabulary, not rounded to the model's dtype."""
        return torch.cat([_logits(x, head, tile) for tile in _tiles(head)], 1)

    def ranked_logits(
        self, x: Tensor, head: Linear, scale: float, banned: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        """`logits` times `scale`, and their `lowest_k`."""
        values = self.logits(x, head).mul_(scale)
        return values, self.lowest_k(values, banned, k)

    def head_losses(self, x: Tensor, head: Linear, targets: Tensor, softcap: float | None) -> Tensor:
        """The cross-entropy of `targets` [rows] under the head, without storing the logits."""
        total = torch.full((len(x),), -torch.inf, device=x.device)
        chosen = torch.zeros(len(x), device=x.device)
        for tile in _tiles(head):
            logits = soft_cap(_logits(x, head, tile), softcap)
            total = torch.logaddexp(total, logits.logsumexp(1))
            column = (targets - tile.start).clamp(0, logits.shape[1] - 1)
            chosen = logits.gather(1, column[:, None])[:, 0].where(column + tile.start == targets, chosen)
        return total - chosen

    def head_bounds(self, x: Tensor, head: Linear, tokens: Tensor, softcap: float | None) -> Tensor:
        """Lower bounds [n, T] on the losses of x [n, T, d]: position t sums over `tokens[t]` alone.

        `tokens` is [T, k], distinct within a position, with that position's target first.
        """
        bounds = []
        for position, subset in enumerate(tokens):
            logits = soft_cap(_logits(x[:, position], head, subset), softcap)
            bounds.append(logits.logsumexp(1) - logits[:, 0])
        return torch.stack(bounds, 1)

    def lowest_k(self, values: Tensor, banned: Tensor | None, k: int) -> Tensor:
        """Indices of each float32 row's k lowest: numbers, then NaN, then banned; ties by lowest index."""
        bits = (values + 0.0).view(torch.int32).long()
        order = torch.where(bits < 0, -1 - (bits & 0x7FFFFFFF), bits).masked_fill(values.isnan(), 2**31 - 2)
        if banned is not None:
            order = order.masked_fill(banned, 2**31 - 1)
        keys = order * 2**32 + torch.arange(values.shape[1], device=values.device)
        if keys.is_mps:  # not trusted to order 64-bit integers exactly
            keys = keys.cpu()
        return keys.topk(k, largest=False).indices.to(values.device)

    def draw_candidates(self, base: Tensor, top: Tensor, width: int, seed: int, step: int) -> Tensor:
        """`width` copies of base [S], each with one uniform position set to a uniform token of top [S, k]."""
        key = _mix(_mix(np.array([seed], np.uint64)) ^ np.uint64(step))
        bits = _mix(key ^ np.arange(width, dtype=np.uint64))
        halves = np.stack([bits >> np.uint64(32), bits & np.uint64(0xFFFFFFFF)])
        draws = (halves * np.array(top.shape, np.uint64)[:, None]) >> np.uint64(32)
        positions, ranks = torch.from_numpy(draws.astype(np.int64)).to(base.device)
        return base.repeat(width, 1).scatter_(1, positions[:, None], top[positions, ranks][:, None])

    def first_occurrences(self, candidates: Tensor) -> Tensor:
        """For each row, the index of the first row that equals it."""
        seen: dict[tuple[int, ...], int] = {}
        firsts = [seen.setdefault(tuple(row), index) for index, row in enumerate(candidates.tolist())]
        return torch.tensor(firsts, dtype=torch.int64, device=candidates.device)

    def pack_rows(self, tokens: Tensor, spans: Tensor, origin: int, rows: int) -> Plan:
        """The plan that runs each span of tokens [candidates, length].

        `spans` [n, 6] is on the host, as Span in csrc/core/candidates.h. Offset 0 is at position `origin`.
        """
        spans = upload(spans, tokens.device)
        each_row = spans.repeat_interleave(spans[:, 3] - spans[:, 2], 0, output_size=rows)
        candidate, split, begin, _, first_slot, first_row = each_row.T
        offset = begin + torch.arange(rows, device=tokens.device) - first_row
        slot = first_slot + offset - split
        return Plan(
            torch.stack([tokens[candidate, offset], origin + offset, origin + split, first_slot, slot])
        )
