"""What a config.json would say, for files that come without one."""

from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import Any

from pentode.core.errors import ModelError
from pentode.runtime.files.stored import Stored
from pentode.runtime.models.families.t5.family import NAMES
from pentode.runtime.models.names import EMBEDDING, EMBEDDING_ALIASES, FEED_FORWARD, SELF_ATTENTION, Sublayer


def inferred_fields(tensors: Mapping[str, Stored], where: str) -> dict[str, Any]:
    """Sizes follow from shapes. The activation is the usual one: tanh GELU if gated, or else ReLU."""

    def sizes_of(*names: str) -> tuple[int, ...]:
        if not (shapes := [tensors[name].shape for name in names if name in tensors]) or len(shapes[0]) != 2:
            raise ModelError(f"{where} lacks the matrix {names[0]}, so it is not a whole T5 encoder")
        return shapes[0]

    def depth(stack: str) -> int:
        return next(i for i in count() if NAMES.weight(Sublayer(stack, i, SELF_ATTENTION), "norm") not in tensors)

    attention, feed_forward = (partial(NAMES.weight, Sublayer("encoder", 0, x)) for x in (SELF_ATTENTION, FEED_FORWARD))
    vocabulary, width = sizes_of(EMBEDDING, *EMBEDDING_ALIASES)
    buckets, heads = sizes_of(attention("position_bias"))
    return {
        "model_type": "t5",
        "vocab_size": vocabulary,
        "d_model": width,
        "num_heads": heads,
        "d_kv": sizes_of(attention("q"))[0] // max(heads, 1),
        "d_ff": sizes_of(feed_forward("down"))[1],
        "num_layers": depth("encoder"),
        "num_decoder_layers": depth("decoder"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu" if feed_forward("gate") in tensors else "relu",
    }
