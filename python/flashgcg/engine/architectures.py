"""Reads a transformers model into what the packed decoder needs, borrowing its weights."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from flashgcg.engine.weights import is_recording_hook
from flashgcg.errors import BackendError
from flashgcg.ops.operands import Activation, Attention, Linear, Norm, Rotation


@dataclass(frozen=True)
class Family:
    """What the modules themselves do not show. Biases, QK norm, scales and soft caps are read from them."""

    fused: bool = False  # qkv_proj and gate_up_proj
    window_in_config: bool = False  # one window for all layers, and not an attribute of each
    gemma_norms: bool = False  # weights stored minus one, and a norm after attention and after the MLP
    caps_attention: bool = False
    rotation_by_layer_type: bool = False


_GEMMA3 = Family(gemma_norms=True, rotation_by_layer_type=True)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(window_in_config=True),
    "qwen2": Family(),
    "qwen3": Family(),
    "phi3": Family(fused=True, window_in_config=True),
    "gemma2": Family(gemma_norms=True, caps_attention=True),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
}

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True)
class ModuleProjection:
    """Output columns of a module that has to be called: LoRA, quantised or hooked."""

    module: nn.Module
    columns: slice


Projection = Linear | ModuleProjection


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    query: Projection
    key: Projection
    value: Projection
    query_norm: Norm | None
    key_norm: Norm | None
    rotation: str | None  # which of the model's rotary tables
    attention: Attention
    output: Projection
    output_norm: Norm | None
    mlp_norm: Norm
    gate: Projection
    up: Projection
    down: Projection
    down_norm: Norm | None

    @cached_property
    def calls_modules(self) -> bool:
        return any(isinstance(part, ModuleProjection) for part in vars(self).values())


@dataclass(frozen=True)
class Architecture:
    identity: int  # of the model
    embedding: nn.Module
    layers: list[Layer]
    final_norm: Norm
    head: Projection
    final_softcap: float | None
    activation: Activation
    rotary: nn.Module
    dtype: torch.dtype
    device: torch.device
    width: int
    query_width: int
    key_width: int
    mlp_width: int
    vocabulary: int

    @cached_property
    def plain_embedding(self) -> bool:
        """Whether it only looks rows up, and perhaps scales them."""
        ours = type(self.embedding).__module__.startswith(("torch.nn.", "transformers."))
        return ours and isinstance(self.embedding, nn.Embedding) and not _hooked(self.embedding)

    @cached_property
    def calls_modules(self) -> bool:
        """Whether a pass through the layers runs code that we did not write."""
        return not self.plain_embedding or any(layer.calls_modules for layer in self.layers)

    @property
    def pass_bytes(self) -> int:
        """Of a row in a pass: its float32 residual and every activation of one layer."""
        activations = 3 * self.width + 2 * self.query_width + 4 * self.key_width + 3 * self.mlp_width
        return 4 * self.width + activations * self.dtype.itemsize

    @property
    def cache_bytes(self) -> int:
        """Of a row's keys and values in every layer."""
        return 2 * len(self.layers) * self.key_width * self.dtype.itemsize

    @property
    def layer_flops(self) -> int:
        """Of a row's products in one layer."""
        return 2 * self.width * (2 * self.query_width + 2 * self.key_width + 3 * self.mlp_width)

    def rotations(self, length: int) -> dict[str | None, Rotation]:
        """The model's own tables for a sequence of this length, in float32."""
        rotary = copy.deepcopy(self.rotary)  # long-context variants rewrite their buffers when called
        like = torch.zeros(1, dtype=torch.float32, device=self.device)
        positions = torch.arange(length, device=self.device)[None]
        tables = {}
        for kind in {layer.rotation for layer in self.layers}:
            cos, sin = rotary(like, positions) if kind is None else rotary(like, positions, kind)
            half = cos.shape[-1] // 2
            tables[kind] = Rotation(cos[0, :, :half].contiguous(), sin[0, :, :half].contiguous())
        return tables


def _hooked(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all(map(is_recording_hook, hooks))


def _projections(module: nn.Module, dtype: torch.dtype, *widths: int) -> list[Projection]:
    """The module's output, cut into parts of these widths."""
    cuts = [slice(sum(widths[:i]), sum(widths[: i + 1])) for i in range(len(widths))]
    if (
        type(module) is not nn.Linear
        or type(module.weight) is not nn.Parameter
        or module.weight.dtype != dtype
        or not module.weight.is_contiguous()
        or "forward" in vars(module)
        or _hooked(module)
    ):
        return [ModuleProjection(module, cut) for cut in cuts]
    weight, bias = module.weight.detach(), module.bias
    return [Linear(weight[cut], None if bias is None else bias.detach()[cut]) for cut in cuts]


def _norm(module: Any, family: Family) -> Norm:
    weight: Tensor = module.weight.detach().float()
    return Norm(weight + 1, module.eps) if family.gemma_norms else Norm(weight, module.variance_epsilon)


def _read_layer(layer: Any, config: Any, family: Family, dtype: torch.dtype) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    size, inner = attention.head_dim, config.intermediate_size
    query_width, key_width = config.num_attention_heads * size, config.num_key_value_heads * size

    def whole(module: nn.Module, width: int) -> Projection:
        return _projections(module, dtype, width)[0]

    def norm_if(owner: Any, name: str, present: bool) -> Norm | None:
        return _norm(getattr(owner, name), family) if present else None

    if family.fused:
        query, key, value = _projections(attention.qkv_proj, dtype, query_width, key_width, key_width)
        gate, up = _projections(mlp.gate_up_proj, dtype, inner, inner)
    else:
        query = whole(attention.q_proj, query_width)
        key, value = whole(attention.k_proj, key_width), whole(attention.v_proj, key_width)
        gate, up = whole(mlp.gate_proj, inner), whole(mlp.up_proj, inner)

    # Where the model's attention ignores the cap, as sdpa did before transformers refused to, so must we.
    capped = family.caps_attention and config._attn_implementation != "sdpa"
    mlp_norm = layer.pre_feedforward_layernorm if family.gemma_norms else layer.post_attention_layernorm
    return Layer(
        attention_norm=_norm(layer.input_layernorm, family),
        query=query,
        key=key,
        value=value,
        query_norm=norm_if(attention, "q_norm", hasattr(attention, "q_norm")),
        key_norm=norm_if(attention, "k_norm", hasattr(attention, "k_norm")),
        rotation=attention.layer_type if family.rotation_by_layer_type else None,
        attention=Attention(
            head_size=size,
            scale=attention.scaling,
            window=getattr(config if family.window_in_config else attention, "sliding_window", None),
            softcap=attention.attn_logit_softcapping if capped else None,
        ),
        output=whole(attention.o_proj, config.hidden_size),
        output_norm=norm_if(layer, "post_attention_layernorm", family.gemma_norms),
        mlp_norm=_norm(mlp_norm, family),
        gate=gate,
        up=up,
        down=whole(mlp.down_proj, config.hidden_size),
        down_norm=norm_if(layer, "post_feedforward_layernorm", family.gemma_norms),
    )


def _require_no_skipped_hooks(model: nn.Module, decoder: Any) -> None:
    skipped = [model, decoder, decoder.norm]
    for layer in decoder.layers:
        inner = (*layer.self_attn.named_children(), *layer.mlp.named_children())
        skipped += [layer, *layer.children(), *(part for name, part in inner if not name.endswith("_proj"))]
    for module in skipped:
        if _hooked(module):
            raise BackendError(f"it would skip a forward hook on {type(module).__name__}")


def unpacked_reason(model: Any) -> str | None:
    """Why the packed decoder is not meant for this model, if it is not."""
    if model.config.model_type not in FAMILIES:
        return f"the packed decoder does not know the {model.config.model_type} family"
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or devices == {torch.device("meta")}:
        return "the model is spread over several devices"
    return None


def read_architecture(model: Any) -> Architecture:
    if reason := unpacked_reason(model):
        raise BackendError(reason)
    family, config = FAMILIES[model.config.model_type], model.config.get_text_config()
    decoder = model.get_decoder()
    _require_no_skipped_hooks(model, decoder)
    activation = config.hidden_activation if family.gemma_norms else config.hidden_act
    if activation not in _ACTIVATIONS:
        raise BackendError(f"the packed decoder has no {activation} activation")
    dtype, head = model.dtype, model.get_output_embeddings()
    layers = [
        _read_layer(layer, config, family, dtype) for layer in decoder.layers[: config.num_hidden_layers]
    ]
    size = layers[0].attention.head_size
    return Architecture(
        identity=id(model),
        embedding=decoder.embed_tokens,
        layers=layers,
        final_norm=_norm(decoder.norm, family),
        head=_projections(head, dtype, head.out_features)[0],
        final_softcap=getattr(model.config, "final_logit_softcapping", None),
        activation=_ACTIVATIONS[activation],
        rotary=decoder.rotary_emb,
        dtype=dtype,
        device=model.device,
        width=config.hidden_size,
        query_width=config.num_attention_heads * size,
        key_width=config.num_key_value_heads * size,
        mlp_width=config.intermediate_size,
        vocabulary=head.out_features,
    )
