"""Device functions for the reductions along a row, by the names of their primitives.

Along a long row each thread keeps its own running result, so the threads meet only once, at the row's end.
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
    """The running results, each [rows, threads, 1]: a value, what it is relative to, and the number of its terms."""
    zero = tl.zeros(neutral.shape, tl.float32)
    return (zero, zero - _LARGEST, zero) if PRIMITIVE == "axis_exp_total" else (neutral, zero, zero)


@triton.jit
def continued(
    PRIMITIVE: tl.constexpr, running: tl.tuple, terms: tl.tensor, inside: tl.tensor, VECTOR: tl.constexpr
) -> tl.tuple:
    """With a block of terms, which are neutral where they are not inside the row."""
    value, origin, count = running
    inside = _by_thread(tl.broadcast_to(inside, terms.shape), value.shape[1], VECTOR)
    terms = _by_thread(terms, value.shape[1], VECTOR)
    if PRIMITIVE == "axis_exp_total":
        peak = tl.minimum(tl.maximum(origin, reduced("axis_max", terms)), _LARGEST)  # finite, so inf - peak is inf
        value, origin = value * rough_exp(origin - peak) + _sum(rough_exp(terms - peak)), peak
    elif PRIMITIVE == "axis_spread":
        more = _sum(inside.to(tl.float32))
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
    return value, origin, count


@triton.jit
def finished(PRIMITIVE: tl.constexpr, running: tl.tuple) -> tl.tensor:
    """[rows, 1]"""
    value, origin, count = tl.sum(running[0], 2), tl.sum(running[1], 2), tl.sum(running[2], 2)
    if PRIMITIVE == "axis_exp_total":
        result = _sum(value * rough_exp(origin - reduced("axis_max", origin)))
    elif PRIMITIVE == "axis_spread":
        offset = origin - _sum(origin * count) / _sum(count)
        result = _sum(value + count * offset * offset)
    else:
        result = reduced(PRIMITIVE, value)
    return result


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
