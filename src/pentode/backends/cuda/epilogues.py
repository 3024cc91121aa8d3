"""A matmul's epilogue as CUDA source."""

from functools import cache

from pentode.core.facts import dtype_name
from pentode.formula import Formula, epilogues
from pentode.formula.formula import PYTHON, Spelling
from pentode.ir.plan import Linear

SPELLING: Spelling = {
    **PYTHON,
    "constant": "{}f",
    "divide": "__fdividef({}, {})",
    "abs": "fabsf({})",
    "exp": "__expf({})",
    "sigmoid": "__fdividef(1.f, 1.f + __expf(-{}))",
    "where": "{} ? {} : {}",
}


def epilogue_defines(step: Linear) -> tuple[tuple[str, object], ...]:
    return (
        ("Output", dtype_name(step.out.dtype)),
        ("HAS_BIAS", int(step.bias is not None)),
        ("GATED", int(epilogues.is_gated(step.epilogue))),
        ("READS_RESIDUAL", int(epilogues.reads_residual(step.epilogue))),
        ("EPILOGUE", function_body(step.epilogue)),
    )


@cache
def function_body(epilogue: Formula) -> str:
    """Its parameters are `first` and `second`."""
    lines, (result,) = epilogue.spell(SPELLING, epilogue.inputs)
    inputs = [f"{name} = {parameter}" for name, parameter in zip(epilogue.inputs, ("first", "second"), strict=False)]
    return "".join(f"const auto {line}; " for line in inputs + lines) + f"return {result};"
