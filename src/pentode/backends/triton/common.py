"""Device functions that every kernel shares."""

from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INFINITY = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def release_next(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, and fetch its weights, while this one runs (programmatic dependent launch)."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def await_previous(OVERLAP: tl.constexpr) -> None:
    """Every kernel calls this before it writes anything, or reads what an earlier kernel of the plan wrote."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def release_and_await(OVERLAP: tl.constexpr) -> None:
    release_next(OVERLAP)
    await_previous(OVERLAP)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE and x.dtype != tl.bfloat16:
        # The interpreter truncates.
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def store_rounded(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, rounded(x, pointers.dtype.element_ty), mask=mask)


@tl.core.builtin
def _is_for_amd(_semantic: Any = None) -> tl.constexpr:
    """Of the code being compiled. Triton's `target_info` would ask the card that is present."""
    return tl.constexpr(_semantic.builder.options.backend_name == "hip")


@triton.jit
def rough_exp(x: tl.tensor) -> tl.tensor:
    """Two instructions, where tl.exp spends three more on subnormal results."""
    if INTERPRETED or _is_for_amd():
        result = tl.exp(x)
    else:
        result = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x * _LOG2_E], tl.float32, True, 1)
    return result


@triton.jit
def load_in_place(pointers: tl.tensor) -> tl.tensor:
    """Constant 16- or 32-bit values, straight to registers. A pipelined loop would stage a tl.load in shared memory."""
    KIND: tl.constexpr = pointers.dtype.element_ty
    if INTERPRETED or _is_for_amd():
        values = tl.load(pointers)
    elif KIND.primitive_bitwidth == 32:
        values = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [pointers], tl.int32, True, 1)
    else:
        values = tl.inline_asm_elementwise("ld.global.nc.b16 $0, [$1];", "=h,l", [pointers], tl.int16, True, 1)
    return values.to(KIND, bitcast=True)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Into L2."""
    if not (INTERPRETED or _is_for_amd()):
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b. PRECISION says how float32 operands meet the tensor cores."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)  # its bfloat16 arithmetic is wrong
    # AMD's matrix cores take float32 as it is.
    return tl.dot(a, b, total, input_precision="ieee" if not INTERPRETED and _is_for_amd() else PRECISION)
