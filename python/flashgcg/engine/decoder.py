"""One decoder loop over packed rows, for every family and back end."""

import numpy as np
import torch
from torch import Tensor, nn

from flashgcg.engine.architectures import Architecture, Layer, Projection
from flashgcg.engine.tokens import token_losses
from flashgcg.ops.buffers import upload
from flashgcg.ops.operands import KeyValues, Linear, Plan, Rotation
from flashgcg.ops.reference import ReferenceOps, soft_cap

# Rows that reach the head at once: the kernels keep two floats for each row and 64 tokens.
_HEAD_ROWS = 512

Cache = list[KeyValues]  # one entry a layer


class Decoder:
    def __init__(self, architecture: Architecture, ops: ReferenceOps) -> None:
        self.architecture, self.ops = architecture, ops

    def new_cache(self, slots: int, *, every_layer: bool = True) -> Cache:
        """Rows that no later pass reads can use one layer's room for all layers."""
        model = self.architecture
        layers = len(model.layers)
        shape = (layers if every_layer else 1, 2, slots, model.key_width)
        cache = [KeyValues(*pair) for pair in torch.empty(shape, dtype=model.dtype, device=model.device)]
        return cache if every_layer else cache * layers

    def run(
        self, plan: Plan, wanted: Tensor, shared: Cache, own: Cache, rotations: dict[str | None, Rotation]
    ) -> Tensor:
        """Writes the rows' keys and values to `own`, and returns the final states of the `wanted` rows.

        `wanted` is on the host.
        """
        model, ops = self.architecture, self.ops
        last_plan, wanted = plan.select(wanted), upload(wanted, model.device)
        shares_tokens = wanted.is_cpu and ops.name != "triton"  # on a GPU, finding them would mean waiting
        residual = model.embedding(plan.tokens).float()
        update, update_norm = None, None
        for layer, layer_shared, layer_own in zip(model.layers, shared, own, strict=True):
            rotation, size = rotations[layer.rotation], layer.attention.head_size
            x = ops.add_norm(residual, update, update_norm, layer.attention_norm, model.dtype)
            is_last = layer is model.layers[-1]
            if is_last:  # other rows matter here only as keys and values
                keys, values = self._project(x, layer.key, layer.value)
                (queries,) = self._project(x.index_select(0, wanted), layer.query)
            elif layer is model.layers[0] and shares_tokens:
                queries, keys, values = self._project_distinct_tokens(x, plan.tokens, layer)
            else:
                queries, keys, values = self._project(x, layer.query, layer.key, layer.value)
            ops.rotary(keys, plan.positions, rotation, size, layer.key_norm)
            ops.scatter_rows(keys, plan.slots, layer_own.keys)
            ops.scatter_rows(values, plan.slots, layer_own.values)
            if is_last:
                residual, plan = residual.index_select(0, wanted), last_plan
            ops.rotary(queries, plan.positions, rotation, size, layer.query_norm)
            x = ops.attention(queries, layer_shared, layer_own, plan, layer.attention)
            (x,) = self._project(x, layer.output)
            x = ops.add_norm(residual, x, layer.output_norm, layer.mlp_norm, model.dtype)
            (update,) = self._project(self._gate(x, layer), layer.down)
            update_norm = layer.down_norm
        return ops.add_norm(residual, update, update_norm, model.final_norm, model.dtype)

    def logits(self, states: Tensor) -> Tensor:
        head = self.architecture.head
        logits = self.ops.logits(states, head) if isinstance(head, Linear) else head.module(states).float()
        return soft_cap(logits, self.architecture.final_softcap)

    def losses(self, states: Tensor, target: Tensor) -> Tensor:
        """Token losses [n, T] of final states [n, T, d]."""
        head, softcap = self.architecture.head, self.architecture.final_softcap
        if not isinstance(head, Linear):
            return torch.stack([token_losses(self.logits(rows), target) for rows in states])
        chunks = zip(
            states.flatten(0, 1).split(_HEAD_ROWS), target.repeat(len(states)).split(_HEAD_ROWS), strict=True
        )
        losses = [self.ops.head_losses(rows, head, tokens, softcap) for rows, tokens in chunks]
        return torch.cat(losses).view(len(states), -1)

    def _project_distinct_tokens(self, x: Tensor, tokens: Tensor, layer: Layer) -> list[Tensor]:
        """The first layer's input depends on the token alone, and a pass holds few distinct ones."""
        _, firsts, places = np.unique(tokens.numpy(), return_index=True, return_inverse=True)
        parts = self._project(x[torch.from_numpy(firsts)], layer.query, layer.key, layer.value)
        return [part.index_select(0, torch.from_numpy(places)) for part in parts]

    def _gate(self, x: Tensor, layer: Layer) -> Tensor:
        activation = self.architecture.activation
        if isinstance(layer.gate, Linear) and isinstance(layer.up, Linear):
            return self.ops.gated_linear(x, layer.gate, layer.up, activation)
        gate, up = self._project(x, layer.gate, layer.up)
        return self.ops.gated_activation(gate, up, activation)

    def _project(self, x: Tensor, *projections: Projection) -> list[Tensor]:
        called: dict[nn.Module, Tensor] = {}  # a fused module runs once for all of its parts
        outputs = []
        for projection in projections:
            if isinstance(projection, Linear):
                outputs.append(self.ops.linear(x, projection))
                continue
            if projection.module not in called:
                called[projection.module] = projection.module(x[None])[0].to(x.dtype).contiguous()
            outputs.append(called[projection.module][:, projection.columns])
        return outputs
