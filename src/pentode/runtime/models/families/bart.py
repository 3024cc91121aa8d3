"""BART. The families that derive from it in transformers have its config's fields and its tensors' names.

Old configs also have normalize_before, static_position_embeddings and the like. As in transformers, the model type
decides those.
"""

from pentode.core.errors import ModelError
from pentode.formula.activations import ACTIVATIONS
from pentode.runtime.models.fields import Fields
from pentode.runtime.models.names import CROSS_ATTENTION, FEED_FORWARD, SELF_ATTENTION, Names
from pentode.runtime.models.spec import MAX_DEPTH, MAX_HEAD_SIZE, Absolute, Config, Family, Layers


def position_count(fields: Fields) -> int:
    return fields.integer("max_position_embeddings", 1024)


def _attention(module: str) -> dict[str, str]:
    return {"norm": f"{module}_layer_norm", "o": f"{module}.out_proj"} | {x: f"{module}.{x}_proj" for x in "qkv"}


def _layers(fields: Fields, stack: str, width: int) -> Layers:
    heads = fields.integer(f"{stack}_attention_heads", 16)
    if width % heads or width // heads > MAX_HEAD_SIZE:
        raise ModelError(
            f"{fields.where}: {stack}_attention_heads ({heads}) must divide d_model ({width}) "
            f"into heads of at most {MAX_HEAD_SIZE}"
        )
    depth = fields.integer(f"{stack}_layers", 12, most=MAX_DEPTH)
    return Layers(depth, heads, width // heads, fields.integer(f"{stack}_ffn_dim", 4096))


def _read(family: Family, fields: Fields) -> Config:
    width = fields.integer("d_model", 1024)
    return Config(
        family,
        vocabulary=fields.integer("vocab_size"),
        width=width,
        encoder=_layers(fields, "encoder", width),
        decoder=_layers(fields, "decoder", width),
        positions=family.positions(fields),
        epsilon=1e-5,
        activation=fields.one_of("activation_function", ACTIVATIONS, "gelu"),
        tied=fields.flag("tie_word_embeddings", True),
        scales_embedding=fields.flag("scale_embedding", False),
    )


BART = Family(
    name="BART",
    model_types=("bart",),
    names=Names(
        wrapper="model",
        sublayer="{stack}.layers.{layer}",
        roles={
            SELF_ATTENTION: _attention("self_attn"),
            CROSS_ATTENTION: _attention("encoder_attn"),
            FEED_FORWARD: {"norm": "final_layer_norm", "up": "fc1", "down": "fc2"},
        },
        final_norm="{stack}.layer_norm",
        embedding_norm="{stack}.layernorm_embedding",
        positions="{stack}.embed_positions",
        unused=("coder.version", "embed_positions._float_tensor", "embed_positions.weights"),  # from fairseq
    ),
    defaults={"vocab_size": 50265, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2},
    read=_read,
    positions=lambda fields: Absolute(position_count(fields), offset=2),
    has_layer_norm=True,
    is_post_norm=True,
    has_biases=True,
    scales_scores=True,
    norms_embedding=True,
    has_logits_bias=True,
)
