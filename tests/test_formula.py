import pytest
import torch
import torch.nn.functional as F

from pentode.backends.cpu import maths
from pentode.backends.twin import layers
from pentode.formula import epilogues, formula, functions
from pentode.formula.expression import PRIMITIVES, PYTHON


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (functions.relu, F.relu),
        (functions.silu, F.silu),
        (functions.gelu, F.gelu),
        (functions.gelu_tanh, lambda x: F.gelu(x, approximate="tanh")),
    ],
    ids=["relu", "silu", "gelu", "gelu_tanh"],
)
def test_activations_match_pytorch(function, oracle):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e9, 1e9, torch.nan])])
    got = epilogues.activation(function, gated=False).evaluate(layers.RULES, x)
    torch.testing.assert_close(got, oracle(x.double()).float(), rtol=1e-6, atol=1e-6, equal_nan=True)


def test_source_computes_a_shared_term_once():
    @formula
    def swish_squared(x):
        return functions.silu(x) * functions.silu(x)

    assert repr(swish_squared).splitlines() == [
        "def swish_squared(x):",
        "    t0 = x * -1.0",
        "    t1 = exp(t0)",
        "    t2 = 1.0 + t1",
        "    t3 = x / t2",
        "    t4 = t3 * t3",
        "    return t4",
    ]


def test_branching_points_to_where():
    with pytest.raises(TypeError, match="use where"):
        formula(lambda x: x if x > 0 else -x)


@pytest.mark.parametrize("rules", [PYTHON, layers.RULES, maths.RULES], ids=["source", "PyTorch", "LLVM"])
def test_every_primitive_has_a_rule(rules):
    assert set(rules) == set(PRIMITIVES)
