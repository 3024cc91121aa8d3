"""SentencePiece's model: read from its own file, or put together again from the pieces that another format kept."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from sentencepiece.sentencepiece_model_pb2 import (
    ModelProto,
    NormalizerSpec,
    TrainerSpec,
)

__all__ = [
    "BYTE_PIECES",
    "SPACE",
    "Kind",
    "ModelProto",
    "NormalizerSpec",
    "Piece",
    "TrainerSpec",
    "assembled_model",
    "parsed_model",
]

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
BYTE_PIECES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


class Kind(IntEnum):
    """Numbered as in SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    text: str
    score: float
    kind: int


def parsed_model(data: bytes) -> ModelProto:
    model = ModelProto.FromString(data)
    if not model.HasField("normalizer_spec"):  # it follows the pieces, and any number of those would parse
        raise ValueError("it ends early")
    return model


def assembled_model(pieces: Iterable[Piece], model_type: int, normalizer: NormalizerSpec) -> ModelProto:
    model = ModelProto(normalizer_spec=normalizer, trainer_spec=TrainerSpec(model_type=model_type))
    for text, score, kind in pieces:
        # Converters lose the kind of a user-defined piece, but its score is 0, as no log-probability is.
        is_user_defined = score == 0 and kind == Kind.NORMAL and model_type == TrainerSpec.UNIGRAM
        model.pieces.add(piece=text, score=score, type=Kind.USER_DEFINED if is_user_defined else kind)
    model.trainer_spec.byte_fallback = any(piece.type == Kind.BYTE for piece in model.pieces)
    return model
