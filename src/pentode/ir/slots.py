"""The state of decoding, which lives on the device. A slot is one sequence being written, or one beam of it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from torch import Tensor


class Field(IntEnum):
    """The columns of `Slots.state`."""

    TOKEN = 0  # the decoder's next input
    POSITION = 1  # tokens written so far
    DONE = 2  # once set, no step reads or writes the slot
    SOURCE_START = 3  # the slot's span of the packed source tokens
    SOURCE_LENGTH = 4
    MIN_TOKENS = 5
    MAX_TOKENS = 6
    RANDOM_KEY = 7  # from the seed and the input's index; with position and token it decides each draw


@dataclass(frozen=True)
class Slots:
    state: Tensor  # int32 [slots, len(Field)]
    scores: Tensor  # float32 [slots]: the running sum of log-probabilities
    history: Tensor  # int32 [slots, capacity + 1]: the start token, then those written
    # int32 [slots, capacity]: whose cache holds each position. Beams reorder this and never the cache.
    cache_indirection: Tensor
    end_tokens: Tensor  # int32 [slots, end tokens]: any of them ends the sequence

    @property
    def count(self) -> int:
        return self.cache_indirection.shape[0]

    @property
    def capacity(self) -> int:
        return self.cache_indirection.shape[1]


@dataclass(frozen=True)
class Candidates:
    """The best next tokens of each slot, best first."""

    tokens: Tensor  # int32 [slots, candidates]
    scores: Tensor  # float32: what choosing the token adds to the slot's score
    ranks: Tensor  # float32: what beams compete on, which is the score plus any sampling noise


@dataclass(frozen=True)
class Hypotheses:
    """Beam search's finished sequences: a row for each slot, unordered among one input's beams."""

    tokens: Tensor  # int32 [slots, capacity + 1], laid out as `Slots.history`
    lengths: Tensor  # int32 [slots]
    scores: Tensor  # float32 [slots]: minus infinity while the row is vacant
    divisors: Tensor  # float32 [capacity + 1]: length ** length_penalty


@dataclass(frozen=True)
class SamplingParams:
    """How the next token is chosen. The names are those of transformers."""

    end_tokens: tuple[int, ...]
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    @property
    def candidates(self) -> int:
        # Enough go on even if every beam proposes every end token.
        return self.num_beams * self.fewest_kept

    @property
    def fewest_kept(self) -> int:
        """Top-k and top-p leave a beam at least one token besides the end tokens."""
        return 1 if self.num_beams == 1 else 1 + len(self.end_tokens)

    @property
    def hopes_for_longest(self) -> bool:
        """Whether a running beam is judged at the length limit, rather than at its present length."""
        return self.early_stopping == "never" and self.length_penalty > 0


# Sampling adds Gumbel noise to each score and takes the largest. Every backend hashes the same 32 bits for it:
#     bits = mix(mix(random_key + position * STRIDE) ^ token * STRIDE);  uniform = ((bits >> 9) + 0.5) / 2**23
# where mix is MurmurHash3's finaliser.
NOISE_STRIDE = 0x9E3779B1
MIX_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
