"""Floats to canonical blocks, and back."""

from typing import assert_never

from pentode.backends.cpu.codecs import CODECS
from pentode.backends.cpu.ir import F16, I32, Value, constant, share, vector
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import RULES
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.work import Decoding, Encoding
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK, BlockFormat
from pentode.formats.decoder import STRIP, Bits, Decoder, Field, Number, Part

_CHUNK_VALUES = 2**16


def encode_task(work: Encoding) -> Task:
    chunks = ceil_div(work.values.numel(), _CHUNK_VALUES)
    return encode.task(chunks, values=work.values, out=work.out, blocks=len(work.out), block_format=work.format)


@kernel
def encode(chunk: Chunk, values: Pointer, out: Pointer, blocks: Value, block_format: BlockFormat) -> None:
    for block in share(chunk.index, _CHUNK_VALUES // BLOCK, blocks):
        scale, codes = CODECS[block_format].round(values.row(block).load(BLOCK))
        header = out.row(block).view(block_format.scale_dtype)
        header[0] = scale
        if block_format.has_sum:
            header[1] = scale * codes.to(I32).sum()
        (out.row(block) + block_format.header_bytes).store(codes)


def decode_task(work: Decoding) -> Task:
    chunks = ceil_div(work.out.numel(), _CHUNK_VALUES)
    return decode.task(chunks, data=work.data, out=work.out, blocks=len(work.out), decoder=work.decoder)


@kernel
def decode(chunk: Chunk, data: Pointer, out: Pointer, blocks: Value, decoder: Decoder) -> None:
    for block in share(chunk.index, _CHUNK_VALUES // decoder.values, blocks):
        start = data.row(block)
        for first in range(0, decoder.values, STRIP):
            (values,) = decoder.formula.evaluate(RULES, *(_read(field, start, first) for field in decoder.fields))
            (out.row(block) + first).store(values)


def _read(field: Field, block: Pointer, first: int) -> Value:
    """For the strip from `first`: a vector, or a scalar if the strip shares it."""
    match field:
        case Number():
            return (block + field.offset).view(F16)[0]
        case Part():
            return constant(first // field.shared_by, I32)
        case Bits(shared_by=shared_by) if shared_by >= STRIP:
            byte, shift = field.place(first)
            return _bits(block[byte], shift, field)
        case Bits():
            places, shifts = zip(*map(field.place, range(first, first + STRIP)), strict=True)
            run = (block + min(places)).load(len(set(places)))
            return _bits(run.shuffle(place - min(places) for place in places), vector(shifts), field)
    assert_never(field)


def _bits(packed: Value, shifts: Value | int, field: Bits) -> Value:
    bits: Value = packed.to(I32) >> shifts & field.mask
    return bits
