"""Intel's matrix units: a 32 x 32 square of float32 sums, to which a step adds a matmul of bfloat16 with K = 32.

Their eight registers are 16 rows of 64 bytes. Four hold the square, and two hold each operand:

    inputs    [32 rows][32 columns]
    weights   [2 halves][16 pairs of columns][16 weight rows][2]
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from llvmlite import ir

from pentode.backends.cpu.ir import I8, Value, as_value, call, constant, vector
from pentode.backends.cpu.pointer import Pointer, local

SIDE, HALF = 32, 16
OPERAND_BYTES = 2 * SIDE * SIDE

_ROW_BYTES = 64
_INPUTS, _WEIGHTS = 4, 6  # the first register of each
_QUARTERS = list(product(range(2), repeat=2))


@contextmanager
def configured() -> Iterator[None]:
    """Other libraries shape the registers too, so no kernel may count on finding them as it left them."""
    palette, widths, heights = [1, *[0] * 15], [_ROW_BYTES, 0] * 8 + [0] * 16, [HALF] * 8 + [0] * 8
    shapes = local(I8, 64)
    shapes.store(vector(palette + widths + heights))
    _emit("ldtilecfg", shapes)
    yield
    _emit("tilerelease")


def clear() -> None:
    for register in range(4):
        _emit("tilezero", register)


def accumulate(inputs: Pointer, weights: Pointer) -> None:
    # Registers are not renamed, so each load comes as late as it can, when the last step has done with its register.
    for down, across in _QUARTERS:
        if not across:
            _load(_INPUTS + down, inputs.view(I8) + down * OPERAND_BYTES // 2)
        if not down:
            _load(_WEIGHTS + across, weights.view(I8) + across * OPERAND_BYTES // 2)
        _emit("tdpbf16ps", 2 * down + across, _INPUTS + down, _WEIGHTS + across)


def store(sums: Pointer) -> None:
    for down, across in _QUARTERS:
        _emit("tilestored64", 2 * down + across, sums.row(HALF * down) + HALF * across, as_value(4 * sums.stride))


def _load(register: int, start: Pointer) -> None:
    _emit("tileloadd64", register, start, as_value(_ROW_BYTES))


def _emit(instruction: str, *operands: int | Pointer | Value) -> None:
    """Plain numbers are registers."""
    values = (constant(x, I8) if isinstance(x, int) else x for x in operands)
    call(f"llvm.x86.{instruction}", ir.VoidType(), *(x.address if isinstance(x, Pointer) else x.ref for x in values))
