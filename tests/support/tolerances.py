"""Earned tolerances for whole models: a small multiple of the error that the steps' own roundings cause in a twin."""

from dataclasses import replace

import torch

from pentode.backends.twin import TwinBackend, layers
from pentode.formats import BLOCK
from pentode.ir.plan import Attend, DecodeAttention, Linear, Matrix
from support.backends import TWIN
from support.checkpoints import random_model, random_t5

SMALL_TERMS = "epsilon", "one bias entry", "newest key"
_FLOAT32_ERROR = 2e-6  # from the order of sums


def sensitive_t5(folder, **fields):
    """Its biases are as large as trained ones. The usual epsilon would be lost in any rounding."""
    model = random_t5(folder, layer_norm_epsilon=0.2, **fields)
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name:
            weight.normal_(std=2)[:2] = 2  # the nearest keys matter most
    model.save_pretrained(folder)
    return model


def off_centre_model(folder, family, width, heads, hidden, layers, outlier=None):
    """In its decoder, each sublayer leaves a residual whose mean dwarfs its deviation."""
    sizes = {"d_model": width, "decoder_attention_heads": heads, "decoder_ffn_dim": hidden, "decoder_layers": layers}
    sizes |= {"encoder_attention_heads": heads, "encoder_layers": 1, "max_position_embeddings": 320}
    model = random_model(folder, family, **sizes, init_std=width**-0.5)
    for name, weight in model.get_decoder().named_parameters():
        if name.endswith(("out_proj.bias", "fc2.bias")):
            weight += 200
        if outlier and name.endswith("layers.0.self_attn_layer_norm.weight"):
            weight[3] = outlier
    model.save_pretrained(folder)
    return model


class ExactTwin(TwinBackend):
    """It rounds nothing but the KV cache. It may leave out one of the `SMALL_TERMS`, as a faulty kernel would."""

    def __init__(self, without=None):
        super().__init__(TWIN.device)
        self._without = without

    def activation_dtype(self, dtype):
        return torch.float32

    def compile(self, plan):
        return super().compile([self._faulty(step) for step in plan] if self._without else plan)

    def _faulty(self, step):
        if self._without == "epsilon":
            return replace(step, norm=replace(step.norm, epsilon=0.0)) if getattr(step, "norm", None) else step
        if not (isinstance(step, DecodeAttention) or (isinstance(step, Attend) and step.causal)) or step.bias is None:
            return step
        bias, own = step.bias.clone(), step.bias.shape[1] // 2
        if self._without == "newest key":
            bias[:, own] = -1e4  # and not minus infinity, so that a first position still has its only key
        else:
            bias[0, own + 1] = 0
        return replace(step, bias=bias)


class RoundingTwin(TwinBackend):
    """It rounds the operands of each matmul as far as its step allows."""

    def __init__(self):
        super().__init__(TWIN.device)

    def compile(self, plan):
        def run():
            for step in plan:
                TWIN.compile([_rounded(step) if isinstance(step, Linear) else step])()

        return run


def _rounded(step):
    x, weight = layers.normed(step.x, step.norm), step.weight
    if step.normed is not None:
        step.normed.copy_(x)
    if step.may_round_input:
        blocks = x.unflatten(1, (-1, BLOCK))
        scales = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
        x = ((blocks / scales).round() * scales).flatten(1)
    if weight.is_packed:
        values = _to_precision(weight.format.decode(weight.data), step.precision)
        weight = Matrix(weight.rows, weight.columns, torch.float32, values)
    return replace(step, x=_to_precision(x, step.precision), norm=None, normed=None, weight=weight)


def _to_precision(x, dtype):
    """With float32's range, as TF32 has."""
    mantissa, exponent = x.frexp()
    return mantissa.to(dtype).float().ldexp(exponent)


def errors(got, exact):
    """The root mean square and the worst, each relative to that of the exact values."""
    difference, exact = got.double().cpu() - exact.double(), exact.double()
    return float(difference.norm() / exact.norm()), float(difference.abs().max() / exact.abs().max())


def assert_as_precise(got, rounded, exact):
    """`rounded` is the `RoundingTwin`'s result, and `exact` is the `ExactTwin`'s."""
    assert got.shape == exact.shape
    for kind, factor, ours, twins in zip(
        ("RMS", "worst"), (2, 3), errors(got, exact), errors(rounded, exact), strict=True
    ):
        allowed = factor * max(twins, _FLOAT32_ERROR)
        assert ours <= allowed, f"the {kind} error is {ours:.3g}, and {allowed:.3g} is allowed"
