"""The logits processors of one slot, in the order that transformers applies them. ir/tables.py has the layouts.

The row holds each score plus `shift`. Threads read what others have written, so each processor ends with a barrier.
"""

import triton
import triton.language as tl

from pentode.backends.triton import fields
from pentode.backends.triton.common import INFINITY, prefetch
from pentode.backends.triton.fields import load_float
from pentode.ir.slots import MOST_LOG_GROWTH

_RUN = tl.constexpr(512)  # tokens of a list at a time
_WIDE_RUN = tl.constexpr(4096)  # for lists that may have most of the vocabulary
_CANDIDATES = tl.constexpr(32)  # at a time
_FETCHED_LINES = tl.constexpr(256)  # of the cache, at the start of each table
_MOST_LOG_GROWTH = tl.constexpr(MOST_LOG_GROWTH)


@triton.jit
def process(
    row: tl.tensor,
    raw: tl.tensor,
    size: tl.tensor,
    shift: tl.tensor,
    state: tl.tensor,
    past: tl.tensor,
    gathered: tl.tensor,
    tables: tl.tensor,
    HAS_CONTROLS: tl.constexpr,
) -> None:
    """`row` is a copy of `raw`, or all minus infinity if the slot has choices."""
    length = tl.load(state + fields.POSITION) + 1
    written = length - 1 - tl.load(state + fields.PREFIX_LENGTH)
    if HAS_CONTROLS:
        if tl.load(state + fields.CHOICES) != 0:
            _copy_listed(row, raw, tables + tl.load(state + fields.CHOICES) + tl.load(state + fields.CHOICE_NODE))
        if tl.load(state + fields.BIASES) != 0:
            _add_biases(row, tables + tl.load(state + fields.BIASES), past, length)
        if tl.load(state + fields.SOURCE_TOKENS) != 0:
            unique = tables + tl.load(state + fields.SOURCE_TOKENS)
            _penalize(row, unique + 1, tl.load(unique), None, load_float(state + fields.SOURCE_PENALTY), shift)
        if tl.load(state + fields.SOURCE_IDS) != 0:
            source = tables + tl.load(state + fields.SOURCE_IDS)
            _ban_ngrams(row, source + 1, tl.load(source), past, length, tl.load(state + fields.SOURCE_NGRAM_SIZE))
    if load_float(state + fields.REPETITION_PENALTY) != 1:
        _penalize(row, past, length, gathered, load_float(state + fields.REPETITION_PENALTY), shift)
    if tl.load(state + fields.NGRAM_SIZE) > 0:
        _ban_ngrams(row, past, length, past, length, tl.load(state + fields.NGRAM_SIZE))
    if written < tl.load(state + fields.MIN_TOKENS):
        _set_listed(row, tables + tl.load(state + fields.END_TOKENS), -INFINITY)
    if HAS_CONTROLS:
        _control_ends(row, size, shift, state, tables, written)


@triton.jit
def needs_processing(state: tl.tensor, HAS_CONTROLS: tl.constexpr) -> tl.tensor:
    """Unless it does, `process` would ban only the tokens that are `is_too_early`."""
    is_needed = (load_float(state + fields.REPETITION_PENALTY) != 1) | (tl.load(state + fields.NGRAM_SIZE) > 0)
    if HAS_CONTROLS:
        own = tl.load(state + fields.CHOICES) | tl.load(state + fields.BIASES) | tl.load(state + fields.BANNED_FIRST)
        own |= tl.load(state + fields.SOURCE_TOKENS) | tl.load(state + fields.SOURCE_IDS)
        own |= tl.load(state + fields.FORCED_FIRST) | tl.load(state + fields.FORCED_LAST)
        own |= tl.load(state + fields.RENORMALIZES)
        is_needed |= (own != 0) | (tl.load(state + fields.POSITION) > tl.load(state + fields.DECAY_START))
    return is_needed


@triton.jit
def is_too_early(token: tl.tensor, state: tl.tensor, tables: tl.tensor) -> tl.tensor:
    written = tl.load(state + fields.POSITION) - tl.load(state + fields.PREFIX_LENGTH)
    return (written < tl.load(state + fields.MIN_TOKENS)) & _is_end(token, state, tables)


@triton.jit
def _is_end(tokens: tl.tensor, state: tl.tensor, tables: tl.tensor) -> tl.tensor:
    end_tokens, is_end = tables + tl.load(state + fields.END_TOKENS), tokens < 0
    for index in range(tl.load(end_tokens)):
        is_end |= tokens == tl.load(end_tokens + 1 + index)
    return is_end


@triton.jit
def prefetch_tables(state: tl.tensor, tables: tl.tensor, table_words: tl.tensor, HAS_CONTROLS: tl.constexpr) -> None:
    """The weights push them out of the cache at every step, and each load from one waits for the load before."""
    numbers = tl.arange(0, 16)[:, None] + fields.END_TOKENS
    starts = tl.load(state + numbers, mask=numbers < fields.FIELDS, other=0)
    words = starts + tl.where(starts > 0, 32 * tl.arange(0, _FETCHED_LINES if HAS_CONTROLS else 1)[None, :], 0)
    prefetch(tables + tl.minimum(words, table_words - 1))


@triton.jit
def mark_ends(
    tokens: tl.tensor,
    ranks: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    state: tl.tensor,
    tables: tl.tensor,
    HAS_CONTROLS: tl.constexpr,
) -> None:
    """For all of a slot's candidates at once."""
    for first in range(0, count, _CANDIDATES):
        places, words, is_candidate = _run(tokens, first, count, _CANDIDATES)
        is_end = _is_end(words, state, tables)
        if HAS_CONTROLS and tl.load(state + fields.STOP_STRINGS) != 0:
            is_end |= _stop_states_after(words, state, tables) < 0
        exists = tl.load(ranks + places, mask=is_candidate, other=-INFINITY) > -INFINITY
        tl.store(ends + places, (exists & is_end).to(tl.int32), mask=is_candidate)


@triton.jit
def follow_last_token(state: tl.tensor, tables: tl.tensor) -> None:
    written = tl.load(state + fields.POSITION) - tl.load(state + fields.PREFIX_LENGTH)
    token, choices = tl.load(state + fields.TOKEN), tl.load(state + fields.CHOICES)
    if (written > 0) & (choices != 0) & (tl.load(state + fields.PAUSES) == 0):
        node = _child(tables + choices + tl.load(state + fields.CHOICE_NODE), token)
        _replace(state + fields.CHOICE_NODE, node)
    if (written > 0) & (tl.load(state + fields.STOP_STRINGS) != 0):
        _replace(state + fields.STOP_STATE, tl.max(_stop_states_after(token[None], state, tables)))


@triton.jit
def _control_ends(
    row: tl.tensor, size: tl.tensor, shift: tl.tensor, state: tl.tensor, tables: tl.tensor, written: tl.tensor
) -> None:
    """The processors of an answer's first and last tokens."""
    first = tl.where(tl.load(state + fields.PREFIX_LENGTH) == 0, tl.load(state + fields.FORCED_FIRST), 0)
    last = tl.where(written == tl.load(state + fields.MAX_TOKENS) - 1, tl.load(state + fields.FORCED_LAST), 0)
    forced = tl.where(last != 0, last, tl.where(written == 0, first, 0))
    if forced != 0:
        _ban_all(row, size)
        _set_listed(row, tables + forced, shift)
    late = written - tl.load(state + fields.DECAY_START)
    if late > 0:
        growth = tl.exp(tl.minimum(late * load_float(state + fields.LOG_DECAY), _MOST_LOG_GROWTH)) - 1
        end_tokens = tables + tl.load(state + fields.END_TOKENS)
        _, tokens, is_listed = _run(end_tokens + 1, 0, tl.load(end_tokens), _RUN)
        values = tl.load(row + tokens, mask=is_listed, other=-INFINITY)
        tl.store(row + tokens, values + tl.abs(values - shift) * growth, mask=values > -INFINITY)
        tl.debug_barrier()
    if written == (first != 0).to(tl.int32):
        _set_listed(row, tables + tl.load(state + fields.BANNED_FIRST), -INFINITY)


@triton.jit
def _run(
    tokens: tl.tensor, first: tl.tensor, count: tl.tensor, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    places = first + tl.arange(0, RUN)
    return places, tl.load(tokens + places, mask=places < count, other=0), places < count


@triton.jit
def _replace(word: tl.tensor, value: tl.tensor) -> None:
    tl.debug_barrier()
    tl.store(word, value)
    tl.debug_barrier()


@triton.jit
def _ban_all(row: tl.tensor, size: tl.tensor) -> None:
    for first in range(0, size, _WIDE_RUN):
        ids = first + tl.arange(0, _WIDE_RUN)
        tl.store(row + ids, -INFINITY, mask=ids < size)
    tl.debug_barrier()


@triton.jit
def _set_listed(row: tl.tensor, table: tl.tensor, value: tl.tensor) -> None:
    for first in range(0, tl.load(table), _RUN):
        _, tokens, is_listed = _run(table + 1, first, tl.load(table), _RUN)
        tl.store(row + tokens, value, mask=is_listed)
    tl.debug_barrier()


@triton.jit
def _copy_listed(row: tl.tensor, raw: tl.tensor, table: tl.tensor) -> None:
    for first in range(0, tl.load(table), _WIDE_RUN):
        _, tokens, is_listed = _run(table + 1, first, tl.load(table), _WIDE_RUN)
        tl.store(row + tokens, tl.load(raw + tokens, mask=is_listed), mask=is_listed)
    tl.debug_barrier()


@triton.jit
def _child(node: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Or 0, which is the root, if there is none. All threads look at once: a binary search would wait for each load."""
    count, children = tl.load(node), tl.zeros((_WIDE_RUN,), tl.int32)
    for first in range(0, count, _WIDE_RUN):
        places, tokens, is_listed = _run(node + 1, first, count, _WIDE_RUN)
        children |= tl.load(node + 1 + count + places, mask=is_listed & (tokens == token), other=0)
    return tl.max(children)


@triton.jit
def _add_biases(row: tl.tensor, root: tl.tensor, past: tl.tensor, length: tl.tensor) -> None:
    node, place = tl.zeros((), tl.int32), length
    while (place == length) | (node != 0):
        entries = root + node + 1 + 2 * tl.load(root + node)
        count = tl.load(entries)
        for first in range(0, count, _WIDE_RUN):
            places, tokens, is_listed = _run(entries + 1, first, count, _WIDE_RUN)
            biases = tl.load(entries + 1 + count + places, mask=is_listed, other=0).to(tl.float32, bitcast=True)
            tl.store(row + tokens, tl.load(row + tokens, mask=is_listed) + biases, mask=is_listed)
        tl.debug_barrier()
        place -= 1
        node = _child(root + node, tl.load(past + place, mask=place >= 0, other=-1))


@triton.jit
def _penalize(
    row: tl.tensor, listed: tl.tensor, count: tl.tensor, gathered: tl.tensor, penalty: tl.tensor, shift: tl.tensor
) -> None:
    """If a token may be listed twice, all the scores are first `gathered`."""
    if gathered is not None:
        for first in range(0, count, _RUN):
            places, tokens, is_listed = _run(listed, first, count, _RUN)
            tl.store(gathered + places, tl.load(row + tokens), mask=is_listed)
        tl.debug_barrier()
    for first in range(0, count, _RUN):
        places, tokens, is_listed = _run(listed, first, count, _RUN)
        values = tl.load(row + tokens if gathered is None else gathered + places, mask=is_listed, other=0) - shift
        tl.store(row + tokens, tl.where(values < 0, values * penalty, values / penalty) + shift, mask=is_listed)
    tl.debug_barrier()


@triton.jit
def _ban_ngrams(
    row: tl.tensor, text: tl.tensor, text_length: tl.tensor, past: tl.tensor, length: tl.tensor, size: tl.tensor
) -> None:
    """Ban each token that, in the text, follows the slot's last `size - 1`."""
    for first in range(size - 1, tl.where(size <= length + 1, text_length, 0), _RUN):
        ends, tokens, matches = _run(text, first, text_length, _RUN)
        for back in range(1, size):
            matches &= tl.load(text + ends - back, mask=matches, other=0) == tl.load(past + length - back)
        tl.store(row + tokens, -INFINITY, mask=matches)
    tl.debug_barrier()


@triton.jit
def _stop_states_after(tokens: tl.tensor, state: tl.tensor, tables: tl.tensor) -> tl.tensor:
    automaton, spellings = tables + tl.load(state + fields.STOP_STRINGS), tables + tl.load(state + fields.SPELLINGS)
    starts, reached = tl.load(spellings + tokens), tl.zeros_like(tokens) + tl.load(state + fields.STOP_STATE)
    lengths = tl.load(spellings + tokens + 1) - starts
    for place in range(tl.max(lengths)):
        byte = tl.load(spellings + starts + place, mask=place < lengths, other=0)
        reached = tl.load(automaton + reached + byte, mask=(place < lengths) & (reached >= 0), other=reached)
    return reached
