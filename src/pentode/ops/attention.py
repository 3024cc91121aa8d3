"""Attention with T5's learnt relative bias, in memory linear in the lengths."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import Attention, AttentionBackward, Gradients
from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.formula import Expr
from pentode.formula.functions import cast, where
from pentode.kernels import kernel
from pentode.kernels.replays import replayed
from pentode.ops.checks import plain, plain_float32, require_device, require_tensor
from pentode.ops.dropout import draw_noise
from pentode.ops.operator import custom_op
from pentode.ops.position import (
    buckets_within,
    check_positions,
    check_table,
    plain_settings,
    require_positions,
    table_gradient,
)

_TITLE = "relative_attention"
MOST_HEAD_SIZE = 128
LEAST_SCALE = 1e-20  # the GPU divides the bias by it
_MASK_DTYPES = torch.bool, torch.int64, torch.int32, torch.int8, torch.uint8


@replayed
def relative_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias_table: Tensor | None,
    *,
    causal: bool = False,
    is_bidirectional: bool | None = None,
    max_distance: int = 128,
    key_mask: Tensor | None = None,
    query_offset: int = 0,
    scale: float = 1.0,
    dropout_p: float = 0.0,
) -> Tensor:
    """dropout(softmax(scale * q @ k.T + bias)) @ v, on [batch, heads, length, head size].

    The bias is `relative_position_bias`'s, and is bidirectional unless causal. `key_mask` is [batch, keys], with 0 to
    hide a key. Query i is at position `query_offset + i`. One that can see no key gives zeros.
    """
    causal, query_offset = plain(f"{_TITLE}: causal", causal, bool), plain(f"{_TITLE}: query_offset", query_offset, int)
    is_bidirectional = not causal if is_bidirectional is None else is_bidirectional
    max_distance, is_bidirectional = plain_settings(_TITLE, max_distance, is_bidirectional)
    check_tensors(q, k, v, key_mask)
    check_positions(_TITLE, q.shape[2], k.shape[2], query_offset)
    if bias_table is not None:
        check_table(_TITLE, bias_table, max_distance, is_bidirectional)
        require_device(f"{_TITLE}: bias_table", bias_table, q)
        if bias_table.shape[1] != q.shape[1]:
            raise ArgumentError(f"{_TITLE}: bias_table has {bias_table.shape[1]} heads, but q has {q.shape[1]}")
    scale, dropout_p = plain_float32(f"{_TITLE}: scale", scale), plain(f"{_TITLE}: dropout_p", dropout_p, float, int)
    if not (LEAST_SCALE <= scale < math.inf and 0 <= dropout_p <= 1):
        given = f"{scale} and {dropout_p}"
        raise ArgumentError(f"{_TITLE}: scale must be at least {LEAST_SCALE} and dropout_p from 0 to 1, not {given}")

    settings = Settings(causal, is_bidirectional, max_distance, query_offset, scale, float(dropout_p))
    return attend(q, k, v, bias_table, hidden_keys(key_mask), settings)


class Settings(NamedTuple):
    causal: bool
    is_bidirectional: bool
    max_distance: int
    offset: int
    scale: float
    dropout: float

    def line_of(self, table: Tensor, queries: int, keys: int) -> Tensor:
        buckets = buckets_within(table, self.max_distance, self.is_bidirectional, max(queries + self.offset, keys))
        return backend_for(table.device).bias_line(table, buckets)

    def work(self, *tensors: Any, skips_hidden: bool = False) -> Attention:
        return Attention._make((*tensors, self.causal, self.offset, self.scale, self.dropout, skips_hidden))

    def backward(self, work: Attention, gradients: Sequence[Tensor], table: Tensor | None) -> Tensor | None:
        """From the gradient of `out`, write those of q, k and v. Given the table, return its gradient."""
        backend = backend_for(work.out.device)
        if table is None:
            backend.perform(AttentionBackward(work, Gradients._make((*gradients, None))))
            return None
        by_distance = backend.empty_bias_gradient(work)
        backend.perform(AttentionBackward(work, Gradients._make((*gradients, by_distance.sums))))
        return table_gradient(table, self.max_distance, self.is_bidirectional, by_distance)


def hidden_keys(key_mask: Tensor | None) -> Tensor | None:
    """What the kernels add to the scores: 0, or minus infinity."""
    if key_mask is None:
        return None
    return _hide(key_mask if key_mask.dtype in _MASK_DTYPES else key_mask.bool())  # a model takes any


@kernel
def _additive(is_seen: Expr) -> Expr:
    return cast(where(is_seen != 0, 0.0, -math.inf), torch.float32)


def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, hidden: Tensor | None, settings: Settings) -> Tensor:
    """With no checks."""
    noise = draw_noise(q, *q.shape[:2], q.shape[2] + k.shape[2]) if settings.dropout else None
    return _forward(q, k, v, table, hidden, noise, *settings)[0]


def check_tensors(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> None:
    require_tensor(f"{_TITLE}: q", q, FLOATS)
    require_tensor(f"{_TITLE}: k", k, [q.dtype])
    if q.dim() != 4 or k.dim() != 4 or q.shape[:2] != k.shape[:2] or q.shape[3] != k.shape[3]:
        shapes = f"{list(q.shape)} and {list(k.shape)}"
        raise ArgumentError(
            f"{_TITLE}: q and k must be [batch, heads, length, head size], alike but for length: {shapes}"
        )
    if not 0 < q.shape[3] <= MOST_HEAD_SIZE:
        raise ArgumentError(f"{_TITLE}: the head size must be from 1 to {MOST_HEAD_SIZE}, not {q.shape[3]}")
    require_tensor(f"{_TITLE}: v", v, [q.dtype], k.shape)
    require_device(f"{_TITLE}: k", k, q)
    require_device(f"{_TITLE}: v", v, q)
    if key_mask is not None:
        require_tensor(f"{_TITLE}: key_mask", key_mask, _MASK_DTYPES, (k.shape[0], k.shape[2]))
        require_device(f"{_TITLE}: key_mask", key_mask, q)


def _like(x: Tensor) -> Tensor:
    """With the heads inside the positions if x has them so, which makes joining them free."""
    _, heads, length, size = x.shape
    strides = (size, heads * size) if x.stride(1) < x.stride(2) else (length * size, size)
    return x.new_empty_strided(x.shape, (heads * length * size, *strides, 1))


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


class _Inputs(NamedTuple):
    """As `_ARGUMENTS` declares them."""

    q: Tensor
    k: Tensor
    v: Tensor
    table: Any  # a tensor or None
    hidden: Tensor | None
    noise: Tensor | None
    settings: Settings

    @staticmethod
    def of(arguments: Sequence[Any]) -> "_Inputs":
        return _Inputs._make((*arguments[:6], Settings._make(arguments[6:])))

    def work(self, out: Tensor, logsumexp: Tensor) -> Attention:
        """Keys past a causal mask's last query are cut off. They may hold NaN, which a weight of 0 would not cancel."""
        q, k, v, table, hidden, noise, settings = self
        queries = q.shape[2]
        if settings.causal and (seen := settings.offset + queries) < k.shape[2]:
            k, v = k[:, :, :seen], v[:, :, :seen]
            hidden = None if hidden is None else hidden[:, :seen]
            noise = None if noise is None else noise[..., : queries + seen]
        line = None if table is None else settings.line_of(table, queries, k.shape[2])
        hidden, noise = (None if x is None else x.contiguous() for x in (hidden, noise))
        q, k, v = map(_dense_rows, (q, k, v))
        return settings.work(q, k, v, out, logsumexp, line, hidden, noise, skips_hidden=hidden is not None)


def _allocate(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


@replayed
def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = _Inputs.of(arguments)
    require_positions(_TITLE, given.q.shape[2], given.k.shape[2], given.settings.offset)
    out, logsumexp = _allocate(given.q)
    if not (given.q.numel() and given.k.numel()):
        return out.zero_(), logsumexp.fill_(math.inf)
    backend_for(out.device).perform(given.work(out, logsumexp))
    return out, logsumexp


def _allocate_gradients(
    grad_output: Tensor, out: Tensor, logsumexp: Tensor, wants_table: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    q, k, v, table, *_ = arguments
    return _like(q), _like(k), _like(v), table.new_empty(table.shape) if wants_table else q.new_empty(0)


@replayed
def _run_backward(
    grad_output: Tensor, out: Tensor, logsumexp: Tensor, wants_table: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    given = _Inputs.of(arguments)
    grad_q, grad_k, grad_v, grad_table = _allocate_gradients(grad_output, out, logsumexp, wants_table, *arguments)
    if not (grad_q.numel() and grad_k.numel()):
        return grad_q.zero_(), grad_k.zero_(), grad_v.zero_(), grad_table.zero_()
    work = given.work(_dense_rows(out), logsumexp.contiguous())
    written = grad_q, grad_k, grad_v
    if (seen := work.keys.shape[2]) < grad_k.shape[2]:
        grad_k[:, :, seen:] = grad_v[:, :, seen:] = 0
        written = grad_q, grad_k[:, :, :seen], grad_v[:, :, :seen]
    computed = given.settings.backward(work, (_dense_rows(grad_output), *written), given.table if wants_table else None)
    return grad_q, grad_k, grad_v, grad_table if computed is None else computed


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * 12
    (out, logsumexp, *inputs), wants_table = ctx.saved_tensors, ctx.needs_input_grad[3]
    *gradients, grad_table = _backward(grad_output, out, logsumexp, wants_table, *inputs, *ctx.settings)
    return *gradients, grad_table if wants_table else None, *[None] * 8


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise ArgumentError(f"{_TITLE} has no second derivative: use relative_position_bias and plain attention")


def _forward_flops(q: torch.Size, k: torch.Size, *_: object, **__: object) -> int:
    """Two matmuls. As PyTorch counts its own attention, hidden scores count too."""
    return 2 * 2 * math.prod(q) * k[2]


def _backward_flops(*shapes: Any, **_: object) -> int:
    return 5 * 2 * math.prod(shapes[4]) * int(shapes[5][2])


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias_table, Tensor? hidden, Tensor? noise, bool causal, "
    "bool is_bidirectional, int max_distance, SymInt query_offset, float scale, float dropout_p"
)
_hide: Callable[[Tensor], Tensor] = custom_op(
    "hidden_keys",
    "(Tensor key_mask) -> Tensor",
    lambda key_mask: _additive(key_mask).contiguous(),
    fake=lambda key_mask: key_mask.new_empty(key_mask.shape, dtype=torch.float32),
)
_forward = custom_op(
    _TITLE,
    f"({_ARGUMENTS}) -> (Tensor, Tensor)",
    _run,
    fake=_allocate,
    setup_context=_save,
    backward=_differentiate,
    flops=_forward_flops,
)
_backward = replayed(
    custom_op(
        f"{_TITLE}_backward",
        f"(Tensor gradient, Tensor out, Tensor logsumexp, bool wants_table, {_ARGUMENTS})"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        _run_backward,
        fake=_allocate_gradients,
        setup_context=lambda ctx, inputs, output: None,
        backward=_refuse_second_derivative,
        flops=_backward_flops,
    )
)
