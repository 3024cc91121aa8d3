"""SentencePiece's model file. It is a protocol buffer, of which too few fields matter to need that library."""

import struct
from collections.abc import Iterator
from typing import Any

from pentode.files.vocabulary import Kind, Piece, Vocabulary

# Field numbers: of the model, of a piece, of the trainer's settings and of the normaliser's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_IS_SUFFIX = 3, 24
_CHARACTER_MAP, _ADDS_PREFIX, _COLLAPSES_SPACES = 2, 3, 4
_UNIGRAM = 1

_INTEGER, _SIZED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}


def parse_spiece(data: bytes) -> Vocabulary:
    """Damage raises whatever it leads to."""
    fields = list(_fields(data))
    parts = dict(fields)
    if not parts.keys() >= {_TRAINER, _NORMALIZER}:  # they follow the pieces
        raise ValueError("it ends early")
    trainer, normalizer = dict(_fields(parts[_TRAINER])), dict(_fields(parts[_NORMALIZER]))
    if trainer.get(_ALGORITHM, _UNIGRAM) != _UNIGRAM or trainer.get(_SPACE_IS_SUFFIX):
        raise NotImplementedError("a unigram model with spaces before words, as T5's are")
    return Vocabulary(
        pieces=[_piece(dict(_fields(value))) for number, value in fields if number == _PIECE],
        character_map=normalizer.get(_CHARACTER_MAP, b""),
        adds_prefix=bool(normalizer.get(_ADDS_PREFIX, True)),
        collapses_spaces=bool(normalizer.get(_COLLAPSES_SPACES, True)),
    )


def _piece(fields: dict[int, Any]) -> Piece:
    (score,) = struct.unpack("<f", fields.get(_SCORE, bytes(4)))
    return Piece(fields[_TEXT].decode(), score, Kind(fields.get(_KIND, Kind.NORMAL)))


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its integer or its bytes."""
    at = 0
    while at < len(message):
        key, at = _integer(message, at)
        number, wire_type = divmod(key, 8)
        if wire_type == _INTEGER:
            value, at = _integer(message, at)
            yield number, value
            continue
        size, at = _integer(message, at) if wire_type == _SIZED else (_FIXED_BYTES.get(wire_type, len(message)), at)
        if at + size > len(message):
            raise ValueError("a field runs past the end")
        yield number, message[at : (at := at + size)]


def _integer(message: bytes, at: int) -> tuple[int, int]:
    """Its value, and where the next thing starts."""
    value = 0
    for place, byte in enumerate(message[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError("a number runs past the end")
