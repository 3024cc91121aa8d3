"""The state of decoding, which lives on the device. A slot is one sequence being written, or one beam of it."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor


class Field(IntEnum):
    """The columns of `Slots.state`."""

    TOKEN = 0  # the decoder's next input
    POSITION = auto()  # tokens so far, with those of the prefix
    DONE = auto()  # 0, ENDED or PAUSED. Unless it is 0, no step reads or writes the slot.
    SOURCE_START = auto()  # the span of the KV cache that cross-attention reads
    SOURCE_LENGTH = auto()
    RANDOM_KEY = auto()  # from the seed and the input's index; with position and token it decides each draw
    PREFIX_LENGTH = auto()
    # Where the tokens before TOKEN have led, in CHOICES and in STOP_STRINGS. A beam inherits both.
    CHOICE_NODE = auto()
    STOP_STATE = auto()

    # The slot's `SamplingParams`. Lengths leave out the prefix.
    MIN_TOKENS = auto()
    MAX_TOKENS = auto()
    DO_SAMPLE = auto()
    TOP_K = auto()
    NGRAM_SIZE = auto()
    SOURCE_NGRAM_SIZE = auto()
    DECAY_START = auto()
    RENORMALIZES = auto()
    PAUSES = auto()  # after each token, for the host to give the list of allowed tokens as CHOICES
    STOPS_EARLY = auto()
    HOPES_FOR_LONGEST = auto()  # a running beam is judged at the length limit, rather than at its present length
    IS_PLAIN = auto()
    # These are float32.
    TEMPERATURE = auto()
    TOP_P = auto()
    LOG_MIN_P = auto()
    REPETITION_PENALTY = auto()
    SOURCE_PENALTY = auto()
    LENGTH_PENALTY = auto()
    LOG_DECAY = auto()

    # Where the slot's tables start in `Sample.tables`, or 0 for none. ir/tables.py has their layouts.
    END_TOKENS = auto()  # a list
    FORCED_FIRST = auto()  # a list
    FORCED_LAST = auto()  # a list
    BANNED_FIRST = auto()  # a list
    SOURCE_IDS = auto()  # a list: the input
    SOURCE_TOKENS = auto()  # a list: the input's tokens, each once
    BIASES = auto()  # a trie, from the last token backwards. A ban is a bias of minus infinity.
    CHOICES = auto()  # a trie, from the first token after the prefix on
    STOP_STRINGS = auto()  # an automaton
    SPELLINGS = auto()


PARAMETER_FIELDS, TABLE_FIELDS = slice(Field.MIN_TOKENS, Field.END_TOKENS), slice(Field.END_TOKENS, len(Field))
ENDED, PAUSED = 1, 2
MOST_LOG_GROWTH = 41.0  # of an end token's score. Over the least temperature, it then stays inside float32.


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplingParams:
    """How a slot's next token is chosen. The names are those of transformers."""

    min_new_tokens: int = 0
    max_new_tokens: int
    do_sample: bool = False
    top_k: int = 0  # 0 keeps every token
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    early_stopping: bool | Literal["never"] = False
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    length_penalty: float = 1.0
    exponential_decay_length_penalty: tuple[int, float] | None = None
    renormalize_logits: bool = False
    pauses: bool = False
    tables: Mapping[Field, np.ndarray]  # END_TOKENS, and any others

    @cached_property
    def fields(self) -> np.ndarray:
        """The columns `PARAMETER_FIELDS`."""
        start, factor = self.exponential_decay_length_penalty or (self.max_new_tokens, 1.0)
        integers = (
            *(self.min_new_tokens, self.max_new_tokens, self.do_sample, self.top_k, self.no_repeat_ngram_size),
            *(self.encoder_no_repeat_ngram_size, start, self.renormalize_logits, self.pauses),
            *(self.early_stopping is True, self.early_stopping == "never" and self.length_penalty > 0, self.is_plain),
        )
        floats = (
            *(self.temperature, self.top_p, np.log(self.min_p) if self.min_p else -np.inf, self.repetition_penalty),
            *(1 / self.encoder_repetition_penalty, self.length_penalty, np.log(factor)),
        )
        return np.array([*integers, *struct.unpack("7i", struct.pack("7f", *floats))], np.int32)

    @cached_property
    def has_controls(self) -> bool:
        """Whether it needs more of `Sample` than most do."""
        return Field.STOP_STRINGS in self.tables or self._has_rare_processors

    @cached_property
    def is_plain(self) -> bool:
        """Whether the next token is the model's likeliest, unless that would end the answer too soon."""
        is_penalized = self.no_repeat_ngram_size or self.repetition_penalty != 1
        return not (self.do_sample or is_penalized or self._has_rare_processors)

    @property
    def _has_rare_processors(self) -> bool:
        of_source = self.encoder_no_repeat_ngram_size or self.encoder_repetition_penalty != 1
        rare = self.exponential_decay_length_penalty, self.renormalize_logits, self.pauses, of_source
        return any(rare) or not self.tables.keys() <= {Field.END_TOKENS, Field.STOP_STRINGS, Field.SPELLINGS}

    @property
    def end_count(self) -> int:
        return len(self.tables[Field.END_TOKENS]) - 1


@dataclass(frozen=True)
class Slots:
    state: Tensor  # int32 [slots, len(Field)]
    scores: Tensor  # float32 [slots]: the running sum of `Candidates.scores`. Minus infinity if it had no candidate.
    history: Tensor  # int32 [slots, capacity + 1]: the start token, the prefix, then those written
    logprobs: Tensor  # float32, of the same shape: of each token that was written
    # int32 [slots, capacity]: the row of the KV cache for each position. Beams reorder this and never the cache.
    cache_indirection: Tensor

    @property
    def count(self) -> int:
        return self.cache_indirection.shape[0]

    @property
    def capacity(self) -> int:
        return self.cache_indirection.shape[1]

    @property
    def float_state(self) -> Tensor:
        """`state`, for its fields that are floats."""
        return self.state.view(torch.float32)


def candidate_count(beams: int, end_tokens: int) -> int:
    """For each slot. Enough beams go on even if every one proposes every end token."""
    return 1 if beams == 1 else beams * (1 + end_tokens)


@dataclass(frozen=True)
class Candidates:
    """The best next tokens of each slot, best first. Once all are banned, the rest are token 0 at minus infinity."""

    tokens: Tensor  # int32 [slots, candidate_count]
    ends: Tensor  # int32: whether it is an end token, or completes a stop string
    logprobs: Tensor  # float32: under the model
    scores: Tensor  # float32: what choosing the token adds to the slot's score
    ranks: Tensor  # float32: what beams compete on, which is the score plus any sampling noise

    @property
    def count(self) -> int:
        return self.tokens.shape[1]


@dataclass(frozen=True)
class Hypotheses:
    """Beam search's finished sequences: a row for each slot, unordered among one input's beams."""

    tokens: Tensor  # int32 [slots, capacity + 1], laid out as `Slots.history`
    logprobs: Tensor  # float32, of the same shape
    lengths: Tensor  # int32 [slots], with the prefix
    scores: Tensor  # float32 [slots], over length ** length_penalty: minus infinity while the row is vacant


# Sampling adds Gumbel noise to each score and takes the largest. Every backend hashes the same 32 bits for it:
#     bits = mix(mix(random_key + position * STRIDE) ^ token * STRIDE);  uniform = ((bits >> 9) + 0.5) / 2**23
# where mix is MurmurHash3's finaliser.
NOISE_STRIDE = 0x9E3779B1
MIX_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


Buffers = TypeVar("Buffers", Slots, Candidates, Hypotheses)


def first_rows(buffers: Buffers, count: int) -> Buffers:
    return replace(buffers, **{name: buffer[:count] for name, buffer in vars(buffers).items()})
