"""What a checkpoint's configuration must not ask for: kernels from the Hub, and weights with no gradient."""

from typing import Any

import torch

# transformers can unpack these as it loads them. Packed, they run on kernels from the Hub, which the FLOP
# ledger cannot see, and of which only FP8's have a backward pass.
_DEQUANTISED = ("mxfp4", "fp8", "mxfp8", "metal")
_NEED_HUB_KERNELS = ("eetq", "fbgemm_fp8", "nvfp4")
_UNPACKED_BY_FIRST_PASS = ("compressed-tensors",)

_OWN_ATTENTION = (None, "eager", "sdpa", "flex_attention")
_OWN_EXPERTS = (None, "auto", "eager", "grouped_mm", "batched_mm")


def _settings(config: Any) -> dict[str, Any]:
    found = getattr(config, "quantization_config", None)
    return found or getattr(config.get_text_config(decoder=True), "quantization_config", None) or {}


def is_quantised(config: Any) -> bool:
    return bool(_settings(config))


def stays_packed(config: Any) -> bool:
    """Whether the weights take no more room in memory than in their files."""
    method = _settings(config).get("quant_method")
    return is_quantised(config) and method not in (*_DEQUANTISED, *_UNPACKED_BY_FIRST_PASS)


def avoid_hub_kernels(config: Any) -> None:
    """Changes `config` to ask for transformers' own code wherever that can run the model."""
    if _settings(config).get("quant_method") in _DEQUANTISED:
        _settings(config)["dequantize"] = True
    for part in (config, config.get_text_config(decoder=True)):
        if part._attn_implementation not in _OWN_ATTENTION:  # FlashAttention too is fetched if it is missing
            part._attn_implementation = None
        if part._experts_implementation not in _OWN_EXPERTS:
            part._experts_implementation = None


def needs_hub_kernels(config: Any) -> bool:
    """Whether transformers fetches kernels for this model even when it is told to use none."""
    fetched_by_layers = config.model_type == "rwkv" and torch.cuda.is_available()
    return fetched_by_layers or _settings(config).get("quant_method") in _NEED_HUB_KERNELS
