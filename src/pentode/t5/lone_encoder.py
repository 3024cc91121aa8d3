"""An encoder in one file with no config, as image and video models ship it."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from pentode.core.errors import ModelError
from pentode.files.stored import Float8, Stored
from pentode.t5 import checkpoint as names
from pentode.t5.checkpoint import FEED_FORWARD, SELF_ATTENTION, Checkpoint, Sublayer
from pentode.t5.config import parse_config
from pentode.t5.inferred import inferred_fields

SPIECE = "spiece_model"  # the bytes of a spiece.model, in some files

# By these an encoder is found under any prefix: in transformers' names, and in Wan's.
_LANDMARKS = Sublayer("encoder", 0, SELF_ATTENTION).bias_table, "blocks.0.pos_embedding.embedding.weight"
_WAN_OUTSIDE_LAYERS = {"token_embedding.weight": names.EMBEDDING, "norm.weight": names.final_norm("encoder")}
_WAN_IN_LAYER = re.compile(r"blocks\.(\d{1,4})\.(.+)\.weight", re.ASCII)

_FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
_WEIGHT_SCALES = "scale_weight", "weight_scale"
_FOR_FLOAT8_ARITHMETIC = "scale_input", "input_scale", "comfy_quant"  # Pentode's is wider, and needs none
_MARKER = "scaled_fp8"


def lone_encoder(tensors: Mapping[str, Tensor], where: str) -> Checkpoint:
    prefixes = [name.removesuffix(end) for name in tensors for end in _LANDMARKS if name.endswith(end)]
    if len(prefixes) != 1:
        found = f"T5 encoders under each of {', '.join(map(repr, prefixes))}" if prefixes else "no T5 encoder"
        raise ModelError(f"{where} holds {found}, and must hold one")
    inside = {name.removeprefix(prefixes[0]): x for name, x in tensors.items() if name.startswith(prefixes[0])}
    if any(name.startswith("decoder.") for name in inside):
        raise ModelError(f"{where} holds a decoder, which needs its config.json: give the folder that holds both")
    weights = {name: x for name, x in _with_scales(inside).items() if name not in (SPIECE, _MARKER)}
    weights = names.renamed(weights, _from_wan, where)
    return Checkpoint(parse_config(inferred_fields(weights, where), {}, where), weights, where)


def _with_scales(tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """Any scale that is not one number for a float8 weight stays as it is, to be refused."""
    weights: dict[str, Stored] = dict(tensors)
    for name, data in tensors.items():
        if data.dtype in _FLOAT8 and name.endswith(".weight"):
            layer, scale = name.removesuffix("weight"), 1.0
            found = [layer + end for end in _WEIGHT_SCALES if layer + end in tensors]
            if len(found) == 1 and tensors[found[0]].numel() == 1 and tensors[found[0]].is_floating_point():
                scale = float(tensors[found[0]])
                del weights[found[0]]
            for end in _FOR_FLOAT8_ARITHMETIC:
                weights.pop(layer + end, None)
            weights[name] = Float8(data, scale)
    return weights


def _from_wan(name: str) -> str:
    if not (parts := _WAN_IN_LAYER.fullmatch(name)):
        return _WAN_OUTSIDE_LAYERS.get(name, name)
    attention, feed_forward = (Sublayer("encoder", int(parts[1]), kind) for kind in (SELF_ATTENTION, FEED_FORWARD))
    known = {f"attn.{role}": attention.matrix(role) for role in "qkvo"} | {
        "pos_embedding.embedding": attention.bias_table,
        "norm1": attention.norm,
        "norm2": feed_forward.norm,
        "ffn.gate.0": feed_forward.matrix("wi_0"),
        "ffn.fc1": feed_forward.matrix("wi_1"),
        "ffn.fc2": feed_forward.matrix("wo"),
    }
    return known.get(parts[2], name)
