"""Quantized formats: a description of each that Pentode reads, and the reference codec of those that it writes."""

from collections.abc import Mapping
from typing import TypeVar

import torch

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import dtype_name
from pentode.formats.block import BLOCK, BlockFormat
from pentode.formats.k_quants import Q3_K, Q4_K, Q5_K, Q6_K
from pentode.formats.legacy import Q4_1, Q5_0, Q5_1
from pentode.formats.q4_0 import Q4_0
from pentode.formats.q8_0 import INT8, Q8_0, Q8_1
from pentode.formats.writable import WritableFormat

__all__ = [
    "BLOCK",
    "FORMATS",
    "GGML_FORMATS",
    "INT8",
    "PACKED_FORMATS",
    "Q4_0",
    "Q8_0",
    "Q8_1",
    "BlockFormat",
    "Format",
    "WritableFormat",
    "format_name",
    "named_format",
]

T = TypeVar("T")

FORMATS = {block_format.name: block_format for block_format in (Q4_0, Q8_0)}  # that a model may be quantized to
PACKED_FORMATS = FORMATS | {INT8.name: INT8}  # of a PackedTensor
GGML_FORMATS = {one.name: one for one in (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q3_K, Q4_K, Q5_K, Q6_K)}

Format = BlockFormat | torch.dtype  # how a matrix is stored: in blocks, or dense


def named_format(name: object, choices: Mapping[str, T], title: str = "") -> T:
    prefix = title and f"{title}: "
    if not isinstance(name, str):
        raise ArgumentTypeError(f"{prefix}a format is named by a string such as 'q8_0', not by {name!r}")
    if name.lower() not in choices:
        *others, last = choices
        raise ArgumentError(f"{prefix}unknown format {name!r}: choose {', '.join(others)} or {last}")
    return choices[name.lower()]


def format_name(stored_as: Format) -> str:
    return stored_as.name if isinstance(stored_as, BlockFormat) else dtype_name(stored_as)
