"""An encoder in one file with no config, as image and video models ship it."""

import re
from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor

from pentode.core.errors import ModelError
from pentode.runtime.files.float8 import with_scales
from pentode.runtime.models.checkpoint import Checkpoint, renamed
from pentode.runtime.models.config import parse_config
from pentode.runtime.models.families.t5.family import NAMES
from pentode.runtime.models.families.t5.inferred import inferred_fields
from pentode.runtime.models.names import EMBEDDING, FEED_FORWARD, SELF_ATTENTION, Sublayer, weight_of

Held = TypeVar("Held")

SPIECE = "spiece_model"  # the bytes of a spiece.model, in some files

# By these an encoder is found under any prefix: in transformers' names, and in Wan's.
_LANDMARKS = (
    NAMES.weight(Sublayer("encoder", 0, SELF_ATTENTION), "position_bias"),
    "blocks.0.pos_embedding.embedding.weight",
)
_WAN_OUTSIDE_LAYERS = {"token_embedding.weight": EMBEDDING, "norm.weight": weight_of(NAMES.final_norm, "encoder")}
_WAN_IN_LAYER = re.compile(r"blocks\.(\d{1,4})\.(.+)\.weight", re.ASCII)
_WAN_ROLES = {f"attn.{role}": (SELF_ATTENTION, role) for role in "qkvo"} | {
    "pos_embedding.embedding": (SELF_ATTENTION, "position_bias"),
    "norm1": (SELF_ATTENTION, "norm"),
    "norm2": (FEED_FORWARD, "norm"),
    "ffn.gate.0": (FEED_FORWARD, "gate"),
    "ffn.fc1": (FEED_FORWARD, "gated_up"),
    "ffn.fc2": (FEED_FORWARD, "down"),
}


def lone_encoder(tensors: Mapping[str, Tensor], where: str) -> Checkpoint:
    inside = t5_among(tensors, where)
    if any(name.startswith("decoder.") for name in inside):
        raise ModelError(f"{where} holds a decoder, which needs its config.json: give the folder that holds both")
    weights = {name: x for name, x in with_scales(inside, where).items() if name != SPIECE}
    weights = renamed(weights, from_wan, where)
    return Checkpoint(parse_config(inferred_fields(weights, where), {}, where), weights, where)


def t5_among(tensors: Mapping[str, Held], where: str) -> dict[str, Held]:
    """The tensors under the one prefix that holds a T5 encoder."""
    prefixes = [name.removesuffix(end) for name in tensors for end in _LANDMARKS if name.endswith(end)]
    if len(prefixes) != 1:
        found = f"T5 encoders under each of {', '.join(map(repr, prefixes))}" if prefixes else "no T5 encoder"
        raise ModelError(f"{where} holds {found}, and must hold one")
    return {name.removeprefix(prefixes[0]): x for name, x in tensors.items() if name.startswith(prefixes[0])}


def from_wan(name: str) -> str:
    if not (parts := _WAN_IN_LAYER.fullmatch(name)):
        return _WAN_OUTSIDE_LAYERS.get(name, name)
    if parts[2] not in _WAN_ROLES:
        return name
    kind, role = _WAN_ROLES[parts[2]]
    return NAMES.weight(Sublayer("encoder", int(parts[1]), kind), role)
