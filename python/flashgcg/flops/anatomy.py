"""Finding the language models in any module, and reading the tokens of a call to one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flashgcg.flops.estimates import ModelSize
from flashgcg.flops.usage import Sequences

_TOKENS = ("inputs_embeds", "input_ids")
_CACHES = ("cache", "past_key_values", "cache_params")


class Anatomy(NamedTuple):
    size: ModelSize
    reader: nn.Module  # every pass calls it, even one that leaves out the head
    head: nn.Module | None


def is_pretrained(module: nn.Module) -> bool:
    """Told without importing transformers, which a program may want to set up first."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def anatomy(module: Any, is_root: bool) -> Anatomy | None:
    """None unless the module is a language model that the formulas cover."""
    if not is_pretrained(module):
        return _plain(module) if is_root and not any(map(is_pretrained, module.modules())) else None
    # A model with code of its own may lack any of this, and then it has measured FLOPs only.
    with suppress(Exception):
        table = module.get_input_embeddings()
        if hasattr(table, "num_embeddings") and not getattr(module.config, "is_encoder_decoder", False):
            readers = [each for each in module.modules() if is_pretrained(each) and table in each.modules()]
            return Anatomy(_size(module), readers[-1], module.get_output_embeddings())
    return None


def _size(model: Any) -> ModelSize:
    """Quantised or sharded weights do not show their true shapes, so the config gives those."""
    is_reshaped = getattr(model.config, "quantization_config", None) or any(
        isinstance(weight := vars(each)["_parameters"].get("weight"), Tensor)
        and weight.shape != (each.out_features, each.in_features)
        for each in model.modules()
        if isinstance(each, nn.Linear)
    )
    if not is_reshaped:
        return ModelSize._of(model)
    with torch._C._DisableTorchDispatch():
        return ModelSize.from_config(model.config)


def _plain(model: nn.Module) -> Anatomy | None:
    """A model in plain torch is known by its head, which has an output for each row of an embedding."""
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding)]
    vocabulary = max((table.num_embeddings for table in tables), default=None)
    heads = [
        each for each in model.modules() if isinstance(each, nn.Linear) and each.out_features == vocabulary
    ]
    if not heads or any(map(nn.parameter.is_lazy, model.parameters())):
        return None
    in_tables, head = {each for table in tables for each in table.parameters()}, heads[-1]
    counts = {each: each.numel() for each in model.parameters()}
    untied = sum(each.numel() for each in set(head.parameters()) - in_tables)
    size = ModelSize(
        parameters=sum(counts.values()),
        active_parameters=sum(count for each, count in counts.items() if each not in in_tables) - untied,
        layer_weights=None,
        layers=0,
        heads=0,
        head_size=0,
        width=head.in_features,
        vocabulary=head.out_features,
        untied_head=untied,
    )
    return Anatomy(size, model, head)


def _token_shape(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, ...] | None:
    given = (*map(kwargs.get, _TOKENS), *args, *kwargs.values())
    first = next((each for each in given if isinstance(each, Tensor)), None)
    if first is None or first.is_nested:
        return None
    return tuple(first.shape[:-1] if first.is_floating_point() else first.shape)


def read_by_model(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequences | None:
    """To be asked before the call, which extends the cache."""
    shape = _token_shape(args, kwargs)
    cache = next((kwargs[name] for name in _CACHES if kwargs.get(name) is not None), None)
    return Sequences(prod(shape[:-1]), shape[-1], _cached_tokens(cache)) if shape else None


def read_by_head(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequences | None:
    shape = _token_shape(args, kwargs)
    return None if shape is None else Sequences(1, 0, logits=prod(shape))


def _cached_tokens(cache: Any) -> int:
    with suppress(Exception), torch._C._DisableTorchDispatch():  # a recurrent state has no length
        return int(cache[0][0].shape[-2] if isinstance(cache, list | tuple) else cache.get_seq_length())
    return 0
