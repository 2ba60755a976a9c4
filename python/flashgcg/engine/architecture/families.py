"""The model families that the packed decoder knows."""

from dataclasses import dataclass
from typing import Any, Literal

# Where a block's norms sit: on its input, on its update to the residual, or on both.
Norms = Literal["before", "after", "both"]
# Where a layer's window is: in its attention module, in the config for all layers, or by the layer's type.
Windows = Literal["module", "config", "layer_type"]
# How the rotary module is called, and whether it returns each angle twice, as Llama's does, or once.
Rotary = Literal["plain", "layer_type", "three_axes", "halves"]


@dataclass(frozen=True)
class Family:
    """What the modules themselves do not show.

    Read from them are biases, fused projections, QK and V norms, scales, sinks, experts, shared keys,
    recurrent layers and per-layer inputs.
    """

    norms: Norms = "before"
    norm_offset: float = 0.0  # what a norm adds to its stored weights
    windows: Windows = "module"
    rotary: Rotary = "plain"
    caps_attention: bool = False
    gates_attention: bool = False  # each head of q_proj is a query, then a gate on that head's output
    scales_queries: bool = False  # by the logarithm of their position
    multipliers: bool = False  # on the embedding, each update and the logits
    wrapper_caps_logits: bool = True


_QWEN3_5 = Family(norm_offset=1.0, rotary="three_axes", gates_attention=True)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(windows="config"),
    "ministral": Family(),
    "ministral3": Family(windows="config", scales_queries=True),
    "mixtral": Family(windows="config"),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_moe": Family(),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "phi3": Family(windows="config"),
    "smollm3": Family(windows="layer_type"),
    "granite": Family(multipliers=True),
    "olmo2": Family(norms="after"),
    "olmo3": Family(norms="after", rotary="layer_type"),
    "gpt_oss": Family(rotary="halves"),
    "gemma2": Family(norms="both", norm_offset=1.0, caps_attention=True),
    "gemma3_text": Family(norms="both", norm_offset=1.0, rotary="layer_type", wrapper_caps_logits=False),
    "gemma4_text": Family(norms="both", rotary="layer_type"),
}

# Multimodal models that, given text alone, run their language model and nothing else.
WRAPPERS = frozenset({"gemma3", "gemma4", "llava", "llava_next", "mistral3", "qwen3_5", "qwen3_5_moe"})


def family_of(config: Any) -> Family | None:
    text = config.get_text_config() if config.model_type in WRAPPERS else config
    return FAMILIES.get(text.model_type)
