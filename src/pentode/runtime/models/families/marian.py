"""Marian, as in opus-mt: BART with sinusoids, no norm on the embedding, and perhaps a vocabulary for each language."""

from dataclasses import replace

import torch
from torch import Tensor

from pentode.runtime.models.families.bart import BART, position_count
from pentode.runtime.models.fields import Fields
from pentode.runtime.models.spec import Absolute, Config, Family


def _sinusoids(rows: int, width: int) -> Tensor:
    """All the sines, and then the cosines."""
    angles = torch.arange(rows)[:, None] / 10000 ** (torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.cat([angles.sin(), angles.cos()[:, : width // 2]], 1).float()


def _read(family: Family, fields: Fields) -> Config:
    config = BART.read(family, fields)
    if fields.flag("share_encoder_decoder_embeddings", True):
        return config
    target = fields.integer("decoder_vocab_size", config.vocabulary)
    return replace(config, vocabulary=target, encoder_vocabulary=config.vocabulary)


MARIAN = replace(
    BART,
    name="Marian",
    model_types=("marian",),
    defaults={"vocab_size": 58101, "pad_token_id": 58100, "eos_token_id": 0, "decoder_start_token_id": 58100},
    read=_read,
    positions=lambda fields: Absolute(position_count(fields), sinusoids=_sinusoids),
    norms_embedding=False,
)
