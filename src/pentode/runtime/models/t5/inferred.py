"""What a config.json would say, for files that come without one."""

from collections.abc import Mapping
from itertools import count
from typing import Any

from pentode.core.errors import ModelError
from pentode.runtime.files.stored import Stored
from pentode.runtime.models.t5.checkpoint import EMBEDDING, EMBEDDING_ALIASES, FEED_FORWARD, SELF_ATTENTION, Sublayer


def inferred_fields(tensors: Mapping[str, Stored], where: str) -> dict[str, Any]:
    """Sizes follow from shapes. The activation is the usual one: tanh GELU if gated, or else ReLU."""

    def sizes_of(*names: str) -> tuple[int, ...]:
        if not (shapes := [tensors[name].shape for name in names if name in tensors]) or len(shapes[0]) != 2:
            raise ModelError(f"{where} lacks the matrix {names[0]}, so it is not a whole T5 encoder")
        return shapes[0]

    def depth(stack: str) -> int:
        return next(layer for layer in count() if Sublayer(stack, layer, SELF_ATTENTION).norm not in tensors)

    attention, feed_forward = Sublayer("encoder", 0, SELF_ATTENTION), Sublayer("encoder", 0, FEED_FORWARD)
    (vocabulary, width), (buckets, heads) = sizes_of(EMBEDDING, *EMBEDDING_ALIASES), sizes_of(attention.bias_table)
    return {
        "model_type": "t5",
        "vocab_size": vocabulary,
        "d_model": width,
        "num_heads": heads,
        "d_kv": sizes_of(attention.matrix("q"))[0] // max(heads, 1),
        "d_ff": sizes_of(feed_forward.matrix("wo"))[1],
        "num_layers": depth("encoder"),
        "num_decoder_layers": depth("decoder"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu" if feed_forward.matrix("wi_0") in tensors else "relu",
    }
