"""Random matrices in the formats that Pentode reads but does not write."""

import torch

from pentode.formats import GGML_FORMATS, WritableFormat
from pentode.formats.float8 import FLOAT8_FORMATS

READ_ONLY = [one for one in (*GGML_FORMATS.values(), *FLOAT8_FORMATS.values()) if not isinstance(one, WritableFormat)]


def random_blocks(stored_as, rows, columns, size=1.0, random=None):
    """Canonical bytes with any codes and factors. The values' root mean square is near `size`."""
    shape = rows, columns // stored_as.values, stored_as.block_bytes
    data = torch.randint(0, 256, shape, dtype=torch.uint8, generator=random)
    if stored_as.code_dtype:
        data &= 0xCF  # no NaN, and a narrow range
    floats = data.view(stored_as.scale_dtype)
    places = [coefficient.offset // floats.itemsize for coefficient in stored_as.coefficients]
    floats[..., places[0]] = (torch.rand(shape[:2], generator=random) + 0.5).to(floats.dtype)
    if stored_as.minimum:  # which centres the values, as real ones are
        middle = 2 ** (stored_as.bits - 1) - 0.5
        floats[..., places[1]] = floats[..., places[0]] * (middle if stored_as.minimum.is_negated else -middle)
    floats[..., places] *= size / stored_as.decode(data[:16].flatten(1)).square().mean().sqrt()
    return data.flatten(1)
