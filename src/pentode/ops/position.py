"""T5's relative position buckets, and the bias that a table gives them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import BiasGradient, DenseBias
from pentode.core.buckets import LINE_MARGIN, first_distances, fit_together, line_buckets
from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.core.sizes import next_power_of_two
from pentode.core.torch_private import assert_in_graph
from pentode.formula import Expr
from pentode.formula.functions import stored_as, sum, where
from pentode.kernels import kernel
from pentode.kernels.replays import replayed
from pentode.ops.checks import plain, require_tensor
from pentode.ops.operator import composite_op, custom_op

MOST_POSITIONS = 2**30  # kernels hold distances in 32 bits
_GRADIENT_ROWS = 256


def relative_position_bucket(
    relative_position: Tensor, num_buckets: int = 32, max_distance: int = 128, is_bidirectional: bool = False
) -> Tensor:
    """The int64 bucket of each key's position less its query's."""
    num_buckets = plain("relative_position_bucket: num_buckets", num_buckets, int)
    max_distance, is_bidirectional = plain_settings("relative_position_bucket", max_distance, is_bidirectional)
    return _bucket_op(relative_position, num_buckets, max_distance, is_bidirectional)


@replayed
def relative_position_bias(
    bias_table: Tensor,
    query_length: int | Tensor,
    key_length: int | Tensor | None = None,
    max_distance: int = 128,
    is_bidirectional: bool = False,
    query_offset: int = 0,
    column_major: bool = False,
) -> Tensor:
    """The bias [1, heads, queries, keys] from a table [buckets, heads], whose memory is by head if `column_major`."""
    title = "relative_position_bias"
    max_distance, is_bidirectional = plain_settings(title, max_distance, is_bidirectional)
    check_table(title, bias_table, max_distance, is_bidirectional)
    column_major = plain(f"{title}: column_major", column_major, bool)
    query_offset = plain(f"{title}: query_offset", query_offset, int)
    queries = _length(f"{title}: query_length", query_length)
    keys = queries if key_length is None else _length(f"{title}: key_length", key_length)
    if torch.compiler.is_compiling() and (isinstance(query_length, Tensor) or isinstance(key_length, Tensor)):
        # A graph cannot branch on a tensor's value, but it can assert as it runs.
        assert_in_graph(queries >= 0)
        assert_in_graph(keys >= 0)
        assert_in_graph(queries + keys + query_offset <= MOST_POSITIONS)
    check_positions(title, queries, keys, query_offset)
    table = bias_table.reshape(bias_table.shape[1], len(bias_table)).T if column_major else bias_table
    return _bias(table, queries, keys, max_distance, is_bidirectional, query_offset)


def plain_settings(title: str, max_distance: int, is_bidirectional: bool) -> tuple[int, bool]:
    max_distance = plain(f"{title}: max_distance", max_distance, int)
    return max_distance, plain(f"{title}: is_bidirectional", is_bidirectional, bool)


def check_table(title: str, table: Tensor, max_distance: int, is_bidirectional: bool) -> None:
    require_tensor(f"{title}: bias_table", table, FLOATS)
    if table.dim() != 2:
        raise ArgumentError(f"{title}: bias_table must be [buckets, heads], not {list(table.shape)}")
    check_buckets(title, table.shape[0], max_distance, is_bidirectional)


def check_buckets(title: str, buckets: int, max_distance: int, is_bidirectional: bool) -> None:
    if not fit_together(buckets, max_distance, is_bidirectional) or max_distance >= 2**62:
        raise ArgumentError(f"{title}: {buckets} buckets and a max_distance of {max_distance} do not fit together")


def check_positions(title: str, queries: int, keys: int, query_offset: int) -> None:
    """For a call. An exported length may have no upper bound, so the operator also runs `require_positions`."""
    if not torch.compiler.is_exporting():
        require_positions(title, queries, keys, query_offset)


def require_positions(title: str, queries: int, keys: int, query_offset: int) -> None:
    if queries < 0 or keys < 0 or query_offset < 0 or queries + keys + query_offset > MOST_POSITIONS:
        given = f"{queries}, {keys} and {query_offset}"
        raise ArgumentError(f"{title}: lengths and query_offset must be at least 0, and 2^30 in all, not {given}")


def buckets_within(table: Tensor, max_distance: int, is_bidirectional: bool, farthest: int) -> Tensor:
    """The int32 bucket of each place on the bias line, which need not reach past the `farthest` distance."""
    buckets = table.shape[0]
    reach = min(first_distances(buckets, max_distance, is_bidirectional)[-1], next_power_of_two(farthest)) + LINE_MARGIN
    return _line_buckets(buckets, max_distance, is_bidirectional, reach, table.device)


def table_gradient(table: Tensor, max_distance: int, is_bidirectional: bool, by_distance: BiasGradient) -> Tensor:
    """By a masked sum: index_add would use atomics, and differ from run to run."""
    sums, distances = by_distance
    members = _members(len(table), max_distance, is_bidirectional, distances, table.device)
    totals = _sum_to(sums, sums.new_empty(sums.shape[1], 1, sums.shape[3]))
    gradient: Tensor = _sum_members(members, totals, table.new_empty(*table.shape, 1, 1), table.dtype)
    return gradient.view(table.shape)


@kernel
def _sum_to(x: Expr, like: Expr) -> Expr:
    return sum(x, per=like)


@kernel
def _sum_members(is_member: Expr, x: Expr, like: Expr, dtype: torch.dtype) -> Expr:
    return sum(stored_as(where(is_member, x, 0), dtype), per=like)


@lru_cache(256)
def _line_buckets(buckets: int, max_distance: int, bidirectional: bool, reach: int, device: torch.device) -> Tensor:
    return torch.tensor(line_buckets(buckets, max_distance, bidirectional, reach), dtype=torch.int32, device=device)


@lru_cache(16)
def _members(
    buckets: int, max_distance: int, bidirectional: bool, runs: tuple[range, ...], device: torch.device
) -> Tensor:
    """[buckets, 1, 1, distances]: whether each distance is in each bucket."""
    distances = torch.cat([torch.arange(run.start, run.stop, run.step, device="cpu") for run in runs])
    owners = _bucket(-distances, buckets, max_distance, bidirectional)
    return (owners == torch.arange(buckets, device="cpu")[:, None, None, None]).to(device)


def _length(what: str, length: int | Tensor) -> int:
    if not isinstance(length, Tensor):
        number: int = plain(what, length, int)
        return number
    require_tensor(what, length, [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
    if length.numel() != 1 or not length.is_cpu:
        raise ArgumentError(f"{what} must be an int, or a tensor of one integer on the CPU")
    return int(length.item())


def _bucket(position: Tensor, num_buckets: int = 32, max_distance: int = 128, is_bidirectional: bool = False) -> Tensor:
    require_tensor("relative_position_bucket: relative_position", position, [torch.int32, torch.int64])
    check_buckets("relative_position_bucket", num_buckets, max_distance, is_bidirectional)
    starts = first_distances(num_buckets, max_distance, is_bidirectional)
    near = position.long().clamp(-max_distance, max_distance if is_bidirectional else 0)  # so that abs cannot wrap
    buckets = torch.bucketize(near.abs().contiguous(), near.new_tensor(starts[1:]), right=True)
    return buckets + (near > 0) * len(starts) if is_bidirectional else buckets


def _allocate_bias(table: Tensor, queries: int, keys: int, *_: object) -> Tensor:
    return table.new_empty(1, table.shape[1], queries, keys)


@replayed
def _run_bias(table: Tensor, queries: int, keys: int, max_distance: int, bidirectional: bool, offset: int) -> Tensor:
    require_positions("relative_position_bias", queries, keys, offset)
    backend = backend_for(table.device)
    out = backend.result((1, table.shape[1], queries, keys), table.dtype)
    if out.numel():
        buckets = buckets_within(table, max_distance, bidirectional, max(queries + offset, keys))
        backend.perform(DenseBias(table, buckets, out[0], offset))
    return out


def _allocate_table_gradient(gradient: Tensor, buckets: int, *_: object) -> Tensor:
    return gradient.new_empty(buckets, gradient.shape[1])


def _run_table_gradient(gradient: Tensor, buckets: int, max_distance: int, bidirectional: bool, offset: int) -> Tensor:
    (_, heads, queries, keys), table = gradient.shape, _allocate_table_gradient(gradient, buckets)
    if not gradient.numel():
        return table.zero_()
    sums = gradient.new_zeros(heads, queries + keys - 1, dtype=torch.float32)
    for end in range(queries, 0, -_GRADIENT_ROWS):
        # Reversed and padded with zeros, rows read with a stride one less have each distance in a column.
        rows = gradient[0, :, max(end - _GRADIENT_ROWS, 0) : end].flip(1)
        height, padded = rows.shape[1], torch.nn.functional.pad(rows, (0, rows.shape[1])).flatten(1)
        skewed = padded[:, :-height].unflatten(1, (height, keys + height - 1))
        sums[:, queries - end :][:, : skewed.shape[2]] += skewed.sum(1, dtype=torch.float32)
    distances = range(offset + queries - 1, offset - keys, -1)
    return table_gradient(table, max_distance, bidirectional, BiasGradient(sums[None, :, None], (distances,)))


def _save_for_bias(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = inputs[0].shape[0], *inputs[3:]


def _save_for_table_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = *inputs[0].shape[2:], *inputs[2:]


_SETTINGS = "int max_distance, bool is_bidirectional, SymInt query_offset"
_bucket_op = composite_op(
    "relative_position_bucket",
    "(Tensor relative_position, int num_buckets=32, int max_distance=128, bool is_bidirectional=False) -> Tensor",
    _bucket,
)
# Both are linear, and each is the other's derivative.
_bias: Callable[..., Tensor] = custom_op(
    "relative_position_bias",
    f"(Tensor bias_table, SymInt query_length, SymInt key_length, {_SETTINGS}) -> Tensor",
    _run_bias,
    fake=_allocate_bias,
    setup_context=_save_for_bias,
    backward=lambda ctx, gradient: (_table_gradient(gradient, *ctx.settings), *[None] * 5),
)
_table_gradient: Callable[..., Tensor] = custom_op(
    "relative_position_bias_backward",
    f"(Tensor gradient, SymInt buckets, {_SETTINGS}) -> Tensor",
    _run_table_gradient,
    fake=_allocate_table_gradient,
    setup_context=_save_for_table_gradient,
    backward=lambda ctx, gradient: (_bias(gradient, *ctx.settings), *[None] * 4),
)
