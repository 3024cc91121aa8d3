"""mBART and mBART-50: BART with a norm before each sublayer."""

from dataclasses import replace

from pentode.runtime.models.families.bart import BART

MBART = replace(
    BART,
    name="mBART",
    model_types=("mbart",),
    defaults={"vocab_size": 50265, "pad_token_id": 1, "eos_token_id": 2, "bos_token_id": 0},
    is_post_norm=False,
    wraps_labels=True,
)
