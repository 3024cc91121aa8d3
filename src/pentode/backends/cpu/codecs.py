"""What the CPU knows of each block format: how to round a block, and how to read its codes from a panel."""

from abc import ABC, abstractmethod

from pentode.backends.cpu.ir import F32, I8, I32, Value, maximum, minimum, select, vector
from pentode.backends.cpu.maths import reciprocal_or_zero
from pentode.formats import BLOCK, INT8, Q4_0, Q8_0, Q8_1, BlockFormat
from pentode.formats.q8_0 import JUST_UNDER_HALF


class Codec(ABC):
    """In a panel, codes are unsigned: a value is `scale * (code - zero_point)`."""

    zero_point: int
    flip: int  # exclusive-or with this takes a word of canonical codes to a panel's, and back

    @abstractmethod
    def round(self, values: Value) -> tuple[Value, Value]:
        """A block's scale and its canonical code bytes, exactly as the format's reference codec makes them."""

    @abstractmethod
    def quads(self, index: int, words: Value) -> dict[int, Value]:
        """Split the block's `index`th words into quads, by number. Quad q is the codes of values 4q to 4q + 3."""


class Q4Codec(Codec):
    zero_point, flip = 8, 0

    def round(self, values: Value) -> tuple[Value, Value]:
        is_extreme = abs(values).view(I32).equals(largest_magnitude(values).view(I32))
        scale = (values[select(is_extreme, vector(range(BLOCK)), BLOCK).fold(minimum)] + 0.0) / -8.0
        codes = minimum(maximum(values * reciprocal_or_zero(scale) + 8.5, 0.0), 15.0).to(I32)
        return scale, (codes.shuffle(range(16)) | codes.shuffle(range(16, 32)) << 4).to(I8)

    def quads(self, index: int, words: Value) -> dict[int, Value]:
        return {index: words & 0x0F0F0F0F, index + 4: words >> 4 & 0x0F0F0F0F}


class Q8Codec(Codec):
    zero_point, flip = 128, 0x80808080

    def round(self, values: Value) -> tuple[Value, Value]:
        scale = largest_magnitude(values) / 127.0
        scaled = values * reciprocal_or_zero(scale)
        nudged = scaled + select(scaled < 0.0, -JUST_UNDER_HALF, JUST_UNDER_HALF)
        return scale, minimum(maximum(nudged, -127.0), 127.0).to(I32).to(I8)

    def quads(self, index: int, words: Value) -> dict[int, Value]:
        return {index: words}


CODECS: dict[BlockFormat, Codec] = {Q4_0: Q4Codec(), **dict.fromkeys([Q8_0, Q8_1, INT8], Q8Codec())}


def largest_magnitude(values: Value) -> Value:
    """Compared as integers, so that a NaN wins and is not lost."""
    return abs(values).view(I32).fold(maximum).view(F32)
