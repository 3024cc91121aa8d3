"""How a family names its tensors. The names are those of transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

# These are the same in every family.
EMBEDDING = "shared.weight"
HEAD = "lm_head.weight"
# Usually other names for the embedding. A Checkpoint has the decoder's only where it differs.
EMBEDDING_ALIASES = ENCODER_EMBEDDING, DECODER_EMBEDDING = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
BY_TOKEN = EMBEDDING, DECODER_EMBEDDING, HEAD  # the matrices that have a row for each token
LOGITS_BIAS = "final_logits_bias"
CLASSIFIER_PREFIX = "classification_head."
CLASSIFIER = tuple(f"{CLASSIFIER_PREFIX}{x}.{part}" for x in ("dense", "out_proj") for part in ("weight", "bias"))

SELF_ATTENTION, CROSS_ATTENTION, FEED_FORWARD = "self-attention", "cross-attention", "feed-forward"
SUBLAYERS = {"encoder": (SELF_ATTENTION, FEED_FORWARD), "decoder": (SELF_ATTENTION, CROSS_ATTENTION, FEED_FORWARD)}
_TABLE_ROLES = "norm", "position_bias"


class Sublayer(NamedTuple):
    stack: str
    layer: int
    kind: str


@dataclass(frozen=True)
class Names:
    """Of modules, each of which has a weight and may have a bias. In them, {stack} is "encoder" or "decoder".

    Every sublayer has the role "norm". Attention has "q", "k", "v" and "o", and with relative positions
    "position_bias". A feed-forward has "down", after "up" or else after "gate" and "gated_up".
    """

    wrapper: str  # under which a model with a head holds all the rest
    sublayer: str  # with {layer}, and perhaps its {place} among the layer's sublayers
    roles: Mapping[str, Mapping[str, str]]  # within each kind of sublayer
    final_norm: str
    embedding_norm: str = ""
    positions: str = ""
    unused: tuple[str, ...] = ()  # how the names end of tensors that some files hold, and nothing reads

    def weight(self, sublayer: Sublayer, role: str) -> str:
        stack, layer, kind = sublayer
        prefix = self.sublayer.format(stack=stack, layer=layer, place=SUBLAYERS[stack].index(kind))
        return f"{prefix}.{self.roles[kind][role]}.weight"

    def without_wrapper(self, name: str) -> str:
        return name.removeprefix(f"{self.wrapper}.")

    def is_table(self, name: str) -> bool:
        """Whether it is small, and stays in float32."""
        modules = [roles[role] for roles in self.roles.values() for role in _TABLE_ROLES if role in roles]
        modules += [x.removeprefix("{stack}.") for x in (self.final_norm, self.embedding_norm, self.positions) if x]
        return name in CLASSIFIER or name.endswith(("bias", *(f".{module}.weight" for module in modules)))


def weight_of(module: str, stack: str) -> str:
    """For a module that each stack has one of."""
    return f"{module.format(stack=stack)}.weight"


def bias_of(weight: str) -> str:
    return f"{weight.removesuffix('weight')}bias"
