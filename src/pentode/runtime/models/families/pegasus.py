"""Pegasus: Marian with one vocabulary, and a norm before each sublayer."""

from dataclasses import replace

from pentode.runtime.models.families.bart import BART
from pentode.runtime.models.families.marian import MARIAN

PEGASUS = replace(
    MARIAN,
    name="Pegasus",
    model_types=("pegasus",),
    defaults={"vocab_size": 50265, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0},
    read=BART.read,
    is_post_norm=False,
)
