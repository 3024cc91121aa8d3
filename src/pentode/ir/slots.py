"""The state of decoding, which lives on the device. A slot is one sequence being written, or one beam of it."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor


class Field(IntEnum):
    """The columns of `Slots.state`."""

    TOKEN = 0  # the decoder's next input
    POSITION = 1  # tokens written so far
    DONE = 2  # once set, no step reads or writes the slot
    SOURCE_START = 3  # the span of the KV cache that cross-attention reads
    SOURCE_LENGTH = 4
    RANDOM_KEY = 5  # from the seed and the input's index; with position and token it decides each draw
    # From here on, the slot's `SamplingParams`. Those from TEMPERATURE on are float32.
    MIN_TOKENS = 6
    MAX_TOKENS = 7
    DO_SAMPLE = 8
    TOP_K = 9
    NGRAM_SIZE = 10
    STOPS_EARLY = 11
    HOPES_FOR_LONGEST = 12  # a running beam is judged at the length limit, rather than at its present length
    TEMPERATURE = 13
    TOP_P = 14
    REPETITION_PENALTY = 15
    LENGTH_PENALTY = 16


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a slot's next token is chosen. The names are those of transformers."""

    min_new_tokens: int = 0
    max_new_tokens: int
    do_sample: bool = False
    top_k: int = 0  # 0 keeps every token
    no_repeat_ngram_size: int = 0
    early_stopping: bool | Literal["never"] = False
    temperature: float = 1.0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    length_penalty: float = 1.0

    @cached_property
    def fields(self) -> np.ndarray:
        """The columns from `Field.MIN_TOKENS` on."""
        stopping = self.early_stopping is True, self.early_stopping == "never" and self.length_penalty > 0
        integers = self.min_new_tokens, self.max_new_tokens, self.do_sample, self.top_k, self.no_repeat_ngram_size
        floats = struct.pack("4f", self.temperature, self.top_p, self.repetition_penalty, self.length_penalty)
        return np.array([*integers, *stopping, *struct.unpack("4i", floats)], np.int32)


@dataclass(frozen=True)
class Slots:
    state: Tensor  # int32 [slots, len(Field)]
    scores: Tensor  # float32 [slots]: the running sum of log-probabilities
    history: Tensor  # int32 [slots, capacity + 1]: the start token, then those written
    # int32 [slots, capacity]: the row of the KV cache for each position. Beams reorder this and never the cache.
    cache_indirection: Tensor
    end_tokens: Tensor  # int32 [slots, end tokens]: any of them ends the sequence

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
    """The best next tokens of each slot, best first."""

    tokens: Tensor  # int32 [slots, candidate_count]
    scores: Tensor  # float32: what choosing the token adds to the slot's score
    ranks: Tensor  # float32: what beams compete on, which is the score plus any sampling noise

    @property
    def count(self) -> int:
        return self.tokens.shape[1]


@dataclass(frozen=True)
class Hypotheses:
    """Beam search's finished sequences: a row for each slot, unordered among one input's beams."""

    tokens: Tensor  # int32 [slots, capacity + 1], laid out as `Slots.history`
    lengths: Tensor  # int32 [slots]
    scores: Tensor  # float32 [slots], over length ** length_penalty: minus infinity while the row is vacant


# Sampling adds Gumbel noise to each score and takes the largest. Every backend hashes the same 32 bits for it:
#     bits = mix(mix(random_key + position * STRIDE) ^ token * STRIDE);  uniform = ((bits >> 9) + 0.5) / 2**23
# where mix is MurmurHash3's finaliser.
NOISE_STRIDE = 0x9E3779B1
MIX_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
