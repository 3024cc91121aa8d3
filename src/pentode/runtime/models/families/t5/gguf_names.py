"""llama.cpp's names for a T5's tensors and settings."""

import re

from pentode.runtime.models import names
from pentode.runtime.models.families.t5.family import NAMES
from pentode.runtime.models.names import CROSS_ATTENTION, FEED_FORWARD, SELF_ATTENTION, SUBLAYERS, Sublayer, weight_of

WHOLE, ENCODER = "t5", "t5encoder"  # the architectures
FIRST_GATE = "enc.blk.0.ffn_gate.weight"  # no key says whether a model is gated
# Keys, and the fields of config.json that they give. {} is the architecture. A later key overrides an earlier one.
KEYS = {
    "{}.block_count": "num_layers",
    "{}.decoder_block_count": "num_decoder_layers",
    "{}.attention.head_count": "num_heads",
    "{}.attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
    "{}.decoder_start_token_id": "decoder_start_token_id",
    "{}.classifier.output_labels": "id2label",
    "tokenizer.ggml.eos_token_id": "eos_token_id",
    "tokenizer.ggml.padding_token_id": "pad_token_id",
    "pentode.pad_token_id": "pad_token_id",
    "pentode.activation": "dense_act_fn",
    "pentode.problem_type": "problem_type",
    "pentode.max_distance": "relative_attention_max_distance",
}

_STACKS = {"enc": "encoder", "dec": "decoder"}
_KINDS = {"attn": SELF_ATTENTION, "cross_attn": CROSS_ATTENTION, "ffn": FEED_FORWARD}
_ROLES = {"rel_b": "position_bias", "up": "gated_up"}  # the others are spelt alike
_OUTSIDE_LAYERS = {
    "token_embd.weight": names.EMBEDDING,
    "dec.token_embd.weight": names.DECODER_EMBEDDING,  # which llama.cpp does not have
    "output.weight": names.HEAD,
    **dict(zip(("cls.weight", "cls.bias", "cls.output.weight", "cls.output.bias"), names.CLASSIFIER, strict=True)),
    **{f"{short}.output_norm.weight": weight_of(NAMES.final_norm, stack) for short, stack in _STACKS.items()},
}
_SHORT_NAMES = {long: short for short, long in (_STACKS | _KINDS | _ROLES | _OUTSIDE_LAYERS).items()}
_IN_LAYER = re.compile(r"(enc|dec)\.blk\.(\d{1,4})\.(attn|ffn|cross_attn)_(\w+)\.weight", re.ASCII)


def checkpoint_name(name: str, is_gated: bool) -> str:
    """One that is not known stays as it is, to be refused."""
    if not (parts := _IN_LAYER.fullmatch(name)) or (parts[1], parts[3]) == ("enc", "cross_attn"):
        return _OUTSIDE_LAYERS.get(name, name)
    sublayer = Sublayer(_STACKS[parts[1]], int(parts[2]), _KINDS[parts[3]])
    role = "up" if parts[4] == "up" and not is_gated else _ROLES.get(parts[4], parts[4])
    return NAMES.weight(sublayer, role) if role in NAMES.roles[sublayer.kind] else name


def gguf_name(name: str) -> str:
    if name in _SHORT_NAMES:
        return _SHORT_NAMES[name]
    stack, _, layer, _, place = name.split(".")[:5]
    sublayer = Sublayer(stack, int(layer), kind := SUBLAYERS[stack][int(place)])
    role = next(role for role in NAMES.roles[kind] if NAMES.weight(sublayer, role) == name)
    return f"{_SHORT_NAMES[stack]}.blk.{layer}.{_SHORT_NAMES[kind]}_{_SHORT_NAMES.get(role, role)}.weight"
