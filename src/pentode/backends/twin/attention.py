"""Attention and its gradients a block of queries at a time, so in linear memory, with the matmuls left to BLAS.

A block's queries are taken in reverse. Its bias is then a view of one line: each row starts one further along.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pentode.backends.work import MIXERS, Attention, Gradients, along_keys

_BLOCK_SCORES = 2**20
_BLOCK_QUERIES = 128
_NEGLIGIBLE = -60.0  # smaller weights are zero: their products could be subnormal, and slow


class _Block(NamedTuple):
    heads: tuple[int, slice]  # of one sequence
    rows: slice
    first_distance: int  # its place among all of them, from the largest down
    queries: Tensor  # float32, reversed and scaled
    keys: Tensor  # those that it may see
    values: Tensor
    scores: Tensor
    kept: Tensor | None

    def taken(self, tensor: Tensor) -> Tensor:
        return tensor[self.heads][:, self.rows].flip(1).float()

    def put(self, tensor: Tensor, values: Tensor) -> None:
        tensor[self.heads][:, self.rows] = values.flip(1)


def attend(work: Attention) -> None:
    with torch.autocast(work.out.device.type, enabled=False):
        for block in _blocks(work):
            weights, peaks, totals = _softmax_parts(block.scores)
            kept_weights = weights if block.kept is None else weights * block.kept * work.boost
            block.put(work.logsumexp, (peaks + totals.log())[..., 0])
            block.put(work.out, kept_weights @ block.values / totals)


def differentiate(work: Attention, gradients: Gradients) -> None:
    key_totals, value_totals = (torch.zeros_like(x, dtype=torch.float32) for x in (work.keys, work.values))
    by_distance = None if gradients.bias is None else gradients.bias[0, :, 0].zero_()
    with torch.autocast(work.out.device.type, enabled=False):
        for block in _blocks(work):
            # Not from the log totals: beside scores of -1e9, float32 has no room for the logarithm of their sum.
            weights, _, totals = _softmax_parts(block.scores)
            grad_out = block.taken(gradients.out) / totals
            (count, height, seen), grad_weights = weights.shape, grad_out @ block.values.mT
            kept = None if block.kept is None else block.kept * work.boost
            if kept is not None:
                grad_weights *= kept
            # Padded with zeros, so that a view with a stride one less has each distance in a column.
            padded = weights.new_empty(count, height, seen + height)
            padded[..., seen:] = 0
            grad_scores = torch.mul(grad_weights, weights, out=padded[..., :seen])
            # Nor from the result, whose rounding would not cancel where one key takes all the weight.
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True) / totals, value=-1)

            block.put(gradients.queries, grad_scores @ block.keys * work.scale)
            key_totals[block.heads][:, :seen] += grad_scores.mT @ block.queries
            value_totals[block.heads][:, :seen] += (weights if kept is None else weights * kept).mT @ grad_out
            if by_distance is not None:
                width = seen + height - 1
                skewed = padded.as_strided((count, height, width), (padded.stride(0), width, 1))
                by_distance[block.heads[1], block.first_distance : block.first_distance + width] += skewed.sum(1)
    gradients.keys.copy_(key_totals)
    gradients.values.copy_(value_totals)


def _softmax_parts(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """exp(scores - peaks) in place, the peaks, and the totals. A row that sees no key has zeros, infinity and 1."""
    peaks = scores.amax(-1, keepdim=True).nan_to_num_(torch.nan, torch.inf, torch.inf)
    weights = torch.threshold_(scores.sub_(peaks), _NEGLIGIBLE, -torch.inf).exp_()
    return weights, peaks, weights.sum(-1, keepdim=True).clamp_(min=1)


def _blocks(work: Attention) -> Iterator[_Block]:
    (batch, heads, queries, _), keys, offset = work.queries.shape, work.keys.shape[2], work.query_offset
    line = work.logsumexp.new_zeros(heads, 1) if work.line is None else work.line.float()
    line = along_keys(line, queries, keys, offset)
    if work.causal:
        line[:, offset + queries :] = -torch.inf
    together = max(1, _BLOCK_SCORES // (min(queries, _BLOCK_QUERIES) * keys))
    for sequence in range(batch):
        for head in range(0, heads, together):
            chosen = sequence, slice(head, head + together)
            all_keys, all_values = work.keys[chosen].float(), work.values[chosen].float()
            if work.key_mask is not None:  # a weight of 0 would not cancel a NaN
                is_hidden = work.key_mask[sequence, :, None].isneginf()
                all_keys, all_values = all_keys.masked_fill(is_hidden, 0), all_values.masked_fill(is_hidden, 0)
            for first in range(0, queries, _BLOCK_QUERIES):
                end = min(first + _BLOCK_QUERIES, queries)
                rows, seen = slice(first, end), min(keys, end + offset) if work.causal else keys
                q, k, v = (
                    work.queries[chosen][:, rows].flip(1).float() * work.scale,
                    all_keys[:, :seen],
                    all_values[:, :seen],
                )
                scores = (q @ k.mT).add_(line[chosen[1], queries - end :].unfold(1, seen, 1)[:, : end - first])
                if work.key_mask is not None:
                    scores += work.key_mask[sequence, :seen]
                kept = None
                if work.noise is not None:
                    noise = work.noise[chosen]
                    mixed = (noise[:, rows, None].flip(1) ^ noise[:, None, queries : queries + seen]).mul_(MIXERS[0])
                    kept = mixed.bitwise_xor_(mixed >> 15).mul_(MIXERS[1]) >= work.threshold
                yield _Block(chosen, rows, queries - end, q, k, v, scores, kept)
