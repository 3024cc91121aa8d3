"""`relative_attention`: its forward kernel, and one backward kernel for the queries and one for the keys.

The two each compute the weights again. That costs two more matmuls than adding to the queries' gradient by atomics
would, and gives the same bits from run to run. They pipeline only the far parts of the sweep: pipelining the band too
slows long sequences by a sixth.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pentode.backends.triton.common import INFINITY, dot, rounded
from pentode.backends.triton.launch import Launch
from pentode.backends.triton.softmax import (
    AFTER,
    BEFORE,
    EDGE,
    LOG2E,
    NEAR,
    far_bias,
    is_kept,
    keys_seen,
    load_rows,
    load_run,
    masked,
    near_bias,
    part_of,
    products,
    store_rows,
    sweep_keys,
    tile_for,
)
from pentode.backends.work import Attention, Gradients
from pentode.core.buckets import LINE_MARGIN
from pentode.core.sizes import ceil_div

_SIZES = ["heads", "key_count", "offset", "reach", "threshold", "lead", "slots"]


def forward_launches(work: Attention) -> list[Launch]:
    return [_launch(attend_batch, work, work.queries, _strided(out=work.out))]


def backward_launches(work: Attention, gradients: Gradients) -> list[Launch]:
    deltas = work.logsumexp.new_empty(work.logsumexp.shape)
    both, slots = _strided(grad_out=gradients.out) | {"deltas": deltas}, Slots(work)
    for_queries = _strided(out=work.out, grad_queries=gradients.queries)
    for_queries |= {"partials": gradients.bias, "lead": slots.lead, "slots": slots.count}
    for_keys = _strided(grad_keys=gradients.keys, grad_values=gradients.values)
    return [
        _launch(query_gradients, work, work.queries, both | for_queries),
        _launch(key_gradients, work, work.keys, both | for_keys),
    ]


class Slots:
    """Where a tile of queries leaves the bias's gradient.

    Each tile of the band has a slot, with a sum for each of its diagonals. One more on each side takes an edge tile
    that lies outside it, and the last holds the sums of all the whole tiles before and after the band. With tiles of
    64, a band of 91 and no offset, the slots are for keys from 192 before the tile's first query, 128 before, and so on
    to 192 after.
    """

    def __init__(self, work: Attention) -> None:
        side, band = _tile(work)[1], max(_reach(work) - LINE_MARGIN, 0)
        self.lead = (work.query_offset - band) // side * side - side  # the first slot's key, less the tile's query
        self.count = ceil_div(work.query_offset + side + band - self.lead, side) + 2
        self.shape = *work.queries.shape[:2], ceil_div(work.queries.shape[2], side), self.count * 2 * side
        centres = (work.query_offset - self.lead - slot * side for slot in range(self.count - 1))
        far = range(band + side, band, -1), range(-band - side, -band)
        self.distances = *(range(centre - side, centre + side) for centre in centres), *far


def _tile(work: Attention) -> tuple[int, int]:
    return tile_for(work.queries.shape[3], work.queries.itemsize)


def _reach(work: Attention) -> int:
    return 0 if work.line is None else work.line.shape[1] // 2


def _strided(**tensors: Tensor) -> dict[str, Any]:
    axes = ("batch", "head", "row")
    return tensors | {f"{name}_{axis}": x.stride(i) for name, x in tensors.items() for i, axis in enumerate(axes)}


def _launch(kernel: Any, work: Attention, tiled: Tensor, own: dict[str, Any]) -> Launch:
    """With a program for each tile of `tiled`."""
    (batch, heads, queries, head_size), (padded, side) = work.queries.shape, _tile(work)
    arguments = dict(
        _strided(queries=work.queries, keys=work.keys, values=work.values) | own,
        logsumexp=work.logsumexp,
        line=work.line,
        key_mask=work.key_mask,
        noise=work.noise,
        heads=heads,
        query_count=queries,
        key_count=work.keys.shape[2],
        offset=work.query_offset,
        reach=_reach(work),
        threshold=work.threshold,
        scale=work.scale,
        boost=work.boost,
        CAUSAL=work.causal,
        HEAD_SIZE=head_size,
        PADDED=padded,
        TILE=side,
        SKIPS_HIDDEN=work.skips_hidden,
    )
    stages = 3 if padded * work.queries.itemsize <= 128 else 1  # wider rows would not fit every card's shared memory
    return Launch(kernel, (batch * heads * ceil_div(tiled.shape[2], side),), arguments, stages=stages)


@triton.jit
def _place(length: tl.tensor, heads: tl.tensor, TILE: tl.constexpr, LAST_FIRST: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's first position, its sequence, its head, and the index of that pair."""
    tiles = tl.cdiv(length, TILE)
    tile, pair = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    first = (tiles - 1 - tile if LAST_FIRST else tile) * TILE  # under a causal mask, the longest work starts first
    return first, (pair // heads).to(tl.int64), (pair % heads).to(tl.int64), pair.to(tl.int64)


@triton.jit(do_not_specialize=_SIZES)
def attend_batch(
    queries: tl.tensor, queries_batch: tl.tensor, queries_head: tl.tensor, queries_row: tl.tensor,
    keys: tl.tensor, keys_batch: tl.tensor, keys_head: tl.tensor, keys_row: tl.tensor,
    values: tl.tensor, values_batch: tl.tensor, values_head: tl.tensor, values_row: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    logsumexp: tl.tensor, line: tl.tensor, key_mask: tl.tensor, noise: tl.tensor,
    heads: tl.tensor, query_count: tl.tensor, key_count: tl.tensor, offset: tl.tensor, reach: tl.tensor,
    threshold: tl.tensor, scale: tl.tensor, boost: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr, SKIPS_HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    first, sequence, head, pair = _place(query_count, heads, TILE, CAUSAL)
    queries += sequence * queries_batch + head * queries_head
    keys += sequence * keys_batch + head * keys_head
    values += sequence * values_batch + head * values_head
    rows, query_noise, key_noise = first + tl.arange(0, TILE), 0, noise
    if line is not None:
        line += head * (2 * reach + 1)
    if key_mask is not None:
        key_mask += sequence * key_count
    if noise is not None:
        noise += pair * (query_count + key_count)
        query_noise, key_noise = tl.load(noise + rows, mask=rows < query_count), noise + query_count

    q = load_rows(queries, queries_row, first, query_count, TILE, HEAD_SIZE, PADDED, True)
    context, logs = sweep_keys(
        q, first + offset, keys, keys_row, values, values_row, key_count, line, reach, key_mask, scale,
        query_noise, key_noise, threshold, CAUSAL, HEAD_SIZE, SKIPS_HIDDEN,
    )  # fmt: skip
    store_rows(out + sequence * out_batch + head * out_head, out_row, first, query_count, context * boost, HEAD_SIZE)
    tl.store(logsumexp + pair * query_count + rows, logs, mask=rows < query_count)


@triton.jit
def _store_diagonals(slot: tl.tensor, tile: tl.tensor) -> None:
    """slot[side + d] is the sum of the elements whose row less column is d."""
    SIDE: tl.constexpr = tile.shape[0]
    rows, places = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)
    rolled = tl.gather(tile, (rows - places[None, :]) & (SIDE - 1), 1)
    tl.store(slot + places, tl.sum(tl.where(rows < places[None, :], rolled, 0.0), 0))
    tl.store(slot + SIDE + places, tl.sum(tl.where(rows >= places[None, :], rolled, 0.0), 0))


@triton.jit(do_not_specialize=_SIZES)
def query_gradients(
    queries: tl.tensor, queries_batch: tl.tensor, queries_head: tl.tensor, queries_row: tl.tensor,
    keys: tl.tensor, keys_batch: tl.tensor, keys_head: tl.tensor, keys_row: tl.tensor,
    values: tl.tensor, values_batch: tl.tensor, values_head: tl.tensor, values_row: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    grad_out: tl.tensor, grad_out_batch: tl.tensor, grad_out_head: tl.tensor, grad_out_row: tl.tensor,
    grad_queries: tl.tensor, grad_queries_batch: tl.tensor, grad_queries_head: tl.tensor,
    grad_queries_row: tl.tensor,
    logsumexp: tl.tensor, deltas: tl.tensor, line: tl.tensor, key_mask: tl.tensor, noise: tl.tensor,
    partials: tl.tensor, lead: tl.tensor, slots: tl.tensor,
    heads: tl.tensor, query_count: tl.tensor, key_count: tl.tensor, offset: tl.tensor, reach: tl.tensor,
    threshold: tl.tensor, scale: tl.tensor, boost: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr, SKIPS_HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    """Also the bias's partials, and for the next kernel the mean gradient of each query's weights."""
    first, sequence, head, pair = _place(query_count, heads, TILE, CAUSAL)
    queries += sequence * queries_batch + head * queries_head
    keys += sequence * keys_batch + head * keys_head
    values += sequence * values_batch + head * values_head
    out += sequence * out_batch + head * out_head
    grad_out += sequence * grad_out_batch + head * grad_out_head
    rows, position = first + tl.arange(0, TILE), first + offset
    if line is not None:
        line += head * (2 * reach + 1)
    if noise is not None:
        noise += pair * (query_count + key_count)
        query_noise = tl.load(noise + rows, mask=rows < query_count)
    if partials is not None:
        partials += (pair * tl.cdiv(query_count, TILE) + first // TILE) * slots * 2 * TILE
        for slot in range(slots):  # near either end of the sequence, some get no tile
            tl.store(partials + slot * 2 * TILE + tl.arange(0, 2 * TILE), 0.0)
        tl.debug_barrier()

    q = load_rows(queries, queries_row, first, query_count, TILE, HEAD_SIZE, PADDED, True)
    g = load_rows(grad_out, grad_out_row, first, query_count, TILE, HEAD_SIZE, PADDED, True)
    y = load_rows(out, out_row, first, query_count, TILE, HEAD_SIZE, PADDED, True)
    means = tl.sum(g.to(tl.float32) * y.to(tl.float32), 1)
    tl.store(deltas + pair * query_count + rows, means, mask=rows < query_count)
    logs = tl.load(logsumexp + pair * query_count + rows, mask=rows < query_count, other=INFINITY) * LOG2E

    unmasked, end = keys_seen(position, key_count, TILE, CAUSAL)
    total = tl.zeros((TILE, PADDED), tl.float32)
    down, across = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    for part in tl.static_range(3 if CAUSAL else 4):
        start, stop = part_of(part, position, unmasked, end, TILE, reach)
        shifts = logs - far_bias(part, line, 2 * reach if part == BEFORE else 0)
        far_sums = tl.zeros((TILE,), tl.float32)
        for at in tl.range(start, stop, TILE, num_stages=1 if part == NEAR or part == EDGE else None):
            indices = at + tl.arange(0, TILE)
            hidden = load_run(key_mask + sequence * key_count, indices, end, 0, part == EDGE) if SKIPS_HIDDEN else None
            k = load_rows(keys, keys_row, at, end, TILE, HEAD_SIZE, PADDED, part == EDGE, hidden)
            near = near_bias(part, line, reach, position - at, down, across, scale)
            scores = products(q, k, near) * (scale * LOG2E)
            if part == EDGE:
                scores = masked(scores, across < end - at, position - at, down, across, CAUSAL)
            if key_mask is not None:
                scores += load_run(key_mask + sequence * key_count, indices, end, 0, part == EDGE)[None, :]
            v = load_rows(values, values_row, at, end, TILE, HEAD_SIZE, PADDED, part == EDGE, hidden)
            grad_scores = products(g, v)
            if noise is not None:
                key_noise = load_run(noise + query_count, indices, end, 0, part == EDGE)
                grad_scores = tl.where(is_kept(query_noise, key_noise, threshold), grad_scores * boost, 0.0)
            grad_scores = tl.exp2(scores - shifts[:, None]) * (grad_scores - means[:, None])
            total = dot(rounded(grad_scores, k.dtype), k, total, "tf32x3")
            if partials is not None:
                if part == NEAR or part == EDGE:
                    slot = tl.minimum(tl.maximum(at - first - lead, 0) // TILE, slots - 2)
                    _store_diagonals(partials + slot * 2 * TILE, grad_scores)
                else:
                    far_sums += tl.sum(grad_scores, 1)
        if partials is not None and (part == BEFORE or part == AFTER):
            tl.store(partials + (2 * slots - 2 + (part == AFTER)) * TILE + tl.arange(0, TILE), far_sums)
    grad_queries += sequence * grad_queries_batch + head * grad_queries_head
    store_rows(grad_queries, grad_queries_row, first, query_count, total * scale, HEAD_SIZE)


@triton.jit(do_not_specialize=_SIZES)
def key_gradients(
    queries: tl.tensor, queries_batch: tl.tensor, queries_head: tl.tensor, queries_row: tl.tensor,
    keys: tl.tensor, keys_batch: tl.tensor, keys_head: tl.tensor, keys_row: tl.tensor,
    values: tl.tensor, values_batch: tl.tensor, values_head: tl.tensor, values_row: tl.tensor,
    grad_out: tl.tensor, grad_out_batch: tl.tensor, grad_out_head: tl.tensor, grad_out_row: tl.tensor,
    grad_keys: tl.tensor, grad_keys_batch: tl.tensor, grad_keys_head: tl.tensor, grad_keys_row: tl.tensor,
    grad_values: tl.tensor, grad_values_batch: tl.tensor, grad_values_head: tl.tensor, grad_values_row: tl.tensor,
    logsumexp: tl.tensor, deltas: tl.tensor, line: tl.tensor, key_mask: tl.tensor, noise: tl.tensor,
    heads: tl.tensor, query_count: tl.tensor, key_count: tl.tensor, offset: tl.tensor, reach: tl.tensor,
    threshold: tl.tensor, scale: tl.tensor, boost: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr, SKIPS_HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are held transposed: a row is a key."""
    first, sequence, head, pair = _place(key_count, heads, TILE, False)
    queries += sequence * queries_batch + head * queries_head
    keys += sequence * keys_batch + head * keys_head
    values += sequence * values_batch + head * values_head
    grad_out += sequence * grad_out_batch + head * grad_out_head
    rows = first + tl.arange(0, TILE)
    if line is not None:
        line += head * (2 * reach + 1)
    if key_mask is not None:
        hidden = tl.load(key_mask + sequence * key_count + rows, mask=rows < key_count, other=0)
    if noise is not None:
        noise += pair * (query_count + key_count)
        key_noise = tl.load(noise + query_count + rows, mask=rows < key_count)

    k = load_rows(keys, keys_row, first, key_count, TILE, HEAD_SIZE, PADDED, True, hidden if SKIPS_HIDDEN else None)
    v = load_rows(values, values_row, first, key_count, TILE, HEAD_SIZE, PADDED, True, hidden if SKIPS_HIDDEN else None)
    key_total, value_total = tl.zeros((TILE, PADDED), tl.float32), tl.zeros((TILE, PADDED), tl.float32)
    down, across = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    for part in tl.static_range(1 if CAUSAL else 0, 4):
        start, stop = part_of(part, first - offset, query_count, query_count, TILE, reach)
        if CAUSAL:  # earlier queries see none of these keys
            start = tl.maximum(start, (first - offset) // TILE * TILE)
        bias = far_bias(part, line, 0 if part == BEFORE else 2 * reach)
        for at in tl.range(start, stop, TILE, num_stages=1 if part == NEAR or part == EDGE else None):
            indices = at + tl.arange(0, TILE)
            q = load_rows(queries, queries_row, at, query_count, TILE, HEAD_SIZE, PADDED, part == EDGE)
            logs = load_run(logsumexp + pair * query_count, indices, query_count, INFINITY, part == EDGE)
            near = near_bias(part, line, reach, at + offset - first, across, down, scale)
            scores = products(k, q, near) * (scale * LOG2E) - (logs * LOG2E - bias)[None, :]
            if CAUSAL and part != AFTER:
                scores = tl.where(at + offset - first + across >= down, scores, -INFINITY)
            if key_mask is not None:
                scores += hidden[:, None]
            g = load_rows(grad_out, grad_out_row, at, query_count, TILE, HEAD_SIZE, PADDED, part == EDGE)
            weights, grad_scores = tl.exp2(scores), products(v, g)
            dropped = weights
            if noise is not None:
                kept = is_kept(key_noise, load_run(noise, indices, query_count, 0, part == EDGE), threshold)
                dropped, grad_scores = tl.where(kept, weights, 0.0), tl.where(kept, grad_scores * boost, 0.0)
            value_total = dot(rounded(dropped, g.dtype), g, value_total, "tf32x3")
            means = load_run(deltas + pair * query_count, indices, query_count, 0, part == EDGE)
            key_total = dot(rounded(weights * (grad_scores - means[None, :]), q.dtype), q, key_total, "tf32x3")
    grad_keys += sequence * grad_keys_batch + head * grad_keys_head
    grad_values += sequence * grad_values_batch + head * grad_values_head
    store_rows(grad_keys, grad_keys_row, first, key_count, key_total * scale, HEAD_SIZE)
    store_rows(grad_values, grad_values_row, first, key_count, value_total * boost, HEAD_SIZE)
