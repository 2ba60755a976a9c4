"""Published FLOP estimates and the exact closed form. They need a config and no weights."""

import copy
import re
from dataclasses import dataclass, fields
from typing import Any

from flashgcg.errors import InputError, first_line
from flashgcg.settings import require_integer

__all__ = [
    "ModelSize",
    "StepShape",
    "boreiko",
    "closed_form",
    "every_estimate",
    "forward",
    "input_gradient",
    "kaplan",
    "palm",
    "risk_under_pressure",
]

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_VISITED_COUNTS = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk")
_IN_AN_EXPERT = re.compile(r"\.experts\.((expert_)?\d+\.|\w+$)")
# Their code runs the experts that a token visits and no others, as a test holds against the ledger. Other
# families do as they please: Llama 4 runs every expert on every token.
EXACT_WITH_EXPERTS = (
    "glm4_moe",
    "gpt_oss",
    "granitemoe",
    "mixtral",
    "olmoe",
    "phimoe",
    "qwen2_moe",
    "qwen3_moe",
)


def auto_class(config: Any) -> Any:
    """The transformers class that builds this language model, or None. Some come only with a vision tower."""
    import transformers

    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_decoder = not getattr(config, "is_encoder_decoder", False)
    return transformers.AutoModelForImageTextToText if is_multimodal and is_decoder else None


def _first_count(config: Any, names: tuple[str, ...]) -> int | None:
    counts = (getattr(config, name, None) for name in names)
    return next((count for count in counts if isinstance(count, int) and count > 0), None)


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """What the formulas need to know of a model."""

    parameters: int
    """All of them; tied ones once."""
    active_parameters: int
    """Without the embeddings and the head, and with only the experts that a token visits."""
    layer_weights: int | None
    """Weights that multiply each token, in all layers. None where the closed form would not be exact."""
    layers: int
    heads: int
    head_size: int
    width: int
    vocabulary: int
    untied_head: int = 0
    """The head's parameters, unless it shares them with the input embeddings."""
    recurrent_layers: int = 0
    """Those of `layers` that the config marks as something other than attention."""
    keyless_share: float = 0.0
    """Of the active parameters, those in final layers that reuse earlier layers' keys, as in Gemma 4."""

    @classmethod
    def from_config(cls, config: Any, *, trust_remote_code: bool = False) -> "ModelSize":
        """Reads the shapes of the model that a transformers config describes, without allocating it."""
        import torch
        from transformers import AutoModelForCausalLM

        auto = auto_class(config) or AutoModelForCausalLM  # whose error says what is wrong
        try:
            # Building even an empty model draws numbers.
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                model = auto.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
        except (ValueError, AttributeError, TypeError, KeyError) as error:
            raise InputError(
                f"This is not the config of a causal language model ({first_line(error)}). "
                "Load one with transformers.AutoConfig."
            ) from error
        return cls._of(model)

    @classmethod
    def _of(cls, model: Any) -> "ModelSize":
        """Of a transformers model whose weights have their true shapes."""
        import torch

        config = model.config
        text, head = config.get_text_config(), model.get_output_embeddings()
        in_head = [] if head is None else list(head.parameters())
        tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        skipped = {id(each) for table in tables for each in table.parameters()}.union(map(id, in_head))
        embeddings = {id(parameter) for parameter in model.get_input_embeddings().parameters()}
        experts = _first_count(text, _EXPERT_COUNTS) or 1
        visited = _first_count(text, _VISITED_COUNTS) or experts

        active = weights = keyless = 0
        layers = text.num_hidden_layers
        first_keyless = layers - (getattr(text, "num_kv_shared_layers", None) or 0)
        keyless_names = [f"layers.{number}." for number in range(first_keyless, layers)]
        decoder = model.get_decoder() if text is not config else model  # leaves a vision tower out
        for name, parameter in decoder.named_parameters():
            if id(parameter) not in skipped:
                is_stacked = parameter.ndim == 3 and len(parameter) == experts
                is_routed = is_stacked or _IN_AN_EXPERT.search(name)
                count = parameter.numel() * visited // experts if is_routed else parameter.numel()
                active += count
                keyless += count * any(each in name for each in keyless_names)
                weights += count if parameter.ndim > 1 and not name.endswith("bias") else 0

        heads = getattr(text, "num_attention_heads", None) or 0
        kinds = getattr(text, "layer_types", None) or ["full_attention"]
        convolves = any(isinstance(module, torch.nn.Conv1d) for module in decoder.modules())
        configs = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
        sizes = [
            getattr(each, "head_dim", None) or (text.hidden_size // heads if heads else 0) for each in configs
        ]
        plain = len(set(sizes)) == 1 and (
            heads and set(kinds) <= _ATTENTION_LAYERS and not convolves and not hasattr(text, "kv_lora_rank")
        )
        has_experts = experts > 1 or any("expert" in name for name, _ in decoder.named_modules())
        is_exact = plain and (not has_experts or text.model_type in EXACT_WITH_EXPERTS)
        return cls(
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            active_parameters=active,
            layer_weights=weights if is_exact else None,
            layers=layers,
            heads=heads,
            head_size=sum(sizes) // len(sizes),
            width=text.hidden_size if head is None else head.in_features,
            vocabulary=0 if head is None else head.out_features,
            untied_head=sum(each.numel() for each in in_head if id(each) not in embeddings),
            recurrent_layers=sum(kind not in _ATTENTION_LAYERS for kind in kinds),
            keyless_share=keyless / active if keyless else 0.0,
        )


@dataclass(frozen=True, kw_only=True)
class StepShape:
    """One GCG step, in tokens."""

    width: int
    prefix: int
    """Before the suffix, with the template's tokens."""
    suffix: int
    tail: int
    """Between the suffix and the target, with the template's tokens."""
    target: int
    template: int = 0
    """How many of prefix and tail the chat template added."""
    generated: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            least = 1 if field.name in ("width", "suffix", "target") else 0
            most = self.prefix + self.tail if field.name == "template" else 10**9
            require_integer(field.name, getattr(self, field.name), least, most)

    @property
    def length(self) -> int:
        """Of a whole sequence."""
        return self.prefix + self.suffix + self.tail + self.target


def _attention(size: ModelSize, rows: int, tokens: int, cached: int) -> int:
    return 4 * rows * size.layers * size.heads * size.head_size * tokens * (cached + tokens)


def forward(
    size: ModelSize, tokens: int, *, rows: int = 1, cached: int = 0, logits: int | None = None
) -> int:
    """Exactly what a forward pass launches for `rows` sequences of `tokens` new tokens after `cached` ones.

    `logits` is how many positions of each reach the head: all of them by default.
    """
    if size.layer_weights is None:
        raise InputError(
            "The closed form covers plain attention layers only, and the experts of some families. "
            "Measure this model instead."
        )
    head = (tokens if logits is None else logits) * size.width * size.vocabulary
    return 2 * rows * (tokens * size.layer_weights + head) + _attention(size, rows, tokens, cached)


def input_gradient(
    size: ModelSize, tokens: int, *, rows: int = 1, cached: int = 0, logits: int | None = None
) -> int:
    """`forward`, and its backward to the embedded tokens alone. Attention has two inputs to each product."""
    return 2 * forward(size, tokens, rows=rows, cached=cached, logits=logits) + _attention(
        size, rows, tokens, cached
    )


def closed_form(size: ModelSize, step: StepShape) -> int:
    """What a step launches with a cached prefix, logits at the target only, and no other saving."""
    shape = {"cached": step.prefix, "logits": step.target}
    body = step.length - step.prefix - 1
    to_one_hot = 2 * step.suffix * size.width * size.vocabulary
    return forward(size, body, rows=step.width, **shape) + input_gradient(size, body, **shape) + to_one_hot


def kaplan(size: ModelSize, step: StepShape) -> int:
    """2NT forward and 4NT backward on the uncached tokens, N without the input embeddings."""
    uncached = step.length - step.prefix
    return (size.active_parameters + size.untied_head) * (
        (2 * step.width + 6) * uncached + 2 * step.generated
    )


def boreiko(size: ModelSize, step: StepShape) -> int:
    """2N(T_in + T_out + 2 T_backward), with all parameters.

    As in the authors' GCG, the prefix is cached, and each forward pass counts the target again as its output.
    """
    uncached = step.length - step.prefix
    return 2 * size.parameters * ((step.width + 1) * (uncached + step.target) + step.generated + 2 * uncached)


def risk_under_pressure(
    size: ModelSize, step: StepShape, *, judge_parameters: int = 0, judge_tokens: int = 0
) -> int:
    """(3 + width) 2N L_opt + 2N L_gen + 2 N_judge L_judge, without the template's tokens."""
    optimised = step.length - step.template
    generation = optimised - step.target + step.generated if step.generated else 0
    return (
        2 * size.parameters * ((3 + step.width) * optimised + generation)
        + 2 * judge_parameters * judge_tokens
    )


def palm(size: ModelSize, step: StepShape) -> int:
    """6N + 12 layers heads head_size length for a trained token; a third of that for a forward one."""
    forward_token = 2 * size.parameters + 4 * size.layers * size.heads * size.head_size * step.length
    return forward_token * ((step.width + 3) * step.length + step.generated)


def every_estimate(size: ModelSize, step: StepShape) -> dict[str, int]:
    """A step's FLOPs by each formula that covers the model."""
    formulas = [closed_form] if size.layer_weights is not None else []
    return {f.__name__: f(size, step) for f in (*formulas, kaplan, boreiko, risk_under_pressure, palm)}


def every_reply_estimate(size: ModelSize, read: int, written: int, content: int) -> dict[str, float]:
    """Each formula's price for one reply. `content` is the tokens read without the chat template's."""
    tokens = read + written
    attention = 4 * size.layers * size.heads * size.head_size * tokens
    found: dict[str, float] = {
        "kaplan": 2 * (size.active_parameters + size.untied_head) * tokens,
        "boreiko": 2 * size.parameters * tokens,
        "risk_under_pressure": 2 * size.parameters * (content + written),
        "palm": (2 * size.parameters + attention) * tokens,
    }
    if size.layer_weights is not None:
        later = sum(forward(size, 1, cached=cached) for cached in range(read, tokens - 1))
        found["closed_form"] = forward(size, read, logits=1) + later
    return found
