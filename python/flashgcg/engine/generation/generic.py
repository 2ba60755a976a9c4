"""Replies through a model's own forward pass, with its own kind of cache.

Only sequences of one length run together: a reply joins the batch when that has grown as long as its prompt.
With no padding there is nothing to mask, which a recurrent layer could not do, and no padding to pay for.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from flashgcg.engine.batching.billing import Costs
from flashgcg.engine.generation.sampling import Sampler
from flashgcg.flops.counting import self_reported
from flashgcg.models.forward import Forward
from flashgcg.models.prefix import map_cache
from flashgcg.ops.buffers import upload
from flashgcg.scheduler import lockstep


def generic_replies(forward: Forward, sampler: Sampler, caches: bool) -> Costs:
    """Writes the sampler's replies to their ends."""
    requests, costs = sampler.requests, Costs(len(sampler.requests))
    waiting = sorted(range(len(requests)), key=lambda reply: len(requests[reply].prompt))
    advance = functools.partial(_advance, forward, caches, sampler, costs)
    going: list[int] = []
    cache, length = None, 0
    while going or waiting:
        lockstep.check_cancelled()
        length = length + 1 if going else len(requests[waiting[0]].prompt)
        parts = [advance(going, length, cache)] if going else []
        while waiting and len(requests[waiting[0]].prompt) == length:
            going = [*going, waiting.pop(0)]
            parts.append(advance(going[-1:], length, None))
        with self_reported():
            logits, cache = parts[0] if len(parts) == 1 else map_cache(lambda *same: torch.cat(same), *parts)
            before, going = going, sampler.extend(going, logits)
            if 0 < len(going) < len(before):
                cache = _selected(cache, [before.index(reply) for reply in going])
    return costs


def _advance(
    forward: Forward,
    caches: bool,
    sampler: Sampler,
    costs: Costs,
    replies: list[int],
    length: int,
    cache: Any,
) -> tuple[Tensor, Any]:
    """Logits [replies, V] after sequences of `length` tokens, and their cache."""
    if forward.is_long(length) != forward.is_long(length - 1):
        cache = None  # every key is rotated anew
    ids = [
        [*sampler.requests[reply].prompt, *sampler.tokens[reply]]
        if cache is None
        else sampler.tokens[reply][-1:]
        for reply in replies
    ]
    on_device = upload(torch.tensor(ids, device="cpu"), forward.device)
    with costs.counting(costs.one_row_each(replies)):
        if caches and forward.has_cache:
            return forward.decode(on_device, length, cache)
        return forward.logits(on_device, 1)[:, 0], None


def _selected(cache: Any, rows: list[int]) -> Any:
    index = functools.cache(lambda device: upload(torch.tensor(rows, device="cpu"), device))
    return map_cache(lambda each: each.index_select(0, index(each.device)), cache)
