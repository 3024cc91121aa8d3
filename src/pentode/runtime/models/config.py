"""From a config.json to its family, and to a checked Config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pentode.core.errors import ModelError
from pentode.runtime.models.families import FAMILIES, t5
from pentode.runtime.models.fields import Fields
from pentode.runtime.models.spec import Config, Family
from pentode.runtime.options import MAX_END_TOKENS

_TOKEN_FIELDS = "pad_token_id", "eos_token_id", "bos_token_id", "decoder_start_token_id"
_BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}


def parse_config(config: Mapping[str, Any], generation_config: Mapping[str, Any], where: str) -> Config:
    family = _family_of(config, where)
    fields = Fields({**family.defaults, **{name: x for name, x in config.items() if x is not None}}, where)
    parsed = family.read(family, fields)

    overrides = {name: generation_config[name] for name in _TOKEN_FIELDS if generation_config.get(name) is not None}
    rest = Fields({**fields.values, **overrides}, where)
    pad_token = rest.integer("pad_token_id", least=-100)
    start_field = "decoder_start_token_id" if rest.has("decoder_start_token_id") else "bos_token_id"
    return replace(
        parsed,
        start_token=rest.tokens(start_field, pad_token, parsed.vocabulary, most=1)[0],
        end_tokens=rest.tokens("eos_token_id", family.defaults["eos_token_id"], parsed.vocabulary, MAX_END_TOKENS),
        pad_token=pad_token,
        labels=_labels(config.get("id2label")),
        problem_type=rest.text("problem_type", "") or None,
        fields=fields.used,
    )


def with_special_ids(config: Config, settings: Mapping[str, Any], where: str) -> Config:
    """Any that these settings omit stay as they are."""
    fields = Fields(settings, where)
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


def _family_of(config: Mapping[str, Any], where: str) -> Family:
    model_type, architectures = config.get("model_type"), config.get("architectures")
    architecture = architectures[0] if isinstance(architectures, list) and architectures else None
    # A subclass is fine if its tensors are the family's. Chronos-Bolt's are not, and deserves a plain answer.
    if "ChronosBolt" in str(architecture):
        model_type = None
    elif model_type is None and architecture in t5.ARCHITECTURES:
        return t5.T5
    if family := _BY_MODEL_TYPE.get(str(model_type)):
        return family
    said = f"describes {found!r}" if (found := model_type or architecture) else "does not say what model it is"
    raise ModelError(f"{where} {said}, and Pentode runs the model types {', '.join(_BY_MODEL_TYPE)}")
