"""Tracing: what a formula may say, and what becomes of it."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.docs import blocks

import pentode
from pentode import math as pm
from pentode.backends.cpu import maths
from pentode.backends.triton.formulas import SPELLING
from pentode.backends.twin.formulas import rules_on
from pentode.formula import activations, derivatives, epilogues
from pentode.formula.approximations import COMPOSITE
from pentode.formula.expression import BASIC
from pentode.formula.formula import parse
from pentode.formula.tracing import TensorType, trace

F32, F16, BF16, I32, I8, U8 = torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int8, torch.uint8
I64 = torch.int64
X = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (activations.relu, F.relu),
        (activations.silu, F.silu),
        (activations.gelu, F.gelu),
        (activations.gelu_tanh, lambda x: F.gelu(x, approximate="tanh")),
    ],
    ids=["relu", "silu", "gelu", "gelu_tanh"],
)
def test_activations_match_pytorch(function, oracle):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e9, 1e9, torch.nan])])
    (got,) = epilogues.activation(function, gated=False).evaluate(rules_on(x.device), x)
    torch.testing.assert_close(got, oracle(x.double()).float(), rtol=1e-6, atol=1e-6, equal_nan=True)


def test_every_primitive_has_its_rules():
    assert set(maths.RULES) == set(SPELLING) == set(BASIC)
    assert set(rules_on(X.device)) == {*BASIC, *COMPOSITE}
    flat = {"constant", "floor", "round", "truncate", "less", "less_equal", "equal", "to_float", "to_int", "to_int64"}
    bitwise = {"and", "or", "xor", "shift_left", "shift_right", "to_bits", "from_bits"}
    only_in_expansions = {"fma", "rough_divide", "rough_sqrt"}
    assert {*BASIC, *COMPOSITE} - {*derivatives.PULLBACKS, *derivatives.CHOICES} == flat | bitwise | only_in_expansions


def test_a_shared_term_is_computed_once_and_an_unused_one_never():
    @pentode.kernel
    def swish_squared(x, unused):
        pm.log(unused)
        return (x * pm.sigmoid(x)) * (x * pm.sigmoid(x) * 1)

    lowered = swish_squared.lower(X.half(), X)
    assert lowered.formula.splitlines() == [
        "def swish_squared(x: float16, unused: float32) -> float16:",
        "    t0 = sigmoid(x)",
        "    t1 = x * t0",
        "    t2 = t1 * t1",
        "    return t2",
    ]
    assert (lowered.cost.operations, lowered.cost.bytes) == (3 * 3, 3 * 2 + 3 * 2)


def test_the_generated_sources_can_be_read():
    lowered = pentode.kernel(lambda x, w: pm.sum(x / w, per=0)).lower(torch.empty(9, 5, device="meta"), 2.0)
    assert [(fact.dtype, fact.shape) for fact in lowered.facts] == [(F32, (9,))]
    assert "tl.div_rn(x_value, w_value)" in lowered.source("cuda")
    assert "div" in lowered.source()
    assert "gradient0 / w" in lowered.backward().formula
    compile(lowered.backward().source("cuda"), "generated", "exec")


def test_the_manuals_example_needs_no_triton():
    script = "import sys; sys.modules.update(triton=None, cuda=None)\n" + blocks("docs/kernels.md", "python")[0]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "def softsign_gate_backward_kernel(" in done.stdout, done.stderr


def test_a_formula_survives_as_text():
    def formula(x, n):
        return pm.with_gradient(x * -0.0, x * x) + math.inf, pm.mean(pm.cast(n >> 1, F16) + math.nan, per=-1), pm.sum(n)

    traced = trace(formula, [TensorType(BF16), TensorType(I8)]).formula
    assert parse(traced.text) == traced
    assert repr(parse(traced.text)) == repr(traced)
    assert "x * -0.0" in repr(traced)


def test_a_long_chain_needs_no_recursion():
    @pentode.kernel
    def halve_and_double(x):
        for _ in range(1500):
            x = x * 0.5 + x * 0.5
        return x

    assert halve_and_double.lower(X).backward().cost.operations >= 3 * 3000


@pytest.mark.parametrize(
    ("function", "dtypes", "wanted"),
    [
        (lambda a, b: a + b, (F16, F16), F16),
        (lambda a, b: a + b, (F16, BF16), F32),
        (lambda a, b: a + b, (BF16, I32), BF16),
        (lambda a, b: a + b, (U8, U8), U8),
        (lambda a, b: a + b, (I8, U8), I32),
        (lambda a, b: a / b, (I8, I8), F32),
        (lambda a, b: a < b, (F16, F32), torch.bool),
        (lambda a, b: pm.where(a > 0, b, 0), (F32, F16), F16),
        (lambda a, b: pm.cast(a * b, I8), (F32, F32), I8),
        (lambda a, b: pm.sum(a & b), (torch.bool, torch.bool), I64),
        (lambda a, b: pm.mean(a * b), (U8, U8), F32),
        (lambda a, b: a + b, (I64, U8), I64),
        (lambda a, b: a / b, (F16, I64), F16),
        (lambda a, b: pm.sum(a * b), (F16, F16), F16),
        (lambda a, b: pm.sum(pm.cast(a * b, F32)), (F16, F16), F32),
    ],
)
def test_a_results_dtype(function, dtypes, wanted):
    assert pentode.kernel(function)(*(X.to(dtype) for dtype in dtypes)).dtype == wanted


def test_numbers_and_0d_tensors_do_not_widen_a_result():
    scale = pentode.kernel(lambda x, factor: x * factor * np.float32(2))
    for factor in (3, 3.0, np.float64(3), np.int8(3), torch.tensor(3.0)):
        torch.testing.assert_close(scale(X.half(), factor), torch.full([3], 6, dtype=F16))


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x if x > 0 else -x, TypeError, r"where\(condition"),
        (lambda x: max(x, 0), TypeError, "maximum"),
        (lambda x: 0 < x < 1, TypeError, "&"),
        (lambda x: math.exp(x), TypeError, "pentode.math"),
        (lambda x: torch.exp(x), TypeError, "pentode.math"),
        (lambda x: x.exp(), AttributeError, "pentode.math"),
        (lambda x: x[0], TypeError, "one element"),
        (lambda x: x + X, TypeError, "argument"),
        (lambda x: X + x, TypeError, "argument"),
        (lambda x: x + "1", TypeError, "str"),
        (lambda x: x**X, TypeError, "argument"),
        (lambda x: x % 2, TypeError, "floor"),
        (lambda x: round(x), TypeError, "pentode.math"),
        (lambda x: x & x, TypeError, "integers"),
        (lambda x: x / pm.sum(x), ValueError, "returned as it is"),
        (lambda x: pm.sum(x, per=1), ValueError, "no axis 1"),
        (lambda x: pm.sum(x, per=x + 1), TypeError, "axis"),
        (lambda x: pm.cast(x, torch.float64), TypeError, "cast takes"),
        (lambda x: pm.cast(x, I32) + 2**31, ValueError, "32 bits"),
        (lambda x: pm.cast(x, I64) + 2**63, ValueError, "64 bits"),
        (lambda x: None, ValueError, "must return"),
    ],
)
def test_what_cannot_be_traced_is_explained(function, error, words):
    with pytest.raises(error, match=words) as caught:
        pentode.kernel(function)(X)
    assert isinstance(caught.value, pentode.PentodeError)


def test_the_functions_refuse_real_tensors():
    with pytest.raises(TypeError, match="only inside"):
        pm.exp(X)
