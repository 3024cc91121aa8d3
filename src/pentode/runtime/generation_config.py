"""A checkpoint's generation settings, under transformers' names, as the defaults of a call's options."""

import logging
from collections.abc import Mapping
from functools import cache
from numbers import Integral
from typing import Any

from pentode.core.errors import ArgumentError, ArgumentTypeError, ModelError, PentodeError, some_of
from pentode.runtime.options import MAX_TOKENS, Options, checked_options

log = logging.getLogger("pentode")

_CURE = "replace the model's settings, with generation_config={...} or --generation-config '{...}'"

_NOT_SETTINGS = (
    "seed",
    "eos_token_id",
    "prefix_allowed_tokens_fn",
    "prefix",
    "stop",
    "choices",
    "max_input_tokens",
    "split",
    "decoder_start_token_id",
    "source_lang",
    "target_lang",
)
_COUNTS = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
# These could rule out a choice, so they yield to `choices`.
_BANS = (
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
)
# With these, beams could miss the likeliest choice, so they yield too.
_SKEWS = "length_penalty", "renormalize_logits", "early_stopping"

# Each setting that can change an answer, with the value at which it does not. Pentode applies the first table.
_APPLIED: dict[str, object] = {
    **{name: default for name, default in vars(Options()).items() if name not in _NOT_SETTINGS},
    "max_new_tokens": None,
    "min_new_tokens": None,
    "min_length": 0,
    "max_length": 20,  # transformers' own default, which older releases wrote out
}
_ALWAYS: dict[str, object] = {
    **dict.fromkeys(("forced_decoder_ids", "stop_strings", "max_time", "watermarking_config", "constraints")),
    **dict.fromkeys(("force_words_ids", "dola_layers")),
    "guidance_scale": 1,
    "token_healing": False,
}
_WHEN_GREEDY: dict[str, object] = {"penalty_alpha": 0}
_WHEN_SAMPLING: dict[str, object] = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
_WITH_BEAMS: dict[str, object] = {"num_beam_groups": 1}
_FOR_SAMPLING = "temperature", "top_k", "top_p", "min_p"
_NEUTRAL = _APPLIED | _ALWAYS | _WHEN_GREEDY | _WHEN_SAMPLING | _WITH_BEAMS

# How transformers' other settings start. They are its special ids, or are about its caches, outputs and drafts.
_OTHERS = (
    *("pad_token_id", "eos_token_id", "bos_token_id", "decoder_start_token_id", "force_bos_token_to_be_generated"),
    *("_", "transformers_version", "use_", "cache_", "max_cache_len", "output_", "return_", "low_memory", "prefill_"),
    *("compile_", "disable_compile", "continuous_batching_", "remove_invalid_values", "diversity_penalty"),
    *(
        "is_assistant",
        "assistant_",
        "num_assistant_",
        "prompt_lookup_",
        "max_matching_",
        "target_lookbehind",
        "speculation_",
    ),
)

_WITH_CHOICES = {"max_new_tokens": MAX_TOKENS, "length_penalty": 0.0}  # or beams would favour the longest


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a generation_config.json, or a config.json, that can change an answer."""
    settings = {name: x for name, x in config.items() if name in _NEUTRAL and x not in (None, [], {}, _NEUTRAL[name])}
    if isinstance(biases := settings.get("sequence_bias"), Mapping):  # whose keys JSON could not hold
        settings["sequence_bias"] = [*biases.items()]
    if config.get("force_bos_token_to_be_generated"):  # as BART's first configs said it
        settings.setdefault("forced_bos_token_id", config.get("bos_token_id") or 0)
    return settings


def forced_first(settings: Mapping[str, Any]) -> list[int]:
    """A mistake in it is left for generation to report."""
    value = settings.get("forced_bos_token_id")
    return [token for token in (value if isinstance(value, list) else [value]) if type(token) is int][:1]


def require_settings(given: object) -> None:
    """Of a user's own, in which an unknown name is a mistake."""
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"generation_config must be a dict, not {type(given).__name__}")
    if unknown := [repr(name) for name in given if name not in _NEUTRAL and not str(name).startswith(_OTHERS)]:
        raise ArgumentError(f"generation_config has no setting {some_of(unknown)}")


def resolve_options(settings: Mapping[str, Any], arguments: Mapping[str, Any]) -> Options:
    """A checked argument overrides its setting, and a setting yields to an argument that conflicts with it."""
    given = _with_counts(arguments)
    if "target_lang" in given and (rivals := given.keys() & {"forced_bos_token_id", "decoder_start_token_id"}):
        raise ArgumentError(f"target_lang and {min(rivals)} both say how an answer starts: give one of them")
    try:
        inherited = _with_counts(checked_options(_inherited(settings, given)))
    except PentodeError as error:
        raise ModelError(f"in the model's generation settings, {error}: {_CURE}") from None
    try:
        options = Options(**_reconciled(inherited, given))
    except ArgumentError as error:
        raise ArgumentError(f"{error}, or {_CURE}") if inherited else error from None

    if not options.do_sample and any(given.get(name) not in (None, 0, _APPLIED[name]) for name in _FOR_SAMPLING):
        _warn_not_sampling()
    active = _ALWAYS | (_WHEN_SAMPLING if options.do_sample else {}) | (_WITH_BEAMS if options.num_beams > 1 else {})
    active |= _WHEN_GREEDY if options.num_beams == 1 and not options.do_sample else {}
    if unmet := [name for name in settings if name in active]:
        raise ModelError(
            f"the model's generation settings have {', '.join(unmet)}, which Pentode cannot apply: {_CURE}"
        )
    return options


@cache
def _warn_not_sampling() -> None:
    log.warning("temperature, top_k, top_p and min_p have no effect without do_sample (--do-sample)")


def _inherited(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    overridden = {*given, *(length for length, count in _COUNTS.items() if count in given)}
    overridden |= {*_BANS, *_SKEWS, *_COUNTS, *_COUNTS.values()} if "choices" in given else set()
    inherited = {name: value for name, value in settings.items() if name in _APPLIED and name not in overridden}
    for name, most in (("max_new_tokens", MAX_TOKENS), ("max_length", MAX_TOKENS + 1)):
        if isinstance(inherited.get(name), Integral):
            inherited[name] = min(inherited[name], most)
    return inherited


def _with_counts(options: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, a length counts the start token, and gives way to a count of new tokens."""
    own = {name: value for name, value in options.items() if _COUNTS.get(name) not in options}
    return own | {count: max(own[length] - 1, 0) for length, count in _COUNTS.items() if length in own}


def _reconciled(inherited: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    values = vars(Options()) | (_WITH_CHOICES if "choices" in given else {}) | inherited | given

    if values["min_new_tokens"] > values["max_new_tokens"]:
        if "min_new_tokens" in inherited and "max_new_tokens" in {*inherited, *given}:
            values["min_new_tokens"] = values["max_new_tokens"]
        elif {*inherited} & {"min_new_tokens", "max_new_tokens"}:
            values["max_new_tokens"], values["max_length"] = values["min_new_tokens"], None

    if values["do_sample"] and values["temperature"] == 0:
        if "do_sample" in inherited and "temperature" in given:
            values["do_sample"] = False
        elif "temperature" in inherited and "do_sample" in given:
            values["temperature"] = Options.temperature

    sequences, beams = values["num_return_sequences"], values["num_beams"]
    if sequences > beams and not (values["do_sample"] and beams == 1):
        if "num_return_sequences" in inherited and given.keys() & {"num_beams", "do_sample", "temperature"}:
            values["num_return_sequences"] = beams
        elif "num_beams" in inherited and "num_return_sequences" in given:
            values["num_beams"] = sequences
    return values
