"""Device functions for the reductions along a row, by the names of their primitives.

Along a long row each thread keeps its own running result, so the threads meet only once, at the row's end. A running
result is three tensors [rows, threads]: a value, what it is relative to, and the number of its terms.
"""

import triton
import triton.language as tl

from pentode.backends.triton.common import INTERPRETED, rough_exp

_LARGEST = tl.constexpr(3.4028234e38)


@triton.jit
def reduced(PRIMITIVE: tl.constexpr, terms: tl.tensor) -> tl.tensor:
    """Along the last axis, which is kept."""
    AXIS: tl.constexpr = len(terms.shape) - 1
    if PRIMITIVE == "axis_total":
        result = tl.sum(terms, AXIS, keep_dims=True)
    elif INTERPRETED:  # which would call any other function once for each element, and passes over NaN
        extreme = (
            tl.max(terms, AXIS, keep_dims=True) if PRIMITIVE == "axis_max" else tl.min(terms, AXIS, keep_dims=True)
        )
        result = extreme + tl.sum(tl.where(terms == terms, 0, terms), AXIS, keep_dims=True)
    elif PRIMITIVE == "axis_max":
        result = tl.reduce(terms, AXIS, _larger, keep_dims=True)
    else:
        result = tl.reduce(terms, AXIS, _smaller, keep_dims=True)
    return result


@triton.jit
def started(PRIMITIVE: tl.constexpr, neutral: tl.tensor) -> tl.tuple:
    zero = tl.zeros(neutral.shape, tl.float32)
    return (zero, zero - _LARGEST, zero) if PRIMITIVE == "axis_exp_total" else (neutral, zero, zero)


@triton.jit
def continued(
    PRIMITIVE: tl.constexpr, running: tl.tuple, terms: tl.tensor, rest: tl.tensor, VECTOR: tl.constexpr
) -> tl.tuple:
    """With a block of terms, which are neutral past the `rest` of the row."""
    value, origin, count = running[0][:, :, None], running[1][:, :, None], running[2][:, :, None]
    terms = _by_thread(terms, value.shape[1], VECTOR)
    if PRIMITIVE == "axis_exp_total":
        peak = tl.minimum(tl.maximum(origin, reduced("axis_max", terms)), _LARGEST)  # finite, so inf - peak is inf
        value, origin = value * rough_exp(origin - peak) + _sum(rough_exp(terms - peak)), peak
    elif PRIMITIVE == "axis_spread":
        # Not a sum of the mask, which Triton would lay out across the threads.
        turns = tl.cdiv(tl.maximum(rest // VECTOR - tl.arange(0, value.shape[1])[None, :, None], 0), value.shape[1])
        inside = tl.arange(0, terms.shape[2])[None, None, :] // VECTOR < turns
        more = tl.minimum(turns * VECTOR, terms.shape[2]).to(tl.float32)
        mean = _sum(terms) / tl.maximum(more, 1)
        deviations, step = tl.where(inside, terms - mean, 0), (mean - origin) * (more / tl.maximum(count + more, 1))
        value += _sum(deviations * deviations) + step * ((mean - origin) * count)
        origin, count = origin + step, count + more
    elif PRIMITIVE == "axis_total":
        value += _sum(terms)
    elif PRIMITIVE == "axis_max":
        value = _larger(value, reduced(PRIMITIVE, terms))
    else:
        value = _smaller(value, reduced(PRIMITIVE, terms))
    return tl.sum(value, 2), tl.sum(origin, 2), tl.sum(count, 2)


@triton.jit
def merged(PRIMITIVE: tl.constexpr, running: tl.tuple) -> tl.tuple:
    """As if one thread had taken all the terms."""
    value, origin, count = running
    if PRIMITIVE == "axis_exp_total":
        shared = reduced("axis_max", origin)
        whole = _sum(value * rough_exp(origin - shared))
    elif PRIMITIVE == "axis_spread":
        shared = _sum(origin * count) / tl.maximum(_sum(count), 1)
        whole = _sum(value + count * (origin - shared) * (origin - shared))
    else:
        shared, whole = _sum(origin), reduced(PRIMITIVE, value)
    return whole, shared, _sum(count)


@triton.jit
def publish(running: tl.tuple, shares: tl.tensor, rank: tl.tensor, CLUSTER: tl.constexpr) -> None:
    """One program's, at the address that its cluster has for them."""
    for part in tl.static_range(3):
        tl.store(_share(shares, running[part], part, rank, CLUSTER), running[part])


@triton.jit
def await_cluster() -> None:
    code: tl.constexpr = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)


@triton.jit
def gathered(like: tl.tuple, shares: tl.tensor, CLUSTER: tl.constexpr) -> tl.tuple:
    ranks = tl.arange(0, CLUSTER)[None, :]
    value = tl.load(_share(shares, like[0], 0, ranks, CLUSTER), cache_modifier=".cg")
    origin = tl.load(_share(shares, like[1], 1, ranks, CLUSTER), cache_modifier=".cg")
    return value, origin, tl.load(_share(shares, like[2], 2, ranks, CLUSTER), cache_modifier=".cg")


@triton.jit
def _share(shares: tl.tensor, like: tl.tensor, PART: tl.constexpr, rank: tl.tensor, CLUSTER: tl.constexpr) -> tl.tensor:
    words = (tl.arange(0, like.shape[0])[:, None] * 3 + PART) * CLUSTER + rank
    return (shares + 8 * words).to(tl.pointer_type(like.dtype))


@triton.jit
def _by_thread(x: tl.tensor, THREADS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """[rows, threads, the elements that one holds]. Triton deals a row's vectors out in turn, so none moves."""
    ROWS: tl.constexpr = x.shape[0]
    TURNS: tl.constexpr = x.shape[1] // (THREADS * VECTOR)
    dealt = tl.permute(tl.reshape(x, (ROWS, TURNS, THREADS, VECTOR)), (0, 2, 1, 3))
    return tl.reshape(dealt, (ROWS, THREADS, TURNS * VECTOR))


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    return reduced("axis_total", x)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)
