"""Quantised formats: one module each, holding its layout and its reference codec."""

import torch

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import dtype_name
from pentode.formats.block import BLOCK, BlockFormat
from pentode.formats.q4_0 import Q4_0
from pentode.formats.q8_0 import Q8_0

__all__ = ["BLOCK", "FORMATS", "Q4_0", "Q8_0", "BlockFormat", "Format", "format_name", "named_format"]

FORMATS = {block_format.name: block_format for block_format in (Q4_0, Q8_0)}

Format = BlockFormat | torch.dtype  # how a matrix is stored: in blocks, or dense


def named_format(name: str) -> BlockFormat:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a format is named by a string such as 'q8_0', not by {name!r}")
    if name.lower() not in FORMATS:
        raise ArgumentError(f"unknown format {name!r}: choose {' or '.join(FORMATS)}")
    return FORMATS[name.lower()]


def format_name(stored_as: Format) -> str:
    return stored_as.name if isinstance(stored_as, BlockFormat) else dtype_name(stored_as)
