"""After a coarse head has scored every token: find each row's best runs of tokens, and score those again exactly."""

import math
from typing import Any

import torch
from torch import Tensor

from pentode.backends.cpu.ir import F32, Value, Variable, constant, loop, maximum, minimum, select, share, vector, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.linear import input_arguments, records_shape
from pentode.backends.cpu.logits import Row
from pentode.backends.cpu.norm import copied, row_blocks
from pentode.backends.cpu.pointer import Pointer, sweep
from pentode.backends.cpu.tiles import Tile, zero_sums
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK
from pentode.ir.plan import RESCORED_RUNS, RUN, Linear, Screen
from pentode.ir.slots import Field


def rescoring_tasks(step: Linear, screen: Screen, coarse: Tensor, tile: Tile, threads: int) -> list[Task]:
    """`coarse` may be the step's own output."""
    (rows, columns), tokens = step.x.shape, step.weight.rows
    records = torch.empty(records_shape(rows, columns, tile), dtype=torch.int8, device="cpu")
    runs = torch.empty(rows, RESCORED_RUNS, dtype=torch.int32, device="cpu")
    shared: dict[str, Any] = {"state": screen.slots.state, "records": records, "runs": runs, "out": step.out}
    shared |= {"tokens": tokens, "tile": tile}
    inputs: dict[str, Any] = input_arguments(step) | {"coarse": coarse, "means": screen.means}
    head: dict[str, Any] = {"weights": step.weight.data, "bias": step.bias, "blocks": ceil_div(columns, BLOCK)}
    parts = ceil_div(threads, rows)
    return [
        choose_runs.task(rows, scratch_bytes=4 * ceil_div(tokens, RUN), **inputs, **shared),
        rescore.task(rows * parts, **head, parts=parts, **shared),
    ]


@kernel
def choose_runs(
    chunk: Chunk,
    x: Pointer,
    norm_weight: Pointer | None,
    norm_bias: Pointer | None,
    epsilon: Value,
    normed: Pointer | None,
    rows: Value,
    columns: Value,
    coarse: Pointer,
    means: Pointer,
    state: Pointer,
    records: Pointer,
    runs: Pointer,
    out: Pointer,
    tokens: Value,
    tile: Tile,
) -> None:
    row, maxima = chunk.index, Row(chunk.scratch.view(F32), (tokens + RUN - 1) // RUN)
    with when(_is_screened(state.row(row))):
        products = Variable(constant(0, F32, BLOCK))
        blocks = row_blocks(x.row(row), columns, norm_weight, norm_bias, epsilon)
        for offset, values, mask in copied(blocks, normed and normed.row(row)):
            products.value += values * (means + offset).load(BLOCK, mask)
            tile.write_record(values, records.row(row) + offset // BLOCK * tile.record_bytes)
        shift = products.value.sum()
        for first, mask in sweep(tokens, RUN):
            scores = (coarse.row(row) + first).load(RUN, mask) + shift
            (out.row(row) + first).store(scores, mask)
            maxima.start[first // RUN] = (scores if mask is None else select(mask, scores, -math.inf)).fold(maximum)
        for place in loop(0, RESCORED_RUNS):
            runs.row(row)[place] = best = maxima.best()
            maxima.start[best] = -math.inf


@kernel
def rescore(
    chunk: Chunk,
    weights: Pointer,
    bias: Pointer | None,
    blocks: Value,
    parts: Value,
    state: Pointer,
    records: Pointer,
    runs: Pointer,
    out: Pointer,
    tokens: Value,
    tile: Tile,
) -> None:
    row, panels = chunk.index // parts, tile.panels
    with when(_is_screened(state.row(row))):
        for place in share(chunk.index % parts, (parts + RESCORED_RUNS - 1) // parts, RESCORED_RUNS):
            start, following = (runs.row(row)[minimum(place + i, RESCORED_RUNS - 1)] * RUN for i in (0, 1))
            for first in loop(start, minimum(start + RUN, tokens), panels.rows):
                panel, later = (weights.row(token // panels.rows) for token in (first, first - start + following))
                sums = zero_sums(1, tile.isa.lanes)
                for index in loop(0, blocks):
                    (later + index * panels.block_bytes).prefetch(panels.block_bytes)
                    tile.accumulate(panels.block(panel, index), [records.row(row) + index * tile.record_bytes], sums)
                scores = Value.joined([total.value for total in sums[0]])
                is_token = vector(range(panels.rows)) < tokens - first
                if bias is not None:
                    scores += (bias + first).load(panels.rows, is_token)
                (out.row(row) + first).store(scores, is_token)


def _is_screened(fields: Pointer) -> Value:
    return fields[Field.DONE].equals(0) & (fields[Field.IS_PLAIN] > 0)
