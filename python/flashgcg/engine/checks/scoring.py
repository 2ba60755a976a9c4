"""Holding each way of scoring suffixes against the model's own forward pass."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flashgcg.engine.checks.sample import Sample
from flashgcg.engine.features import PROMPT_CACHE, SELF_CHECK, Features
from flashgcg.engine.scoring.generic import embedding_gradient
from flashgcg.engine.scoring.packed import packed_path
from flashgcg.engine.tokens import token_losses
from flashgcg.engine.tolerances import logits_mismatch, losses_mismatch, tolerance
from flashgcg.errors import BackendError, InputError
from flashgcg.models.gradients import gradient_break
from flashgcg.models.memory import is_out_of_memory
from flashgcg.models.prefix import Prefix

_FAR_CLOSER = 4


def packed_losses(backend: str, sample: Sample, features: Features) -> None:
    """The logits of a base, the losses of candidates, and the best of them."""
    path = packed_path(sample.model, features, sample.layout, backend, sample.allowance, None)
    path.runner.prefill_phase = SELF_CHECK
    suffixes, own_logits, dtype = sample.suffixes, sample.own_logits, sample.model.dtype
    base, own_losses = suffixes[0], token_losses(own_logits, sample.layout.target).mean(1)
    mismatch = logits_mismatch(path.logits(base), own_logits[0], dtype)
    mismatch = mismatch or losses_mismatch(path.losses(base, suffixes), own_losses, own_logits, dtype)
    if not mismatch and own_losses.isfinite().all():
        index, loss = path.best(base, suffixes)
        found = torch.stack([own_losses[index], own_losses.new_tensor(loss)])
        mismatch = losses_mismatch(found, own_losses.min().expand(2), own_logits, dtype)
    if mismatch:
        raise BackendError(mismatch)


def true_gradient(sample: Sample, _: Features) -> None:
    if module := gradient_break(sample.model.forward, sample.suffixes[0]):
        raise BackendError(f"no gradient passes through {module}")


def prompt_cache(sample: Sample, _: Features) -> bool:
    """Whether the model's cache has to be continued a token at a time to give the model's own logits."""
    forward, layout = sample.model.forward, sample.layout
    whole, bodies = _prefix(sample, stepwise=False), layout.bodies(sample.suffixes[:2])
    if not whole.has_states:
        keep, expected = len(layout.target), sample.own_logits[:2]
    else:  # a state that was dropped shows most in the first rows, and may be forgotten by the target
        keep = bodies.shape[1]
        expected = forward.logits(layout.sequences(sample.suffixes[:2]), keep)
    errors, failure = {}, None
    for stepwise in (False, True) if whole.has_states else (False,):
        try:
            found = replace(whole, stepwise=stepwise).logits(bodies, keep)
            if mismatch := logits_mismatch(found, expected, forward.dtype):
                raise BackendError(mismatch)
            errors[stepwise] = float((found - expected).float().nan_to_num(0, 0, 0).norm())
        except Exception as error:  # a recurrent layer may take only one of the two
            if is_out_of_memory(error):
                raise
            failure = error
    if failure and not errors:
        raise failure
    # Both may pass where the state counts for little, but then one is far closer than rounding explains.
    return errors.get(False, math.inf) > _FAR_CLOSER * errors.get(True, math.inf)


def cached_gradient(sample: Sample, features: Features) -> None:
    """A model may write its states where autograd does not follow."""
    prefix = _prefix(sample, features.verdict(PROMPT_CACHE).found)
    if not prefix.has_states:
        return
    model, layout, suffix = sample.model, sample.layout, sample.suffixes[0]
    expected = embedding_gradient(model, layout, suffix, None, None).float()
    try:
        found = embedding_gradient(model, layout, suffix, prefix, None)
    except InputError as error:
        raise BackendError("no gradient passes through its cache") from error
    if not (found - expected).norm() <= tolerance(model.dtype) * expected.norm():
        raise BackendError("its gradient differs from the one without a cache")


def _prefix(sample: Sample, stepwise: bool) -> Prefix:
    prefix = Prefix.read(sample.model.forward, sample.layout.prefix, stepwise=stepwise)[1]
    if prefix.cache is None:
        raise BackendError("the model returns no cache")
    return prefix


def embedding_scales(sample: Sample, _: Features) -> list[float | None]:
    """For each embedding module, the factor on its matrix; None if it does more than that, as LoRA does."""
    return [_scale(embedding, sample.layout.target) for embedding in sample.model.embeddings]


def _scale(embedding: Any, tokens: Tensor) -> float | None:
    weight = embedding.weight
    plain = isinstance(embedding, nn.Embedding) and type(weight) is nn.Parameter
    if not plain or weight.device != tokens.device or not weight.is_contiguous():
        return None
    scale = torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(weight)
    return float(scale) if torch.equal(embedding(tokens), weight[tokens] * scale) else None
