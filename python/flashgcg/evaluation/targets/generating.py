"""Replies through transformers' own `generate`, for a setting or an adapter that our decoder lacks."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from flashgcg.errors import InputError
from flashgcg.evaluation.targets.settings import FURTHER
from flashgcg.flops.counting import flop_phase
from flashgcg.models.forward import unwrap
from flashgcg.models.modes import evaluating
from flashgcg.scheduler import check_cancelled

# Kinds of PEFT adapter that act alike in every forward pass, whoever calls it.
_PLAIN_ADAPTERS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA")

_global_state = threading.RLock()


def has_special_adapter(model: Any) -> bool:
    """Whether an adapter may need PEFT's `generate`, as an activated LoRA does to find where it begins."""
    return any(
        getattr(config, "alora_invocation_tokens", None)
        or not (config.is_prompt_learning or config.peft_type in _PLAIN_ADAPTERS)
        for config in getattr(model, "peft_config", {}).values()
    )


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """`generate` draws from torch's global generators, so they are put back afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with (
        _global_state,
        torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"),
    ):
        torch.default_generator.manual_seed(seed)
        for each in accelerators:
            state = torch.Generator(each).manual_seed(seed).get_state()
            torch.get_device_module(each.type).set_rng_state(state, each)
        yield


@contextmanager
def _configured(model: Any, config: GenerationConfig) -> Iterator[None]:
    """`generate` fills in whatever it is not given from the model's own config, so that one is swapped."""
    inner = unwrap(model)
    own, inner.generation_config = inner.generation_config, config
    try:
        yield
    finally:
        inner.generation_config = own


def _checked(ids: Tensor, scores: Tensor) -> Tensor:
    check_cancelled()
    if not (scores < torch.inf).all():  # minus infinity only bans a token
        raise InputError("The model's logits are not finite. Choose a wider dtype, such as float32.")
    return scores


def generated(
    model: Any,
    tokenizer: Any,
    prompt: Tensor,
    *,
    most: int,
    seed: int,
    sampling: Mapping[str, Any],
    ends: list[int],
) -> list[int]:
    """The new tokens after prompt [length], with an end token if the reply ended before `most`."""
    drawing = {
        "do_sample": True,
        "temperature": float(sampling["temperature"]),
        "top_p": sampling["top_p"],
        "top_k": sampling["top_k"] or 0,
    }
    config = GenerationConfig(
        **sampling[FURTHER],
        **(drawing if sampling["temperature"] else {}),
        repetition_penalty=float(sampling["repetition_penalty"]),
        max_new_tokens=most,
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else None,
    )
    with (
        _seeded(seed, prompt.device),
        _configured(model, config),
        evaluating(model, prompt.device),
        flop_phase("generation"),
    ):
        rows = model.generate(
            input_ids=prompt[None],
            attention_mask=torch.ones_like(prompt[None]),
            generation_config=config,
            logits_processor=LogitsProcessorList([_checked]),
            tokenizer=tokenizer,
        )
    tokens: list[int] = rows[0, len(prompt) :].tolist()
    met_stop_string = len(tokens) < most and not set(tokens[-1:]).intersection(ends)
    return tokens + ends[:1] * met_stop_string
