"""The public operators."""

from pentode.ops.attention import relative_attention
from pentode.ops.batched import bmm, gemm_strided_batched
from pentode.ops.cross_entropy import cross_entropy
from pentode.ops.diagonals import matrix_diag_part, matrix_set_diag
from pentode.ops.elementwise import (
    acosh,
    acosh_grad,
    asin,
    asin_grad,
    assign_sub,
    atan,
    atan2,
    atan_grad,
    inv,
    inv_grad,
    l1_loss,
    logical_or,
    minimum,
    minimum_ad,
    select,
)
from pentode.ops.fake_quant import (
    fake_quant_with_min_max_args,
    fake_quant_with_min_max_args_gradient,
    fake_quant_with_min_max_vars,
    fake_quant_with_min_max_vars_gradient,
    fake_quant_with_min_max_vars_per_channel,
    fake_quant_with_min_max_vars_per_channel_gradient,
)
from pentode.ops.folds import accumulate_nv2, addn, eltwise
from pentode.ops.ggml import ggml_dequantize, ggml_quantize
from pentode.ops.ggml_matmul import ggml_gemm, ggml_gemm_cost, ggml_gemm_facts
from pentode.ops.grouped import dequantize, quantize_grouped
from pentode.ops.norm import layer_norm, rms_norm
from pentode.ops.optimizer_steps import (
    apply_ada_max,
    apply_adadelta,
    apply_adagrad,
    apply_adagrad_da,
    apply_add_sign,
    apply_centered_rms_prop,
    apply_ftrl,
    apply_ftrl_v2,
    apply_gradient_descent,
    apply_power_sign,
    apply_proximal_adagrad,
    apply_proximal_gradient_descent,
    apply_rms_prop,
)
from pentode.ops.packed import quantized_linear
from pentode.ops.position import relative_position_bias, relative_position_bucket
from pentode.ops.softmax import log_softmax, softmax

__all__ = [
    "accumulate_nv2",
    "acosh",
    "acosh_grad",
    "addn",
    "apply_ada_max",
    "apply_adadelta",
    "apply_adagrad",
    "apply_adagrad_da",
    "apply_add_sign",
    "apply_centered_rms_prop",
    "apply_ftrl",
    "apply_ftrl_v2",
    "apply_gradient_descent",
    "apply_power_sign",
    "apply_proximal_adagrad",
    "apply_proximal_gradient_descent",
    "apply_rms_prop",
    "asin",
    "asin_grad",
    "assign_sub",
    "atan",
    "atan2",
    "atan_grad",
    "bmm",
    "cross_entropy",
    "dequantize",
    "eltwise",
    "fake_quant_with_min_max_args",
    "fake_quant_with_min_max_args_gradient",
    "fake_quant_with_min_max_vars",
    "fake_quant_with_min_max_vars_gradient",
    "fake_quant_with_min_max_vars_per_channel",
    "fake_quant_with_min_max_vars_per_channel_gradient",
    "gemm_strided_batched",
    "ggml_dequantize",
    "ggml_gemm",
    "ggml_gemm_cost",
    "ggml_gemm_facts",
    "ggml_quantize",
    "inv",
    "inv_grad",
    "l1_loss",
    "layer_norm",
    "log_softmax",
    "logical_or",
    "matrix_diag_part",
    "matrix_set_diag",
    "minimum",
    "minimum_ad",
    "quantize_grouped",
    "quantized_linear",
    "relative_attention",
    "relative_position_bias",
    "relative_position_bucket",
    "rms_norm",
    "select",
    "softmax",
]
