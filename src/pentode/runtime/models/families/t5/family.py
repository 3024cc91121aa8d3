"""T5's config and its tensors' names."""

from pentode.core.buckets import first_distances
from pentode.core.errors import ArgumentError, ModelError
from pentode.formula.activations import ACTIVATIONS
from pentode.runtime.models.fields import Fields
from pentode.runtime.models.names import CROSS_ATTENTION, FEED_FORWARD, SELF_ATTENTION, Names
from pentode.runtime.models.spec import MAX_DEPTH, MAX_HEAD_SIZE, Config, Family, Layers, Relative

USUAL_MAX_DISTANCE = 128
# By these a config with no model type is known.
ARCHITECTURES = [
    family + kind
    for family in ("T5", "MT5", "UMT5")
    for kind in ("ForConditionalGeneration", "WithLMHeadModel", "Model", "EncoderModel", "ForSequenceClassification")
]


def require_t5(config: Config, user: str, where: str) -> Relative:
    """For a `user` that takes no other family. It returns the positions."""
    if config.family is not T5:
        raise ModelError(f"{user} takes only a T5, mT5 or UMT5, and {where} is of the {config.family.name} family")
    assert isinstance(config.positions, Relative)
    return config.positions


def _sublayer(module: str, roles: dict[str, str]) -> dict[str, str]:
    return {"norm": "layer_norm"} | {role: f"{module}.{name}" for role, name in roles.items()}


def _positions(fields: Fields) -> Relative:
    buckets = fields.integer("relative_attention_num_buckets", 32, most=1024)
    max_distance = fields.integer("relative_attention_max_distance", USUAL_MAX_DISTANCE, most=2**16)
    try:
        for bidirectional in (True, False):
            first_distances(buckets, max_distance, bidirectional)
    except ArgumentError as error:
        raise ModelError(f"{fields.where}: {error}") from None
    return Relative(buckets, max_distance)


def _scales_output(fields: Fields, tied: bool) -> bool | None:
    """Up to transformers 4 a tied head was a scaled one. Version 5 writes the tie flag as true for every model."""
    major = str(fields.values.get("transformers_version")).split(".")[0]
    if fields.has("scale_decoder_outputs") or not (major.isdecimal() and int(major) >= 5):
        return fields.flag("scale_decoder_outputs", tied)
    return None if tied and fields.values.get("model_type") != "mt5" else False


def _read(family: Family, fields: Fields) -> Config:
    """An absent field has T5-small's value."""
    encoder = Layers(
        depth=fields.integer("num_layers", 6, most=MAX_DEPTH),
        heads=fields.integer("num_heads", 8),
        head_size=fields.integer("d_kv", 64, most=MAX_HEAD_SIZE),
        feed_forward_width=fields.integer("d_ff", 2048),
    )
    tied, projection = fields.flag("tie_word_embeddings", True), fields.text("feed_forward_proj", "relu")
    implied = "gelu_new" if projection == "gated-gelu" else projection.split("-")[-1]
    return Config(
        family,
        vocabulary=fields.integer("vocab_size", 32128),
        width=fields.integer("d_model", 512),
        encoder=encoder,
        decoder=encoder._replace(depth=fields.integer("num_decoder_layers", encoder.depth, least=0, most=MAX_DEPTH)),
        positions=family.positions(fields),
        epsilon=fields.small_number("layer_norm_epsilon", 1e-6),
        activation=fields.one_of("dense_act_fn", ACTIVATIONS, implied),
        tied=tied,
        scales_output=_scales_output(fields, tied),
    )


_ATTENTION = {"q": "q", "k": "k", "v": "v", "o": "o"}
NAMES = Names(
    wrapper="transformer",
    sublayer="{stack}.block.{layer}.layer.{place}",
    roles={
        SELF_ATTENTION: _sublayer("SelfAttention", _ATTENTION | {"position_bias": "relative_attention_bias"}),
        CROSS_ATTENTION: _sublayer("EncDecAttention", _ATTENTION),
        FEED_FORWARD: _sublayer("DenseReluDense", {"up": "wi", "gate": "wi_0", "gated_up": "wi_1", "down": "wo"}),
    },
    final_norm="{stack}.final_layer_norm",
    unused=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",),
)
T5 = Family("T5", ("t5", "mt5", "umt5"), NAMES, {"pad_token_id": 0, "eos_token_id": 1}, _read, _positions)
