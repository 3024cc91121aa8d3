"""The twins of the arithmetic steps. All work in float32 and round once."""

import torch
from torch import Tensor

from pentode.backends.twin.formulas import rules_on
from pentode.formats import BlockFormat
from pentode.ir.plan import (
    RESCORED_RUNS,
    RUN,
    Attend,
    DecodeAttention,
    Embed,
    Linear,
    Matrix,
    Norm,
    Normalize,
    Screen,
    StoreKV,
)
from pentode.ir.slots import Field


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))  # float16 overflows once a square's root reaches 256
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def embed(step: Embed) -> None:
    x = _values(step.table, step.table.data[step.ids]) * step.scale
    if step.positions:
        table, indices = step.positions.table, step.positions.indices
        x += table[indices.clamp(max=len(table) - 1).masked_fill(step.ids == step.positions.skipped_token, -1)]
    step.out.copy_(normed(x, step.norm))


def normalize(step: Normalize) -> None:
    step.out.copy_(normed(step.x, step.norm))


def linear(step: Linear) -> None:
    x, bias = normed(step.x, step.norm), 0 if step.bias is None else step.bias
    product = x @ _values(step.weight, step.weight.data).T + bias
    if step.normed is not None:
        step.normed.copy_(x)
    if screen := step.screen:
        product = _screened(normed(step.x, screen.norm), x @ screen.means[:, None] + bias, product, screen)
    inputs = {"product": product, "gate": product[:, ::2], "up": product[:, 1::2], "residual": step.out.float()}
    step.out.copy_(step.epilogue.evaluate(rules_on(x.device), *(inputs[name] for name in step.epilogue.inputs))[0])


def attend(step: Attend) -> None:
    for (first_query, queries), (first_key, keys) in zip(
        step.query_spans.table.tolist(), step.key_spans.table.tolist(), strict=True
    ):
        query_rows, key_rows = slice(first_query, first_query + queries), slice(first_key, first_key + keys)
        distances = torch.arange(queries, device=step.out.device)[:, None] - torch.arange(keys, device=step.out.device)
        bias = _bias(step.bias, distances)
        if step.causal:
            bias = bias.masked_fill(distances < 0, -torch.inf)
        if step.key_mask is not None:
            bias = bias + step.key_mask[key_rows]
        step.out[query_rows] = _attention(
            step.queries[query_rows], step.keys[key_rows], step.values[key_rows], bias, step
        )


def store_kv(step: StoreKV) -> None:
    is_kept = step.cache_rows >= 0
    step.kv_cache[step.cache_rows[is_kept]] = step.new_kv[is_kept].to(step.kv_cache.dtype)


def decode_attention(step: DecodeAttention) -> None:
    device = step.out.device
    for slot, state in enumerate(step.slots.state.tolist()):
        position = state[Field.POSITION]
        if state[Field.DONE]:
            step.out[slot] = 0
            continue
        if step.new_kv is None:
            rows = state[Field.SOURCE_START] + torch.arange(state[Field.SOURCE_LENGTH], device=device)
        else:
            rows = step.slots.cache_indirection[slot, : position + 1]
            step.kv_cache[rows[-1]] = step.new_kv[slot]
        keys, values = step.kv_cache[rows].chunk(2, -1)
        bias = _bias(step.bias, position - torch.arange(len(rows), device=device)[None])
        step.out[slot] = _attention(step.queries[slot, None], keys, values, bias, step)[0]


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x.float()
    if norm.bias is None:
        return rms_norm(x, norm)
    return rms_norm(x.float() - x.float().mean(-1, keepdim=True), norm) + norm.bias


def _screened(x: Tensor, offsets: Tensor, exact: Tensor, screen: Screen) -> Tensor:
    coarse, tokens = x @ _values(screen.coarse, screen.coarse.data).T + offsets, exact.shape[1]
    maxima = torch.nn.functional.pad(coarse, (0, -tokens % RUN), value=-torch.inf).unflatten(1, (-1, RUN)).amax(2)
    ranks = maxima.argsort(descending=True, stable=True).argsort().repeat_interleave(RUN, 1)[:, :tokens]
    return torch.where((ranks < RESCORED_RUNS) | (screen.slots.state[:, Field.IS_PLAIN, None] == 0), exact, coarse)


def _values(matrix: Matrix, canonical: Tensor) -> Tensor:
    return matrix.format.decode(canonical) if isinstance(matrix.format, BlockFormat) else canonical.float()


def _bias(line: Tensor | None, distances: Tensor) -> Tensor:
    if line is None:
        return torch.zeros_like(distances, dtype=torch.float32)
    reach = line.shape[1] // 2
    return line[:, reach + distances.clamp(-reach, reach)]


def _attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, step: Attend | DecodeAttention) -> Tensor:
    q, k, v = (x.float().unflatten(-1, (step.heads, -1)).transpose(0, 1) for x in (queries, keys, values))
    scores = q @ k.mT * step.scale + bias
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return torch.matmul(weights, v).transpose(0, 1).flatten(1)
