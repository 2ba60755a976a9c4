"""The multiply-adds of each counted torch operator, from the arguments and results of one launch."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from torch import Tensor

Formula = Callable[[Sequence[Any], Any], int]  # (positional arguments, result) -> multiply-adds


def _product(left: int) -> Formula:
    """Each output is a sum along the last dimension of argument `left`, however the weights are stored."""

    def formula(args: Sequence[Any], out: Tensor) -> int:
        return out.numel() * int(args[left].shape[-1])

    return formula


def _bitsandbytes(args: Sequence[Any], out: Any) -> int:
    """The product comes alone, beside the outliers' columns, or in the last argument. Outliers count once."""
    product = args[-1] if out is None else out[0] if isinstance(out, tuple) else out
    return int(product.numel() * args[0].shape[-1])


def _summed_batches(args: Sequence[Any], _out: Tensor) -> int:
    return int(args[1].numel() * args[2].shape[-1])


def _grouped(offsets_at: int) -> Formula:
    """The offsets cut one dimension into groups. What lies past the last offset is not computed."""

    def formula(args: Sequence[Any], out: Tensor) -> int:
        left, right = args[0], args[1]
        offsets = args[offsets_at] if len(args) > offsets_at else None
        rows, depth, columns = left.shape[-2], left.shape[-1], right.shape[-1]
        if offsets is None:
            return int(out.numel() * depth)
        used = int(offsets[-1]) if len(offsets) else 0
        if left.ndim == 3:
            return int(rows * depth * used)
        return int(used * columns * (depth if right.ndim == 3 else rows))

    return formula


def _convolution(args: Sequence[Any], out: Tensor) -> int:
    x, weight, transposed = args[0], args[1], args[6]
    return int((x if transposed else out).numel() * prod(weight.shape[1:]))


def _plain_convolution(args: Sequence[Any], out: Tensor) -> int:
    return int(out.numel() * prod(args[1].shape[1:]))


def _convolution_backward(args: Sequence[Any], _out: Any) -> int:
    gradient, x, weight, transposed, wanted = args[0], args[1], args[2], args[7], args[10]
    return int((x if transposed else gradient).numel() * prod(weight.shape[1:]) * sum(wanted[:2]))


def _attention(args: Sequence[Any], _out: Any) -> int:
    """Every query head against every key, masked or not, as the eager products have it."""
    queries, keys, values = args[:3]
    return int(prod(queries.shape[:-1]) * keys.shape[-2] * (queries.shape[-1] + values.shape[-1]))


def _attention_backward(args: Sequence[Any], out: Any) -> int:
    """The four products of eager attention's backward. Scores that a fused kernel recomputes are left out."""
    return 2 * _attention(args[1:], out)


def _fused_attention_block(queries: Tensor, keys: Tensor) -> int:
    width = queries.shape[-1]
    return 2 * (queries.numel() + keys.numel()) * width + 2 * queries.numel() * keys.shape[-2]


def _encoder_layer(args: Sequence[Any], _out: Tensor) -> int:
    x, inner = args[0], args[14].shape[0]
    return int(_fused_attention_block(x, x) + 2 * x.numel() * inner)


def _lstm_layer(args: Sequence[Any], _out: Any) -> int:
    return int(prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel()))


def _triangular_solve(args: Sequence[Any], out: Tensor) -> int:
    """Substitution: an unknown takes one product with each unknown before it."""
    return out.numel() * int(args[0].shape[-1] - 1) // 2


def _each(names: str, formula: Formula) -> dict[str, Formula]:
    return {name if "::" in name else f"aten::{name}": formula for name in names.split()}


_SDPA = (
    "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention fused_attention_overrideable"
)

FORMULAS: dict[str, Formula] = {
    **_each(
        "mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 mkldnn_linear _mixed_dtypes_linear", _product(0)
    ),
    **_each("_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu", _product(0)),
    **_each("_weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit", _product(0)),
    **_each("mkldnn::_linear_pointwise mkl::_mkl_linear onednn::qlinear_pointwise", _product(0)),
    **_each("quantized::linear quantized::linear_relu quantized::linear_dynamic", _product(0)),
    **_each("quantized::linear_relu_dynamic quantized::linear_dynamic_fp16 quantized::matmul", _product(0)),
    **_each("bitsandbytes::int8_linear_matmul bitsandbytes::int8_scaled_mm", _bitsandbytes),
    **_each("bitsandbytes::int8_mixed_scaled_mm", _bitsandbytes),
    **_each("bitsandbytes::gemv_4bit bitsandbytes::gemm_4bit", _bitsandbytes),
    **_each("addmm addmm_ _addmm_activation baddbmm baddbmm_ addmv addmv_", _product(1)),
    **_each("addbmm addbmm_", _summed_batches),
    **_each("_grouped_mm transformers::grouped_mm_fallback", _grouped(2)),
    **_each("_scaled_grouped_mm", _grouped(4)),
    **_each("convolution _convolution", _convolution),
    **_each("mkldnn_convolution cudnn_convolution mkldnn::_convolution_pointwise", _plain_convolution),
    **_each("convolution_backward", _convolution_backward),
    **{f"aten::_scaled_dot_product_{name}": _attention for name in _SDPA.split()},
    **{f"aten::_scaled_dot_product_{name}_backward": _attention_backward for name in _SDPA.split()},
    **_each("_scaled_dot_product_attention_math_for_mps", _attention),
    "aten::linalg_solve_triangular": _triangular_solve,
    "aten::_native_multi_head_attention": lambda args, _: _fused_attention_block(args[0], args[1]),
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
    "aten::mkldnn_rnn_layer": _lstm_layer,
    "aten::mkldnn_rnn_layer_backward": lambda args, out: 2 * _lstm_layer(args, out),
}
