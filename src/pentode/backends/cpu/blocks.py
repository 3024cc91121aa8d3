"""Floats to canonical blocks, and back."""

from pentode.backends.cpu.codecs import ROUNDINGS
from pentode.backends.cpu.ir import F16, I32, Value, share, vector
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.memory import items_per_chunk
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.work import Decoding, Encoding
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK, BlockFormat, WritableFormat
from pentode.formats.block import SMALLEST_GROUP
from pentode.formats.fields import Bits

_CHUNK_VALUES = 2**16
_PREFETCH_BYTES = 2048


def encode_task(work: Encoding) -> Task:
    chunks = ceil_div(work.values.numel(), _CHUNK_VALUES)
    return encode.task(chunks, values=work.values, out=work.out, blocks=len(work.out), block_format=work.format)


@kernel
def encode(chunk: Chunk, values: Pointer, out: Pointer, blocks: Value, block_format: WritableFormat) -> None:
    for block in share(chunk.index, _CHUNK_VALUES // BLOCK, blocks):
        scale, codes = ROUNDINGS[block_format](values.row(block).load(BLOCK))
        header = out.row(block).view(block_format.scale_dtype)
        header[0] = scale
        if block_format.has_sum:
            header[1] = scale * codes.to(I32).sum()
        (out.row(block) + block_format.header_bytes).store(codes)


def decode_task(work: Decoding, threads: int) -> Task:
    blocks = len(work.out)
    chunk_blocks = items_per_chunk(blocks, 4 * work.format.values, threads)
    sizes = {"blocks": blocks, "chunk_blocks": chunk_blocks}
    return decode.task(ceil_div(blocks, chunk_blocks), data=work.data, out=work.out, **sizes, block_format=work.format)


@kernel
def decode(
    chunk: Chunk, data: Pointer, out: Pointer, blocks: Value, chunk_blocks: Value, block_format: BlockFormat
) -> None:
    for block in share(chunk.index, chunk_blocks, blocks):
        (data.row(block) + _PREFETCH_BYTES).prefetch(block_format.block_bytes)
        for first in range(0, block_format.values, SMALLEST_GROUP):
            (out.row(block) + first).store(_decoded(data.row(block), first, block_format))


def _decoded(superblock: Pointer, first: int, block_format: BlockFormat) -> Value:
    def read_codes(bits: Bits) -> Value:
        places, shifts = zip(*map(bits.place, range(first, first + SMALLEST_GROUP)), strict=True)
        run = (superblock + min(places)).load(len(set(places)))
        return _field(run.shuffle(place - min(places) for place in places), vector(shifts), bits)

    def read_factor(bits: Bits) -> Value:
        byte, shift = bits.place(first // block_format.group)
        return _field(superblock[byte], shift, bits)

    codes = block_format.codes.assemble(read_codes)
    values: Value = block_format.evaluate(codes, lambda offset: (superblock + offset).view(F16)[0], read_factor)
    return values


def _field(packed: Value, shifts: Value | int, bits: Bits) -> Value:
    return packed.to(I32) >> shifts & bits.mask
