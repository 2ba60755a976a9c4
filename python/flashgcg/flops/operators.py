"""The class of each torch operator. What is not named here or tagged by torch is unknown, never free."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey

from flashgcg.flops.formulas import FORMULAS, Formula
from flashgcg.flops.ledger import Kind

_MOVEMENT = """
    _assert_async _assert_scalar _assert_tensor_metadata _conj_physical _convert_weight_to_int4pack
    _convert_weight_to_int4pack_for_cpu _copy_from _copy_from_and_resize _efficientzerotensor
    _has_compatible_shallow_copy_type _has_same_storage_numel _index_put_impl _local_scalar_dense
    _new_zeros_with_same_feature_meta _pin_memory _reshape_copy _to_copy _to_dense _unsafe_index _unsafe_view
    arange as_strided as_strided_scatter block_diag cat channel_shuffle clone col2im constant_pad_nd copy
    detach diag_embed diagonal diagonal_scatter embedding empty empty_like empty_permuted empty_strided eye
    fill flip full full_like gather im2col index index_copy index_fill index_put index_select is_pinned
    is_same_size lift_fresh_copy linspace logspace masked_fill masked_scatter masked_select new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like pixel_shuffle pixel_unshuffle put
    record_stream reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave
    replication_pad1d replication_pad2d replication_pad3d resize resize_as roll rot90 scalar_tensor scatter
    select select_scatter set slice slice_scatter split_with_sizes_copy squeeze stack t take to_mkldnn
    transpose tril tril_indices triu triu_indices unfold unsafe_split unsafe_split_with_sizes unsqueeze zero
    zeros zeros_like _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned _pack_padded_sequence
    to_padded_tensor
"""

_ARITHMETIC = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _amp_foreach_non_finite_check_and_unscale _amp_update_scale
    _batch_norm_no_update _batch_norm_with_update _embedding_bag _embedding_bag_forward_only _fused_adam
    _fused_adamw _fused_dropout _fused_rms_norm _fused_sgd _is_all_true _is_any_true _log_softmax
    _log_softmax_backward_data _logcumsumexp _native_batch_norm_legit _native_batch_norm_legit_no_training
    _prelu_kernel _safe_softmax _softmax _softmax_backward_data _thnn_fused_gru_cell _thnn_fused_lstm_cell
    _unique _unique2 _weight_norm_interface adaptive_max_pool2d adaptive_max_pool3d addr all allclose amax
    amin aminmax any argmax argmin avg_pool2d avg_pool3d batch_norm bernoulli binary_cross_entropy
    binary_cross_entropy_with_logits bincount bucketize cauchy celu complex count_nonzero cudnn_batch_norm
    cummax cummin cumprod cumsum dequantize dist elu embedding_dense_backward embedding_renorm equal
    exponential floor_divide gelu geometric glu grid_sampler_2d grid_sampler_3d hardshrink hardsigmoid
    hardswish hardtanh histc huber_loss index_add index_reduce isin kthvalue leaky_relu linalg_vector_norm
    log_normal log_sigmoid log_sigmoid_forward logcumsumexp logsumexp max max_pool2d_with_indices
    max_pool3d_with_indices mean median min mish mode mse_loss multinomial nanmedian nansum native_batch_norm
    native_dropout native_group_norm native_layer_norm nll_loss nll_loss2d nll_loss2d_forward nll_loss_forward
    nonzero nonzero_static norm normal poisson polar prod quantize_per_channel quantize_per_tensor rand
    rand_like randint randint_like randn randn_like random randperm renorm rrelu_with_noise rsub scatter_add
    scatter_reduce searchsorted silu smooth_l1_loss softplus softshrink sort std std_mean sum threshold topk
    trace uniform unique_consecutive unique_dim var var_mean where
"""

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(_MOVEMENT.split(), "movement"),
    **dict.fromkeys(_ARITHMETIC.split(), "arithmetic"),
}

# Their kernels only call other operators, so we look inside as we do for composite ones.
_TRANSPARENT = {"aten::_trilinear", "aten::_euclidean_dist", "transformers::grouped_mm_fallback_backward"}
_FOR_ALL_DEVICES = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)


class Operator(NamedTuple):
    name: str
    kind: Kind
    formula: Formula | None = None
    inner_kernel: DispatchKey | None = None  # run this one and record what it launches instead


def _aten_kind(operator: Any, name: str) -> Kind:
    name = name if name.endswith("__") else name.removesuffix("_")
    if name.startswith("_foreach_") and name != "_foreach_mm":
        return "arithmetic"
    if kind := _KINDS.get(name) or _KINDS.get(name.removesuffix("_backward")):
        return kind
    if operator.is_view or name.endswith("_copy"):
        return "movement"
    # torch tags an operator's plain form, and not always its in-place one.
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
    tags = {tag.name for each in (operator, *overloads) for tag in each.tags}
    return "arithmetic" if tags & {"pointwise", "reduction"} or "upsample_" in name else "unknown"


@cache
def classify(operator: Any) -> Operator:
    if not isinstance(operator, torch._ops.OpOverload):  # flex attention, cond: they run what we cannot see
        return Operator(f"higher_order::{operator.name()}", "unknown")
    name: str = operator._schema.name
    namespace, _, short = name.partition("::")
    if name in FORMULAS:
        return Operator(name, "counted", FORMULAS[name])
    if namespace in ("prim", "profiler"):
        return Operator(name, "movement")
    if namespace == "bitsandbytes" and ("quant" in short or short.startswith("optimizer_update")):
        return Operator(name, "arithmetic")
    kind = _aten_kind(operator, short) if namespace == "aten" else "unknown"
    if kind != "unknown":
        return Operator(name, kind)
    # Under inference_mode, composite operators such as linear and einsum arrive whole.
    keys = [DispatchKey.CompositeImplicitAutograd, *(_FOR_ALL_DEVICES if name in _TRANSPARENT else ())]
    # Calling a key that has no kernel of its own crashes the interpreter.
    found = (key for key in keys if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))
    return Operator(name, kind, inner_kernel=next(found, None))


def registered_formula(kernel: Any) -> Any:
    """What was given to torch's `register_flop_formula` for an operator or a Triton kernel, if anything."""
    from torch.utils.flop_counter import flop_registry  # which imports Triton

    return flop_registry.get(getattr(kernel, "_overloadpacket", kernel))


def by_formula(registered: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    return int(registered(*args, **kwargs, out_val=result))
