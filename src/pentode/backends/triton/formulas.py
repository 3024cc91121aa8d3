"""A formula as a Triton device function."""

import hashlib
import linecache
from dataclasses import replace
from functools import cache
from typing import Any

import triton
import triton.language as tl

from pentode.formula.expression import PYTHON, Formula, Spelling

SPELLING: Spelling = {**PYTHON, "abs": "tl.abs({})", "exp": "tl.exp({})", "where": "tl.where({}, {}, {})"}


@cache
def device_function(formula: Formula) -> Any:
    # Compiled kernels are cached by the names of the functions they are given.
    name = f"{formula.name}_{hashlib.sha256(repr(formula).encode()).hexdigest()[:16]}"
    source, filename = replace(formula, name=name).python(SPELLING), f"<formula {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # Triton reads source
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])
