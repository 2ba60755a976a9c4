"""One decoder loop over packed rows, for every family and back end."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from flashgcg.engine.architectures import Architecture, Layer
from flashgcg.engine.cache import Cache
from flashgcg.engine.passes import LayerTrace, Output, Pass, Trace, TracedRows
from flashgcg.engine.projections import project
from flashgcg.engine.schedule import Ints, starts
from flashgcg.engine.tokens import token_losses
from flashgcg.flops.counting import divide, watched
from flashgcg.ops.buffers import upload
from flashgcg.ops.operands import KeyValues, Linear, Plan, Turn
from flashgcg.ops.reference import ReferenceOps, soft_cap

# Rows that reach the head at once: the kernels keep two floats for each row and 64 tokens.
_HEAD_ROWS = 512


def divide_by(sizes: tuple[int, ...] | None, work: Callable[[int | None], Ints], window: int | None) -> None:
    """Divides the next launches among the searches that share a pass, by the `work` of each one's items."""
    if sizes:
        totals = np.append(0, np.cumsum(work(window)))
        divide(tuple(np.diff(totals[np.append(starts(np.array(sizes)), -1)]).tolist()))


class Decoder:
    def __init__(self, architecture: Architecture, ops: ReferenceOps) -> None:
        self.architecture, self.ops = architecture, ops

    def run(self, work: Pass) -> Output:
        return _Forward(self.architecture, self.ops, work).run()

    def logits(self, states: Tensor) -> Tensor:
        head = self.architecture.head
        if isinstance(head, Linear):
            return soft_cap(self.ops.logits(states, head), self.architecture.final_softcap)
        with watched():
            return soft_cap(head.module(states).float(), self.architecture.final_softcap)

    def losses(self, states: Tensor, target: Tensor) -> Tensor:
        """Token losses [n, T] of final states [n, T, d]."""
        return self.row_losses(states.flatten(0, 1), target.repeat(len(states))).view(len(states), -1)

    def row_losses(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The cross-entropy of one token for each of the final states [rows, d]."""
        head, softcap = self.architecture.head, self.architecture.final_softcap
        if not isinstance(head, Linear):  # its logits are stored, so it gets fewer rows
            chunks = zip(states.split(_HEAD_ROWS // 16), tokens.split(_HEAD_ROWS // 16), strict=True)
            return torch.cat([token_losses(self.logits(rows), ids) for rows, ids in chunks])
        chunks = zip(states.split(_HEAD_ROWS), tokens.split(_HEAD_ROWS), strict=True)
        return torch.cat([self.ops.head_losses(rows, head, ids, softcap) for rows, ids in chunks])


class _Forward:
    """One pass. The plan, the table rows and the residual shrink to the wanted rows in the last layer."""

    def __init__(self, model: Architecture, ops: ReferenceOps, work: Pass) -> None:
        self._model, self._ops, self._work, self._plan = model, ops, work, work.plan
        self._table_rows = work.plan.positions if work.table_rows is None else work.table_rows
        self._own = work.own or Cache.empty(model, len(work.plan), every_layer=False)
        self._traces: list[LayerTrace] = []
        self._changes: Tensor | None = None
        divide(work.plan.sizes)
        with watched(not model.plain_embedding):
            self._residual: Tensor = model.embedding(work.plan.tokens).float()

    def run(self) -> Output:
        model, ops = self._model, self._ops
        update, update_norm = None, None
        for number, layer in enumerate(model.layers):
            x = ops.add_norm(self._residual, update, update_norm, layer.attention_norm, model.dtype)
            if (update := self._layer(number, layer, x)) is None:
                return Output(x[:0], self._summed_changes())
            update_norm = layer.down_norm
        states = ops.add_norm(self._residual, update, update_norm, model.final_norm, model.dtype)
        trace = TracedRows(Trace(self._traces, self._residual), slice(0, len(states)))
        return Output(states, self._summed_changes(), trace if self._work.traced else None)

    def _layer(self, number: int, layer: Layer, x: Tensor) -> Tensor | None:
        """The MLP's update to the residual. None where the last layer has no wanted row."""
        model, ops, work = self._model, self._ops, self._work
        shared, own = work.shared.layer(number), self._own.layer(number)
        narrows = number == len(model.layers) - 1 and work.wanted is not None
        attention_residual = self._residual.clone() if work.traced else self._residual

        queries: Tensor | None
        if narrows:  # other rows matter here only as keys and values
            queries, (keys, values) = None, project(ops, x, layer.key, layer.value)
        elif number == 0 and x.is_cpu and ops.name != "triton":  # on a GPU, finding them would mean waiting
            queries, keys, values = self._project_distinct_tokens(x, layer)
        else:
            queries, keys, values = project(ops, x, layer.query, layer.key, layer.value)
        unnormed = queries.clone() if work.traced and layer.query_norm and queries is not None else None
        norms = layer.query_norm, layer.key_norm
        ops.rotate_and_cache(
            queries, KeyValues(keys, values), self._turn(layer), *norms, self._plan.slots, own
        )
        if work.screen:
            self._screen(number, layer, shared, own)
        if queries is None and (queries := self._narrow(x, layer)) is None:
            return None

        plan = self._plan
        divide_by(plan.sizes, plan.keys_seen_by_row, layer.attention.window)
        attended = ops.attention(queries, shared, own, plan, layer.attention)
        divide(plan.sizes)
        (mixed,) = project(ops, attended, layer.output)
        y = ops.add_norm(self._residual, mixed, layer.output_norm, layer.mlp_norm, model.dtype)
        if not work.traced and isinstance(layer.gate, Linear) and isinstance(layer.up, Linear):
            return project(ops, ops.gated_linear(y, layer.gate, layer.up, model.activation), layer.down)[0]
        gate, up = project(ops, y, layer.gate, layer.up)
        hidden = ops.gated_activation(gate, up, model.activation)
        (update,) = project(ops, hidden, layer.down)
        if work.traced:
            for_norms = (
                unnormed,
                layer.key_norm and keys,
                layer.output_norm and mixed,
                layer.down_norm and update,
            )
            for_modules = (x, attended, y, hidden) if layer.calls_modules else (None,) * 4
            kept = attention_residual, queries, self._residual.clone(), gate, up
            self._traces.append(LayerTrace(*kept, *for_norms, *for_modules))
        return update

    def _turn(self, layer: Layer) -> Turn:
        return Turn(self._table_rows, self._work.rotations[layer.rotation], layer.attention.head_size)

    def _narrow(self, x: Tensor, layer: Layer) -> Tensor | None:
        """Goes on with the wanted rows alone, and returns their queries."""
        assert self._work.wanted is not None
        if not len(self._work.wanted):
            return None
        wanted = upload(torch.from_numpy(self._work.wanted), x.device)
        self._plan = self._plan.select(self._work.wanted, wanted)
        self._residual, self._table_rows = self._residual.index_select(0, wanted), self._table_rows[wanted]
        divide(self._plan.sizes)
        (queries,) = project(self._ops, x.index_select(0, wanted), layer.query)
        self._ops.rotary(queries, self._turn(layer), layer.query_norm)
        return queries

    def _screen(self, number: int, layer: Layer, shared: KeyValues, own: KeyValues) -> None:
        assert self._work.screen is not None
        base, windows, sizes = self._work.screen
        if self._changes is None:
            key_heads = own.keys.shape[1] // layer.attention.head_size
            self._changes = self._residual.new_zeros(key_heads, windows.lines.shape[1])
        divide_by(sizes, windows.pairs, layer.attention.window)
        self._ops.screen(base.layers[number], shared, own, windows, layer.attention, self._changes)

    def _summed_changes(self) -> Tensor | None:
        # Head by head: torch's own order of summing depends on how many windows there are.
        return None if self._changes is None else self._changes.cumsum(0)[-1]

    def _project_distinct_tokens(self, x: Tensor, layer: Layer) -> list[Tensor]:
        """The first layer's input depends on the token alone, and a search's rows hold few distinct ones."""
        plan: Plan = self._plan
        searches = np.repeat(np.arange(len(plan.parts)), plan.sizes or len(plan))
        keys = searches << 32 | plan.tokens.numpy()
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        divide(plan.sizes and tuple(np.bincount(searches[firsts]).tolist()))
        parts = project(self._ops, x[torch.from_numpy(firsts)], layer.query, layer.key, layer.value)
        divide(plan.sizes)
        return [part.index_select(0, torch.from_numpy(places)) for part in parts]
