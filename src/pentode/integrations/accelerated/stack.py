"""An encoder or a decoder: whether Pentode's attention can serve a call, and the key masks that it then gets."""

from typing import Any

import torch
from torch import Tensor

from pentode.core.facts import FLOATS, dtype_name
from pentode.integrations.accelerated.bypass import Forward
from pentode.integrations.accelerated.notices import say_once
from pentode.ops.attention import MOST_HEAD_SIZE, hidden_keys

# The keyword that tells each attention layer to use Pentode's kernels: its own hidden keys, and the encoder's.
HIDDEN_KEYS = "pentode_hidden_keys"


def forward(stack: Any, stock: Forward, **given: Any) -> Any:
    if stack.training:
        given = without_default_cache(given)
    if (tokens := _tokens(given)) is None or not _is_served(stack, tokens, given):
        return stock(stack, **given)
    masks = given.get("attention_mask"), given.get("encoder_attention_mask")
    # transformers makes no dense mask if it is given one. Being empty, this one could not be used by mistake.
    ready = tokens.new_empty((0, 0, 0, 0), dtype=torch.bool)
    replaced = {"attention_mask": ready, "encoder_attention_mask": ready, HIDDEN_KEYS: tuple(map(hidden_keys, masks))}
    return stock(stack, **given | replaced)


def without_default_cache(given: dict[str, Any]) -> dict[str, Any]:
    """The config asks for a cache, which a call that scores whole sequences has no use for."""
    return given | {"use_cache": False} if given.get("use_cache") is None and not _has_cache(given) else given


def _has_cache(given: dict[str, Any]) -> bool:
    return given.get("cache") is not None or given.get("past_key_values") is not None  # its name varies by release


def _tokens(given: dict[str, Any]) -> Tensor | None:
    ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
    tokens, axes = (embeddings, 3) if ids is None else (ids, 2)
    return tokens if isinstance(tokens, Tensor) and tokens.dim() == axes else None


def _is_served(stack: Any, tokens: Tensor, given: dict[str, Any]) -> bool:
    config, memory = stack.config, given.get("encoder_hidden_states")
    use_cache = config.use_cache if given.get("use_cache") is None else given["use_cache"]
    has_cache = stack.is_decoder and (use_cache or _has_cache(given))
    if has_cache and tokens.shape[1] == 1:
        return False  # a step of generate: one query has no dense bias to avoid, and would not fill a tile
    masked = [(given.get("attention_mask"), tokens), (given.get("encoder_attention_mask"), memory)]
    if has_cache:
        reason = "the decoder's attention keeps a cache. If you do not need it, pass use_cache=False."
    elif given.get("output_attentions", config.output_attentions):
        reason = "output_attentions needs every attention weight"
    elif config._attn_implementation not in (None, "eager", "sdpa", "flex_attention"):
        reason = f"the attention is {config._attn_implementation}, which may not compute the same"
    elif given.get("is_causal", getattr(config, "is_causal", None)) is not None:
        reason = "is_causal is set"
    elif (dtype := stack.final_layer_norm.weight.dtype) not in FLOATS:
        reason = f"there are no kernels for {dtype_name(dtype)}"
    elif config.d_kv > MOST_HEAD_SIZE:
        reason = f"attention's heads are wider than {MOST_HEAD_SIZE}"
    elif any(mask is not None and keys is not None and mask.shape != keys.shape[:2] for mask, keys in masked):
        reason = "an attention mask is not [batch, length]"
    elif memory is not None and (memory.dim() != 3 or memory.shape[0] != tokens.shape[0]):
        reason = "the encoder's output and the decoder's input differ in their batch"
    else:
        return True
    say_once(stack, reason)
    return False
