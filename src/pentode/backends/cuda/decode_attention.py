"""The route of decode attention through decode_attention.cu. Triton's kernel of the same name is its partner."""

import math
from itertools import starmap

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.cuda.halves import PTX_TYPES, input_defines
from pentode.backends.fields import uses_only
from pentode.backends.triton.decode_attention import operands_of
from pentode.backends.triton.launch import Launch
from pentode.core.sizes import ceil_div
from pentode.ir.plan import DecodeAttention, has_aligned_rows
from pentode.ir.slots import Field

_CHUNK, _QUERIES = 16, 8  # as in the source
STATE_DEFINES = ("FIELDS", len(Field)), *((field.name, field.value) for field in Field if field <= Field.SOURCE_LENGTH)


def accepts(step: DecodeAttention) -> bool:
    rows = [x for x in (step.queries, step.kv_cache, step.new_kv, step.out) if x is not None]
    return (
        uses_only(step, "queries kv_cache out heads slots new_kv bias beams scale")
        and step.out.dtype in PTX_TYPES
        and step.out.shape[1] // step.heads in (32, 64, 128)
        and all(x.dtype == step.out.dtype and has_aligned_rows(x) for x in rows)
    )


def decode_attention_launches(step: DecodeAttention, sm_count: int, shared_bytes: int) -> list[Launch]:
    """The one for this many slots comes first."""
    head_size, slots, appends = step.out.shape[1] // step.heads, step.slots, step.new_kv is not None
    beams = 1 if appends or step.bias is not None else step.beams
    chunk_bytes = _CHUNK * (4 * head_size + 16)
    grid = slots.count // beams * step.heads, ceil_div(beams, _QUERIES)
    arguments = dict(operands_of(step), beams=beams, heads=step.heads)

    def launch(warps: int, most_depth: int) -> Launch:
        depth = max(min(most_depth, shared_bytes // (2 * warps * chunk_bytes)), 1)
        defines = (
            *input_defines(step.out.dtype),
            ("HEAD_SIZE", head_size),
            ("WARPS", warps),
            ("DEPTH", depth),
            ("APPENDS", int(appends)),
            ("HAS_BIAS", int(step.bias is not None)),
            ("SCALE", f"float({step.scale})"),
            *STATE_DEFINES,
        )
        kernel = CudaKernel("decode_attention.cu", "decode_attention", defines, warps * depth * chunk_bytes)
        return Launch(kernel, grid, arguments, warps)

    # For each most thread blocks on an SM. The fewer there are, the more each must have in flight.
    sizes = {2: (8, 3), 3: (8, 2), 8: (4, 1), math.inf: (1 if appends else 4, 2)}
    own = min(most for most in sizes if grid[0] * grid[1] <= most * sm_count)
    return [launch(*sizes.pop(own)), *starmap(launch, sizes.values())]
