"""One reply, written in passes that it shares with those of other tasks."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from flashgcg.engine.batching.memory import default_budget
from flashgcg.engine.generation.choice import Path, chosen_path
from flashgcg.engine.generation.sampling import NEAR_TIE, NOT_FINITE, Request, Sampler, Sampling
from flashgcg.errors import InputError
from flashgcg.flops.counting import account, flop_phase
from flashgcg.flops.tally import Tally
from flashgcg.models.forward import Forward
from flashgcg.models.memory import is_out_of_memory
from flashgcg.models.modes import evaluating
from flashgcg.scheduler import lockstep

_RANK = 100  # after the searches' passes, so that as many replies as can be are waiting
_LOGIT_BYTES = 8, 48  # for each token of the vocabulary: when the reply is greedy, and when it is sampled


class _Written(NamedTuple):
    tokens: list[int]
    launches: Tally


def generate(forward: Forward, request: Request, sampling: Sampling) -> list[int]:
    """The new tokens, with the end token if one came. The prompt and `max_tokens` must fit the context."""
    first, last = len(request.prompt), len(request.prompt) + request.max_tokens - 1
    with evaluating(forward.model, forward.device):
        # The packed decoder cannot rotate its keys anew in the middle of a reply.
        path = chosen_path(forward, request.prompt, forward.is_long(first) == forward.is_long(last))
    together = partial(_write, forward, path, sampling)

    def by_itself(request: Request) -> _Written:
        return together([request])[0]

    if path.joins and not (_rounds_by_batch(forward, path) and sampling.temperature):
        key = ("reply", id(forward.model), path, forward.is_long(first), sampling)
        batch = lockstep.Batch(key, _RANK, default_budget(forward.model, forward.device))
        vocabulary = forward.embedding.weight.shape[0]
        size = last * path.token_bytes + vocabulary * _LOGIT_BYTES[bool(sampling.temperature)]
        written = lockstep.submit(batch, request, size, together, by_itself)
    else:
        written = by_itself(request)
    if written.tokens[-1] == NEAR_TIE:
        written = by_itself(request)
    with flop_phase("generation"):
        written.launches.book([account()])
    if written.tokens[-1] == NOT_FINITE:
        raise InputError("The model's logits are not finite. Choose a wider dtype, such as float32.")
    return written.tokens


def _rounds_by_batch(forward: Forward, path: Path) -> bool:
    """On a CPU a reply must not depend on its neighbours, but the rounding in torch's products does.

    So there a greedy reply that meets a near tie is written again by itself, as a sampled one always is.
    """
    return path.ops is None and forward.device.type == "cpu"


def _write(forward: Forward, path: Path, sampling: Sampling, requests: Sequence[Request]) -> list[_Written]:
    sampler = Sampler(requests, sampling, len(requests) > 1 and _rounds_by_batch(forward, path))
    try:
        with evaluating(forward.model, forward.device):
            costs = path.write(forward, sampler)
        return [_Written(tokens, costs.of(reply)) for reply, tokens in enumerate(sampler.tokens)]
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error) or (len(requests) == 1 and path.ops is None):
            raise
    # Outside the handler, whose traceback still holds the cache.
    if len(requests) == 1:  # the model's own cache grows with the reply, which may end long before its limit
        with evaluating(forward.model, forward.device):
            path = chosen_path(forward, requests[0].prompt, may_pack=False)
        return _write(forward, path, sampling, requests)
    halves = requests[: len(requests) // 2], requests[len(requests) // 2 :]
    return [written for half in halves for written in _write(forward, path, sampling, half)]
