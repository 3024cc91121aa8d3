"""The CPU's layout of a matrix, and the kernels that make it and look rows up in it.

A panel is two vectors' worth of rows, interleaved so that a lane is a row: products then need no horizontal sums.
Along a panel come blocks of 32 columns, with zeros past the matrix's edges:

    dense     values [32][rows]
    packed    codes [code words][rows] of 4 bytes, then scales [rows]
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pentode.backends.cpu.codecs import CODECS
from pentode.backends.cpu.ir import F32, I8, I16, I32, Value, loop, minimum, share
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.pointer import Pointer, sweep
from pentode.backends.plan import Embed, Matrix
from pentode.backends.work import Expansion
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK, BlockFormat, Format

VECTORS = 2  # across a panel


@dataclass(frozen=True)
class Panels:
    format: Format
    lanes: int

    @property
    def rows(self) -> int:
        return VECTORS * self.lanes

    @property
    def block_bytes(self) -> int:
        if isinstance(self.format, BlockFormat):
            return self.rows * self.format.block_bytes
        return self.rows * BLOCK * self.format.itemsize

    @property
    def block_format(self) -> BlockFormat:
        assert isinstance(self.format, BlockFormat)
        return self.format

    @property
    def zero_point(self) -> int:
        return CODECS[self.block_format].zero_point

    def first_scale(self, block: Pointer) -> Pointer:
        return (block + self.rows * self.block_format.code_bytes).view(self.block_format.scale_dtype)

    def scales(self, block: Pointer) -> list[Value]:
        return self.across(self.first_scale(block))

    def quads(self, block: Pointer) -> Iterator[tuple[int, list[Value]]]:
        """Each quad's number and its vectors, in which a lane holds one row's four unsigned codes."""
        codec, words = CODECS[self.block_format], block.view(I32, self.rows)
        for index in range(self.block_format.code_bytes // 4):
            split = [codec.quads(index, vector) for vector in self.across(words.row(index))]
            for quad in split[0]:
                yield quad, [part[quad] for part in split]

    def float_codes(self, block: Pointer) -> Iterator[tuple[int, list[Value]]]:
        for quad, vectors in self.quads(block):
            for byte in range(4):
                yield 4 * quad + byte, [(vector >> 8 * byte & 255).to(F32) for vector in vectors]

    def values(self, block: Pointer) -> Iterator[tuple[int, list[Value]]]:
        """Each column's place in the block and its exact float32 vectors."""
        if isinstance(self.format, torch.dtype):
            for column in range(BLOCK):
                yield column, self.across(block.view(self.format, self.rows).row(column))
            return
        scales = self.scales(block)
        offsets = [scale * -self.zero_point for scale in scales]
        for column, codes in self.float_codes(block):
            yield column, list(map(fma, codes, scales, offsets))

    def copy_row(self, table: Pointer, row: Value, out: Pointer, columns: Value) -> None:
        lane = row % self.rows
        for first, mask in sweep(columns, BLOCK):
            block = table.row(row // self.rows) + first // BLOCK * self.block_bytes
            if isinstance(self.format, BlockFormat):
                words = [(block.view(I32, self.rows).row(i) + lane).load(1) for i in range(self.format.code_bytes // 4)]
                runs = CODECS[self.format].quads(0, Value.joined(words)).values()
                codes = Value.joined(list(runs)).view(I8).to(I32) & 255
                values = (codes - self.zero_point) * self.first_scale(block)[lane]
            else:
                values = (block.view(self.format) + lane).load(BLOCK, gap=self.rows)
            (out + first).store(values, mask)

    def across(self, start: Pointer) -> list[Value]:
        return [(start + vector * self.lanes).load(self.lanes) for vector in range(VECTORS)]

    def store_across(self, start: Pointer, vectors: list[Value]) -> None:
        for index, vector in enumerate(vectors):
            (start + index * self.lanes).store(vector)


def rearrange_task(matrix: Matrix, panels: Panels, canonical: Tensor, into_panels: bool) -> Task:
    return rearrange.task(
        len(matrix.data),
        data=matrix.data,
        canonical=canonical,
        rows=matrix.rows,
        columns=matrix.columns,
        panels=panels,
        into_panels=into_panels,
    )


@kernel
def rearrange(
    chunk: Chunk, data: Pointer, canonical: Pointer, rows: Value, columns: Value, panels: Panels, into_panels: bool
) -> None:
    """Copy one panel from the canonical form, or back to it."""

    def move(plain: Pointer, interleaved: Pointer, flip: int = 0) -> None:
        source, destination = (plain, interleaved) if into_panels else (interleaved, plain)
        destination[0] = source[0] ^ flip

    panel, first, stored_as = data.row(chunk.index), chunk.index * panels.rows, panels.format
    for index in loop(0, (columns + BLOCK - 1) // BLOCK):
        block = panel + index * panels.block_bytes
        for lane in loop(0, minimum(panels.rows, rows - first)):
            row = canonical.row(first + lane)
            if isinstance(stored_as, BlockFormat):
                start = row + index * stored_as.block_bytes
                bits = I32 if stored_as.scale_dtype == F32 else I16
                move(start.view(bits), panels.first_scale(block).view(bits) + lane)
                codes, words = (start + stored_as.header_bytes).view(I32), block.view(I32, panels.rows)
                for word in range(stored_as.code_bytes // 4):
                    move(codes + word, words.row(word) + lane, CODECS[stored_as].flip)
            else:
                bits = I32 if stored_as == F32 else I16
                for column in loop(0, minimum(BLOCK, columns - index * BLOCK)):
                    move(row.view(bits) + index * BLOCK + column, block.view(bits, panels.rows).row(column) + lane)


def embed_task(step: Embed, panels: Panels) -> Task:
    table = step.table
    return embed.task(len(step.ids), table=table.data, ids=step.ids, out=step.out, columns=table.columns, panels=panels)


@kernel
def embed(chunk: Chunk, table: Pointer, ids: Pointer, out: Pointer, columns: Value, panels: Panels) -> None:
    panels.copy_row(table, ids.row(chunk.index)[0], out.row(chunk.index), columns)


def expand_task(work: Expansion, panels: Panels) -> Task:
    rows, columns = work.out.shape
    sizes = {"first": work.first, "rows": rows, "columns": columns}
    return expand.task(ceil_div(rows, panels.rows), table=work.weights, out=work.out, **sizes, panels=panels)


@kernel
def expand(
    chunk: Chunk, table: Pointer, out: Pointer, first: Value, rows: Value, columns: Value, panels: Panels
) -> None:
    for row in share(chunk.index, panels.rows, rows):
        panels.copy_row(table, first + row, out.row(row), columns)
