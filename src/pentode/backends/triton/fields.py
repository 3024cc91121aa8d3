"""The columns of a slot's state, as Triton constants."""

import triton
import triton.language as tl

from pentode.ir import slots
from pentode.ir.slots import Field

FIELDS, ENDED, PAUSED = map(tl.constexpr, (len(Field), slots.ENDED, slots.PAUSED))
TOKEN = tl.constexpr(Field.TOKEN.value)
POSITION = tl.constexpr(Field.POSITION.value)
DONE = tl.constexpr(Field.DONE.value)
SOURCE_START = tl.constexpr(Field.SOURCE_START.value)
SOURCE_LENGTH = tl.constexpr(Field.SOURCE_LENGTH.value)
RANDOM_KEY = tl.constexpr(Field.RANDOM_KEY.value)
PREFIX_LENGTH = tl.constexpr(Field.PREFIX_LENGTH.value)
CHOICE_NODE = tl.constexpr(Field.CHOICE_NODE.value)
STOP_STATE = tl.constexpr(Field.STOP_STATE.value)
MIN_TOKENS = tl.constexpr(Field.MIN_TOKENS.value)
MAX_TOKENS = tl.constexpr(Field.MAX_TOKENS.value)
DO_SAMPLE = tl.constexpr(Field.DO_SAMPLE.value)
TOP_K = tl.constexpr(Field.TOP_K.value)
NGRAM_SIZE = tl.constexpr(Field.NGRAM_SIZE.value)
SOURCE_NGRAM_SIZE = tl.constexpr(Field.SOURCE_NGRAM_SIZE.value)
DECAY_START = tl.constexpr(Field.DECAY_START.value)
RENORMALIZES = tl.constexpr(Field.RENORMALIZES.value)
PAUSES = tl.constexpr(Field.PAUSES.value)
STOPS_EARLY = tl.constexpr(Field.STOPS_EARLY.value)
HOPES_FOR_LONGEST = tl.constexpr(Field.HOPES_FOR_LONGEST.value)
TEMPERATURE = tl.constexpr(Field.TEMPERATURE.value)
TOP_P = tl.constexpr(Field.TOP_P.value)
LOG_MIN_P = tl.constexpr(Field.LOG_MIN_P.value)
REPETITION_PENALTY = tl.constexpr(Field.REPETITION_PENALTY.value)
SOURCE_PENALTY = tl.constexpr(Field.SOURCE_PENALTY.value)
LENGTH_PENALTY = tl.constexpr(Field.LENGTH_PENALTY.value)
LOG_DECAY = tl.constexpr(Field.LOG_DECAY.value)
END_TOKENS = tl.constexpr(Field.END_TOKENS.value)
FORCED_FIRST = tl.constexpr(Field.FORCED_FIRST.value)
FORCED_LAST = tl.constexpr(Field.FORCED_LAST.value)
BANNED_FIRST = tl.constexpr(Field.BANNED_FIRST.value)
SOURCE_IDS = tl.constexpr(Field.SOURCE_IDS.value)
SOURCE_TOKENS = tl.constexpr(Field.SOURCE_TOKENS.value)
BIASES = tl.constexpr(Field.BIASES.value)
CHOICES = tl.constexpr(Field.CHOICES.value)
STOP_STRINGS = tl.constexpr(Field.STOP_STRINGS.value)
SPELLINGS = tl.constexpr(Field.SPELLINGS.value)


@triton.jit
def load_float(words: tl.tensor) -> tl.tensor:
    return tl.load(words).to(tl.float32, bitcast=True)
