"""M2M100 and NLLB: BART with a norm before each sublayer and none on the embedding, and fairseq's sinusoids."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pentode.runtime.models.families.bart import BART, position_count
from pentode.runtime.models.fields import Fields
from pentode.runtime.models.spec import Absolute


def _sinusoids(rows: int, width: int) -> Tensor:
    """Unlike Marian's, the frequencies reach 1 / 10000. The model was trained on their rounding in float32."""
    steps = torch.arange(width // 2, dtype=torch.float32)
    angles = torch.arange(rows)[:, None] * torch.exp(steps * (-math.log(10000) / max(len(steps) - 1, 1)))
    return pad(torch.cat([angles.sin(), angles.cos()], 1), (0, width % 2))


def _positions(fields: Fields) -> Absolute:
    """They are counted from the pad id, and skip any padding."""
    pad_token = fields.integer("pad_token_id", least=0, most=fields.integer("vocab_size") - 1)
    return Absolute(position_count(fields), pad_token + 1, _sinusoids, skipped_token=pad_token)


M2M_100 = replace(
    BART,
    name="M2M100",
    model_types=("m2m_100",),
    defaults={**BART.defaults, "vocab_size": 128112, "activation_function": "relu", "scale_embedding": True},
    positions=_positions,
    is_post_norm=False,
    norms_embedding=False,
    has_logits_bias=False,
)
