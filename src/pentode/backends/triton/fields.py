"""The columns of a slot's state, as Triton constants."""

import triton.language as tl

from pentode.ir.slots import Field

FIELDS = tl.constexpr(len(Field))
TOKEN = tl.constexpr(Field.TOKEN.value)
POSITION = tl.constexpr(Field.POSITION.value)
DONE = tl.constexpr(Field.DONE.value)
SOURCE_START = tl.constexpr(Field.SOURCE_START.value)
SOURCE_LENGTH = tl.constexpr(Field.SOURCE_LENGTH.value)
MIN_TOKENS = tl.constexpr(Field.MIN_TOKENS.value)
MAX_TOKENS = tl.constexpr(Field.MAX_TOKENS.value)
RANDOM_KEY = tl.constexpr(Field.RANDOM_KEY.value)
DO_SAMPLE = tl.constexpr(Field.DO_SAMPLE.value)
TOP_K = tl.constexpr(Field.TOP_K.value)
NGRAM_SIZE = tl.constexpr(Field.NGRAM_SIZE.value)
STOPS_EARLY = tl.constexpr(Field.STOPS_EARLY.value)
HOPES_FOR_LONGEST = tl.constexpr(Field.HOPES_FOR_LONGEST.value)
TEMPERATURE = tl.constexpr(Field.TEMPERATURE.value)
TOP_P = tl.constexpr(Field.TOP_P.value)
REPETITION_PENALTY = tl.constexpr(Field.REPETITION_PENALTY.value)
LENGTH_PENALTY = tl.constexpr(Field.LENGTH_PENALTY.value)
