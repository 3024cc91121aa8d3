"""How the CPU rounds a block: to its scale and its canonical code bytes, exactly as the reference codec makes them."""

from pentode.backends.cpu.ir import F32, I8, I32, Value, maximum, minimum, select, vector
from pentode.backends.cpu.maths import reciprocal_or_zero
from pentode.formats import BLOCK, INT8, Q4_0, Q8_0, Q8_1
from pentode.formats.q8_0 import JUST_UNDER_HALF


def _round_q4(values: Value) -> tuple[Value, Value]:
    is_extreme = abs(values).view(I32).equals(largest_magnitude(values).view(I32))
    scale = (values[select(is_extreme, vector(range(BLOCK)), BLOCK).fold(minimum)] + 0.0) / -8.0
    codes = minimum(maximum(values * reciprocal_or_zero(scale) + 8.5, 0.0), 15.0).to(I32)
    return scale, (codes.shuffle(range(16)) | codes.shuffle(range(16, 32)) << 4).to(I8)


def _round_q8(values: Value) -> tuple[Value, Value]:
    scale = largest_magnitude(values) / 127.0
    scaled = values * reciprocal_or_zero(scale)
    nudged = scaled + select(scaled < 0.0, -JUST_UNDER_HALF, JUST_UNDER_HALF)
    return scale, minimum(maximum(nudged, -127.0), 127.0).to(I32).to(I8)


ROUNDINGS = {Q4_0: _round_q4, Q8_0: _round_q8, Q8_1: _round_q8, INT8: _round_q8}


def largest_magnitude(values: Value) -> Value:
    """Compared as integers, so that a NaN wins and is not lost."""
    return abs(values).view(I32).fold(maximum).view(F32)
