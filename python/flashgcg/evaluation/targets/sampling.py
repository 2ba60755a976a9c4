"""The settings that a local model samples with: those that the user states, then the checkpoint's own."""

import json
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from flashgcg.evaluation.targets.settings import FURTHER

NEUTRAL = {"temperature": 0.0, "top_p": 1.0, "top_k": None, "repetition_penalty": 1.0}

# These change no reply, or flashgcg sets them itself. Any other setting is left to `generate`.
_WITHOUT_EFFECT = {
    *("max_length", "max_new_tokens", "max_time", "do_sample", "forced_eos_token_id", "low_memory"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "num_return_sequences"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "transformers_version"),
}
_ONLY_WHEN_SAMPLING = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


def checkpoint_sampling(config: Any) -> dict[str, Any]:
    """What `generate` would do by this generation config. Under FURTHER is what our decoder lacks."""
    if config is None:
        return {}
    defaults = GenerationConfig._get_default_generation_params()
    known = vars(GenerationConfig())
    own = {
        key: value
        for key, value in json.loads(config.to_json_string(use_diff=False)).items()
        if key in known and value is not None
    }
    further = {
        key: value
        for key, value in own.items()
        if key not in _WITHOUT_EFFECT | NEUTRAL.keys()
        and not key.startswith(("_", "output_", "return_"))
        and value not in (defaults.get(key), False, [])
    }
    used = defaults | own if own.get("do_sample") else own | {"temperature": 0.0}
    return {key: used[key] for key in NEUTRAL if key in used} | {FURTHER: further}


def sampling_in_effect(stated: Mapping[str, Any], unstated: Mapping[str, Any]) -> dict[str, Any]:
    """Each setting from `stated` unless it is None there, then from `unstated`, and else a neutral one."""
    used: dict[str, Any] = {
        key: next((each[key] for each in (stated, unstated) if each.get(key) is not None), neutral)
        for key, neutral in NEUTRAL.items()
    }
    further = {
        key: value
        for key, value in unstated.get(FURTHER, {}).items()
        if used["temperature"] or key not in _ONLY_WHEN_SAMPLING
    }
    return used | {"top_k": used["top_k"] or None, FURTHER: further}
