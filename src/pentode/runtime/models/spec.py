"""What tells one network from another: its family, and what its config.json says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from pentode.runtime.models.fields import Fields
from pentode.runtime.models.names import Names
from pentode.runtime.options import MAX_TOKENS

MAX_DEPTH, MAX_HEAD_SIZE = 1024, 256


class Relative(NamedTuple):
    """Positions as a bias on the scores of self-attention, learnt for buckets of distances."""

    buckets: int
    max_distance: int


class Absolute(NamedTuple):
    """Positions as rows of a table, which are added to the embeddings."""

    length: int
    offset: int = 0  # the row of the first position
    sinusoids: Callable[[int, int], Tensor] | None = None  # makes a table [rows, width] that a checkpoint leaves out
    skipped_token: int = -1  # an id that has no position, and is not counted


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    names: Names
    defaults: Mapping[str, Any]  # transformers' own, for the fields that a config.json leaves out
    read: "Callable[[Family, Fields], Config]"  # all but the special ids and the labels
    positions: Callable[[Fields], Relative | Absolute]
    has_layer_norm: bool = False  # and not RMSNorm
    is_post_norm: bool = False  # a norm follows each residual add, so a stack needs no final one
    has_biases: bool = False  # in the layers' matmuls
    scales_scores: bool = False  # by head size ** -0.5
    norms_embedding: bool = False
    has_logits_bias: bool = False
    wraps_labels: bool = False  # to be classified, an input starts the decoder with its own last token


class Layers(NamedTuple):
    """Of one stack."""

    depth: int
    heads: int
    head_size: int
    feed_forward_width: int

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size


@dataclass(frozen=True)
class Config:
    """Gating, bias tables and the presence of a decoder are not here: configs misreport them, and tensors do not."""

    family: Family
    vocabulary: int
    width: int
    encoder: Layers
    decoder: Layers  # whose attention is as wide as the encoder's
    positions: Relative | Absolute
    epsilon: float
    activation: str
    tied: bool  # the embedding may stand in for an absent head
    # Whether the head's input is multiplied by width ** -0.5. None: only if the head turns out to be the embedding.
    scales_output: bool | None = False
    scales_embedding: bool = False  # by width ** 0.5
    encoder_vocabulary: int | None = None  # if the encoder has an embedding of its own
    start_token: int = 0
    end_tokens: tuple[int, ...] = ()
    pad_token: int = 0
    labels: tuple[str, ...] = ()  # if the checkpoint turns out to have a classification head
    problem_type: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # those that `Family.read` used

    @property
    def source_vocabulary(self) -> int:
        return self.encoder_vocabulary or self.vocabulary

    @property
    def max_tokens(self) -> int:
        return min(self.positions.length, MAX_TOKENS) if isinstance(self.positions, Absolute) else MAX_TOKENS

    @property
    def skipped_token(self) -> int:
        return self.positions.skipped_token if isinstance(self.positions, Absolute) else -1

    @property
    def wraps_labels(self) -> bool:
        return self.family.wraps_labels

    def layers(self, stack: str) -> Layers:
        return self.encoder if stack == "encoder" else self.decoder

    def as_fields(self) -> dict[str, Any]:
        """A config.json for it as it is now, after any adapter, but for the special ids."""
        sizes = {"vocab_size": self.source_vocabulary, "decoder_vocab_size": self.vocabulary}
        classes = {"id2label": [*self.labels], "problem_type": self.problem_type}
        return {**self.fields, "model_type": self.family.model_types[0], **sizes, **classes}
