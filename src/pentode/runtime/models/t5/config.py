"""What config.json says of a T5, checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pentode.core.buckets import first_distances
from pentode.core.errors import ArgumentError, ModelError
from pentode.formula.activations import ACTIVATIONS
from pentode.runtime.options import MAX_END_TOKENS

USUAL_MAX_DISTANCE = 128
_MODEL_TYPES = ("t5", "mt5", "umt5")
_ARCHITECTURES = [
    family + kind
    for family in ("T5", "MT5", "UMT5")
    for kind in ("ForConditionalGeneration", "WithLMHeadModel", "Model", "EncoderModel", "ForSequenceClassification")
]
TOKEN_FIELDS = "pad_token_id", "eos_token_id", "bos_token_id", "decoder_start_token_id"


@dataclass(frozen=True)
class Config:
    """Gating, bias tables and the presence of a decoder are not here: configs misreport them, and tensors do not."""

    vocabulary: int
    width: int
    heads: int
    head_size: int
    feed_forward_width: int
    encoder_layers: int
    decoder_layers: int
    buckets: int
    max_distance: int
    epsilon: float
    activation: str
    tied: bool  # the embedding may stand in for an absent head
    # Whether the head's input is multiplied by width ** -0.5. None: only if the head turns out to be the embedding.
    scales_output: bool | None
    start_token: int
    end_tokens: tuple[int, ...]
    pad_token: int
    labels: tuple[str, ...] = ()  # if the checkpoint turns out to have a classification head
    problem_type: str | None = None

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size


def parse_config(config: Mapping[str, Any], generation_config: Mapping[str, Any], where: str) -> Config:
    """An absent field takes the default of transformers, which is T5-small's value."""
    _require_t5(config, where)
    overrides = {name: generation_config[name] for name in TOKEN_FIELDS if generation_config.get(name) is not None}
    fields = _Fields({**config, **overrides}, where)

    vocabulary = fields.integer("vocab_size", 32128)
    encoder_layers = fields.integer("num_layers", 6, most=1024)
    tied = fields.flag("tie_word_embeddings", True)
    pad_token = fields.integer("pad_token_id", 0, least=-100)
    start_field = "decoder_start_token_id" if fields.has("decoder_start_token_id") else "bos_token_id"
    projection = fields.text("feed_forward_proj", "relu")
    activation = fields.text("dense_act_fn", "gelu_new" if projection == "gated-gelu" else projection.split("-")[-1])
    if activation not in ACTIVATIONS:
        raise ModelError(f"{where}: the activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
    buckets = fields.integer("relative_attention_num_buckets", 32, most=1024)
    max_distance = fields.integer("relative_attention_max_distance", USUAL_MAX_DISTANCE, most=2**16)
    try:
        for bidirectional in (True, False):
            first_distances(buckets, max_distance, bidirectional)
    except ArgumentError as error:
        raise ModelError(f"{where}: {error}") from None

    return Config(
        vocabulary=vocabulary,
        width=fields.integer("d_model", 512),
        heads=fields.integer("num_heads", 8),
        head_size=fields.integer("d_kv", 64, most=256),
        feed_forward_width=fields.integer("d_ff", 2048),
        encoder_layers=encoder_layers,
        decoder_layers=fields.integer("num_decoder_layers", encoder_layers, least=0, most=1024),
        buckets=buckets,
        max_distance=max_distance,
        epsilon=fields.small_number("layer_norm_epsilon", 1e-6),
        activation=activation,
        tied=tied,
        scales_output=_scales_output(config, fields, tied),
        start_token=fields.tokens(start_field, pad_token, vocabulary, most=1)[0],
        pad_token=pad_token,
        end_tokens=fields.tokens("eos_token_id", 1, vocabulary, most=MAX_END_TOKENS),
        labels=_labels(config.get("id2label")),
        problem_type=fields.text("problem_type", "") or None,
    )


def with_special_ids(config: Config, settings: Mapping[str, Any], where: str) -> Config:
    """Any that these settings omit stay as they are."""
    fields = _Fields(settings, where)
    ends = fields.tokens("eos_token_id", 0, config.vocabulary, MAX_END_TOKENS)
    return replace(
        config,
        start_token=fields.tokens("decoder_start_token_id", config.start_token, config.vocabulary, most=1)[0],
        end_tokens=ends if fields.has("eos_token_id") else config.end_tokens,
        pad_token=fields.integer("pad_token_id", config.pad_token, least=-100),
    )


def _labels(names: object) -> tuple[str, ...]:
    """From id2label, or from a GGUF's list."""
    if isinstance(names, Mapping):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number), f"LABEL_{number}") for number in range(len(names))]
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def _scales_output(config: Mapping[str, Any], fields: "_Fields", tied: bool) -> bool | None:
    """Up to transformers 4 a tied head was a scaled one. Version 5 writes the tie flag as true for every model."""
    major = str(config.get("transformers_version")).split(".")[0]
    if "scale_decoder_outputs" in config or not (major.isdecimal() and int(major) >= 5):
        return fields.flag("scale_decoder_outputs", tied)
    return None if tied and config.get("model_type") != "mt5" else False


def _require_t5(config: Mapping[str, Any], where: str) -> None:
    model_type, architectures = config.get("model_type"), config.get("architectures")
    architecture = architectures[0] if isinstance(architectures, list) and architectures else None
    if model_type in _MODEL_TYPES or (model_type is None and architecture in _ARCHITECTURES):
        # A subclass of T5 is fine if its tensors are T5's. Chronos-Bolt's are not, and deserves a plain answer.
        if "ChronosBolt" not in str(architecture):
            return
        model_type = None
    found = model_type or architecture
    said = f"describes {found!r}, which is not a T5 model" if found else "does not say that it is a T5 model"
    raise ModelError(f"{where} {said}: Pentode runs the model types {', '.join(_MODEL_TYPES)}")


class _Fields:
    """Typed access to a JSON object, in which null means absent."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self._values, self._where = values, where

    def integer(self, name: str, default: int, least: int = 1, most: int = 2**24) -> int:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value <= most and value == int(value)

        return int(self._get(name, default, is_valid, f"an integer from {least} to {most}"))

    def tokens(self, name: str, default: int, vocabulary: int, most: int) -> tuple[int, ...]:
        """One id, or a list of them."""
        value = self._values.get(name)
        listed = value if isinstance(value, list | tuple) and 0 < len(value) <= most else [value]
        return tuple(_Fields({name: x}, self._where).integer(name, default, 0, vocabulary - 1) for x in listed)

    def has(self, name: str) -> bool:
        return self._values.get(name) is not None

    def small_number(self, name: str, default: float) -> float:
        return float(self._get(name, default, lambda v: type(v) in (int, float) and 0 <= v <= 1, "from 0 to 1"))

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._get(name, default, lambda value: isinstance(value, bool), "true or false"))

    def text(self, name: str, default: str) -> str:
        return str(self._get(name, default, lambda value: isinstance(value, str), "a string"))

    def _get(self, name: str, default: object, is_valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self._values[name] if self.has(name) else default
        if not is_valid(value):
            raise ModelError(f"{self._where}: {name} must be {wanted}, not {value!r}")
        return value
