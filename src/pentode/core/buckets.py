"""T5's relative position buckets, in exact integer arithmetic, and the bias line that attention kernels read."""

from bisect import bisect_left, bisect_right
from functools import cache

import torch

from pentode.core.errors import ArgumentError

# A line is constant over this many values at each end, so a kernel may clamp the start of a vector or a tile.
LINE_MARGIN = 128


def fit_together(buckets: int, max_distance: int, bidirectional: bool) -> bool:
    """Half of a direction's buckets hold one distance each. There must be one, and distances left for the rest."""
    return 1 <= buckets // (4 if bidirectional else 2) < max_distance


@cache
def first_distances(buckets: int, max_distance: int, bidirectional: bool) -> tuple[int, ...]:
    """The smallest distance in each bucket of one direction.

    A float logarithm will not do: at distances 16, 32 and 64 it is an ulp away from picking the bucket below.
    """
    if not fit_together(buckets, max_distance, bidirectional):
        raise ArgumentError(f"{buckets} position buckets and a maximum distance of {max_distance} do not fit together")
    count = buckets // 2 if bidirectional else buckets
    exact = count // 2
    spaced = count - exact
    distances = range(max_distance + 1)
    starts = (
        bisect_left(distances, max_distance**step * exact ** (spaced - step), key=lambda d: d**spaced)
        for step in range(spaced)
    )
    return (*range(exact), *starts)


def line_buckets(buckets: int, max_distance: int, bidirectional: bool, reach: int) -> list[int]:
    """For each query's position less a key's, from -reach to reach."""
    starts = first_distances(buckets, max_distance, bidirectional)
    behind = [bisect_right(starts, distance) - 1 for distance in range(reach + 1)]
    return [len(starts) + bucket if bidirectional else 0 for bucket in behind[:0:-1]] + behind


def bias_line(table: torch.Tensor, max_distance: int, bidirectional: bool) -> torch.Tensor:
    """Spread a [buckets, heads] table into float32 [heads, 2 * reach + 1].

    The bias of a query and a key is `line[head, reach + clamp(query - key, -reach, reach)]`.
    """
    reach = first_distances(len(table), max_distance, bidirectional)[-1] + LINE_MARGIN
    buckets = line_buckets(len(table), max_distance, bidirectional, reach)
    # Kernels take the line's length from its stride, which `contiguous` would leave at 1 for a single head.
    return table[buckets].T.float().clone(memory_format=torch.contiguous_format)
