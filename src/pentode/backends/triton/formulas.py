"""Formulas as Triton source. Only defining a function needs Triton, so anyone can read the source."""

import hashlib
import linecache
import math
import struct
from functools import cache
from typing import Any

from pentode.formula import Formula
from pentode.formula.formula import PYTHON, Spelling

SPELLING: Spelling = {
    **PYTHON,
    "constant": "{}",  # once it is assigned to a name, a number is a tensor of its kind
    "divide": "tl.div_rn({}, {})",
    "rough_divide": "{} / {}",
    "sqrt": "tl.sqrt_rn({})",
    "rough_sqrt": "tl.sqrt({})",
    "rough_exp": "rough_exp({})",
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "sin", "cos")},
    **{name: f"tl.{name}({{}}, {{}}, {{}})" for name in ("where", "fma")},
    "to_float": "{}.to(tl.float32)",
    "to_int": "{}.to(tl.int32)",
    "to_int64": "{}.to(tl.int64)",
    "to_bits": "{}.to(tl.int32, bitcast=True)",
    "from_bits": "{}.to(tl.float32, bitcast=True)",
    "round_to_float16": "rounded({}, tl.float16).to(tl.float32)",
    "round_to_bfloat16": "rounded({}, tl.bfloat16).to(tl.float32)",
}
# Beside a matmul's own error, the hardware's quick forms lose nothing.
_EPILOGUE_SPELLING: Spelling = {
    **SPELLING,
    "divide": "{} / {}",
    "exp": "tl.exp({})",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
}


def function_source(formula: Formula, name: str, spelling: Spelling = SPELLING) -> str:
    """A device function of the inputs that are read, widened, which returns the results' terms."""
    # Renamed, since a user's own names could hide ours.
    parameters = [f"{name}_value" for name in formula.inputs]
    lines, results = formula.spell(spelling, parameters, _literal)
    header = f"def {name}({', '.join(f'{name}_value' for name in formula.inputs if name in formula.reads)}):"
    return "\n    ".join([f"@triton.jit\n{header}", *lines, f"return {', '.join(results)}\n"])


@cache
def epilogue_function(formula: Formula) -> Any:
    return define(function_source(formula, formula.name, _EPILOGUE_SPELLING), formula.name)


@cache
def define(source: str, name: str) -> Any:
    """The function that `source` defines as `name`. Its new name ends with a digest, which keys the kernel cache."""
    import triton
    import triton.language as tl

    from pentode.backends.triton import reductions
    from pentode.backends.triton.common import rounded

    unique = f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    text, filename = source.replace(f"def {name}(", f"def {unique}("), f"<formula {unique}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)  # Triton reads source
    scope: dict[str, Any] = {**vars(reductions), "triton": triton, "tl": tl, "rounded": rounded, "__name__": __name__}
    exec(compile(text, filename, "exec"), scope)
    return scope[unique]


def _literal(number: float) -> str:
    # Triton would take the smallest and largest floats for float64, and drop the sign of a zero.
    if isinstance(number, float) and not (1e-37 < abs(number) < 1e38 or (number == 0 and math.copysign(1, number) > 0)):
        (bits,) = struct.unpack("i", struct.pack("f", number))
        return f"tl.full((), {bits}, tl.int32).to(tl.float32, bitcast=True)  # {number}"
    return repr(number)
