"""What the operators that are not formulas make of tangents, autocast, NumPy's scalars and extreme numbers."""

from functools import cache

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import pentode
from pentode import ops
from pentode.core.facts import Fact

X = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
HEADS = X.view(1, 2, 16, 32)


def gemm(a, alpha=1.0, beta=0.0, size=2, stride=0, batch=1):
    c = a.new_ones(4)
    return ops.gemm_strided_batched("N", "N", size, size, size, alpha, a, 2, stride, a, 2, 0, beta, c, 2, 4, batch)


@cache
def packed():
    return pentode.pack(X, "q8_0")


OPAQUE = {
    "relative_attention": lambda x: ops.relative_attention(HEADS, HEADS, x.view_as(HEADS), None),
    "relative_attention table": lambda x: ops.relative_attention(HEADS, HEADS, HEADS, x[:, :2]),
    "relative_position_bias": lambda x: ops.relative_position_bias(x, 3),
    "quantized_linear": lambda x: ops.quantized_linear(x, packed()),
    "gemm_strided_batched": lambda x: gemm(x[0]),
}


@pytest.mark.parametrize("case", OPAQUE)
def test_a_tangent_is_refused_and_not_dropped(case):
    function, words = OPAQUE[case], f"{case.split()[0]} has no forward-mode derivative"
    wanted = function(X)
    with pytest.raises(ValueError, match=words):
        torch.func.jvp(function, (X,), (X,))
    with forward_ad.dual_level(), torch.no_grad():
        assert torch.equal(function(X), wanted)
        with pytest.raises(ValueError, match=words):
            function(forward_ad.make_dual(X, X))


def test_a_tangent_is_refused_in_a_graph_a_backward_pass_and_an_outer_transform():
    opaque, words = OPAQUE["relative_attention"], "no forward-mode derivative"
    with pytest.raises(RuntimeError, match=words):
        torch.compile(lambda x: torch.func.jvp(opaque, (x,), (x,)), fullgraph=True, backend="aot_eager")(X)
    with pytest.raises(ValueError, match=words):
        torch.func.jvp(lambda x: torch.func.jvp(lambda y: y * opaque(x).sum(), (X,), (X,))[1], (X,), (X,))
    y = OPAQUE["quantized_linear"](x := X.clone().requires_grad_())
    with forward_ad.dual_level(), pytest.raises(ValueError, match=words):
        torch.autograd.grad(y, x, forward_ad.make_dual(X, X))


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (ops.bmm, (HEADS[0], HEADS[0].mT)),
        (ops.ggml_gemm, (X, X)),
        (ops.rms_norm, (X, X[0], 1e-6)),
        (ops.relative_attention, (HEADS, HEADS, HEADS, X[:, :2])),
        (ops.relative_position_bias, (X, 5)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_autocast_changes_nothing(device, op, arguments):
    arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments]
    wanted = op(*arguments)
    with torch.autocast(device, torch.bfloat16):
        assert pentode.facts(op, *arguments) == Fact.of(wanted)
        for function in (op, torch.compile(op, fullgraph=True, backend="aot_eager")):
            torch.testing.assert_close(function(*arguments), wanted, rtol=0, atol=0)


def seeded(module, *arguments, **keywords):
    torch.manual_seed(0)
    return module(*arguments, **keywords)


def attend(**keywords):
    return seeded(ops.relative_attention, HEADS, HEADS, HEADS, X[:, :2], **keywords)


# Each takes the types to give its integers, floats and flags.
WITH_NUMBERS = {
    "rms_norm": lambda i, f, b: ops.rms_norm(X, X[0], f(0.5)),
    "gemm": lambda i, f, b: gemm(X[0], f(0.5), i(2), i(2), i(4), i(1)),
    "cost": lambda i, f, b: pentode.cost(ops.relative_position_bias, X, i(2**20)).bytes,
    "bucket": lambda i, f, b: ops.relative_position_bucket(torch.arange(-99, 99), i(64), i(90), b(True)),
    "bias": lambda i, f, b: ops.relative_position_bias(X, i(3), i(40), i(50), b(True), i(2), b(True)),
    "attention": lambda i, f, b: attend(causal=b(True), query_offset=i(3), scale=f(0.5), dropout_p=f(0.25)),
    "attention's buckets": lambda i, f, b: attend(is_bidirectional=b(False), max_distance=i(20)),
    "dequantize": lambda i, f, b: ops.dequantize(X.char(), X[0], i(32), i(32), i(16), i(1)),
    "quantize_grouped": lambda i, f, b: ops.quantize_grouped(X, i(16), i(1)),
    "eltwise": lambda i, f, b: ops.eltwise([X, X.T], i(1), [f(0.5), i(3)]),
    "ggml_gemm_cost": lambda i, f, b: ops.ggml_gemm_cost([i(2**30)] * 2, "float32", [i(2**30)] * 2, "float32")[0],
    "pack": lambda i, f, b: pentode.pack(X.view(16, 64), "int8", groups=i(4), merge_count=i(1)).to_bytes(),
    "from_grouped": lambda i, f, b: pentode.PackedTensor.from_grouped(X.char(), X[0], i(32), i(0)).to_bytes(),
    "QuantizedLinear": lambda i, f, b: seeded(pentode.nn.QuantizedLinear, i(32), i(3))(X),
    "RelativePositionBias": lambda i, f, b: seeded(pentode.nn.RelativePositionBias, i(2), i(8), i(9), b(True))(i(7)),
    "FakeQuant": lambda i, f, b: pentode.nn.FakeQuant(i(4), min=f(-1), channels=i(32), narrow_range=b(True))(X),
}


@pytest.mark.parametrize(
    "types", [(np.int64, np.float32, np.bool_), (np.int32, np.float64, np.bool_)], ids=["64", "32"]
)
@pytest.mark.parametrize("case", WITH_NUMBERS)
def test_numpys_scalars_are_pythons(case, types):
    got, wanted = (tree_leaves(WITH_NUMBERS[case](*kinds)) for kinds in (types, (int, float, bool)))
    assert list(map(type, got)) == list(map(type, wanted))
    assert all(map(np.array_equal, *([x.tolist() if torch.is_tensor(x) else x for x in xs] for xs in (got, wanted))))


def test_numpys_integers_do_not_wrap_and_its_floats_are_no_sizes():
    with pytest.raises(ValueError, match=f"need {2**64 + 4} elements"):
        gemm(X[0], stride=np.int64(2**62), batch=np.int64(5))
    with pytest.raises(ValueError, match=r"2\^30 in all"):
        ops.relative_position_bias(X, np.int32(2**30))
    with pytest.raises(ValueError, match=r"2\^30 in all"):
        attend(query_offset=np.int32(2**31 - 1))
    for size in (np.float32(2), np.bool_(True)):
        with pytest.raises(TypeError, match="m must be int"):
            gemm(X[0], size=size)


WITH_A_FACTOR = {
    "alpha": lambda number: gemm(X[0], alpha=number),
    "beta": lambda number: gemm(X[0], beta=number),
    "eps": lambda number: ops.rms_norm(X, X[0], number),
    "scale": lambda number: attend(scale=number),
}


@pytest.mark.parametrize("number", [1e39, -1e39, 1e-39, 10**400], ids=["1e39", "-1e39", "1e-39", "10**400"])
@pytest.mark.parametrize("name", WITH_A_FACTOR)
def test_a_number_beyond_float32_is_refused(name, number):
    with pytest.raises(ValueError, match=f"{name} is outside float32's range"):
        WITH_A_FACTOR[name](number)


def test_the_ends_of_float32_are_taken():
    identity, limits = torch.eye(2).flatten(), torch.finfo(torch.float32)
    for number in (limits.max, -limits.tiny, 0):
        assert torch.equal(gemm(identity, alpha=number), number * identity)
    assert gemm(identity, beta=torch.inf).isposinf().all()
    assert torch.equal(gemm(identity.half() / 16, alpha=2**20), 2**12 * identity.half())
