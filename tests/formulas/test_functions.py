"""The mathematical functions, against float64, across all of float32."""

import math

import pytest
import torch
from support.backends import BACKENDS

import pentode
from pentode import math as pm

# The most units in the last place that each may be off by.
ULPS = {
    **dict.fromkeys(("floor", "ceil", "round", "sign"), 0),
    "sqrt": 0.5,
    **dict.fromkeys(("rsqrt", "exp", "log", "log1p", "expm1", "erf", "acos", "cosh"), 2.5),
    **dict.fromkeys(("sin", "cos", "asin", "atan", "sinh", "atanh"), 3.5),
    **dict.fromkeys(("sigmoid", "tanh", "asinh", "acosh", "tan"), 5),
}
SPECIAL = torch.tensor(
    [0, 1, 0.5, 1.5, 2, 2.5, 3, 1e-45, 1e-39, 2**-126, 88.72, 89.4, 103.9, 2**23 - 0.5, 2**24, 3.4e38]
)
SPECIAL = torch.cat([SPECIAL, -SPECIAL, torch.tensor([math.inf, -math.inf, math.nan])])


def samples(count, seed):
    random = torch.Generator().manual_seed(seed)
    any_bits = torch.randint(-(2**31), 2**31, [count], generator=random).int().view(torch.float32)
    near = [torch.randn(count, generator=random) * scale + centre for scale, centre in ((1, 0), (30, 0), (1e-3, 1))]
    return torch.cat([SPECIAL, any_bits, *near, -near[-1]])


def ulps_off(got, exact):
    """Infinities, NaN and the signs of zeros must match."""
    got, rounded = got.cpu(), exact.float()
    is_special = ~rounded.isfinite() | (exact == 0)
    torch.testing.assert_close(got[is_special], rounded[is_special], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got[exact == 0].signbit(), exact[exact == 0].signbit())
    unit = 2.0 ** (exact.abs().log2().floor().clamp(min=-126) - 23)
    return torch.where(is_special, 0, (got - exact).abs() / unit)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ULPS)
@pytest.mark.parametrize("routed_device", BACKENDS, indirect=True)  # the twin has PyTorch's own
def test_accuracy(routed_device, name):
    x = samples(3000, seed=0)
    got = pentode.kernel(lambda x: getattr(pm, name)(x))(x.to(routed_device))
    exact = getattr(torch, name)(x.double())
    if name == "sign":
        exact = torch.where(x.isnan() | (x == 0), x, exact)  # PyTorch's is 0 for NaN
    elif name == "sigmoid":
        got, exact = got.cpu()[~(x < -87)], exact[~(x < -87)]  # as in PyTorch, it is 0 where exp(-x) overflows
    assert ulps_off(got, exact).max() <= ULPS[name]


def pairs():
    every = torch.cartesian_prod(SPECIAL, SPECIAL).T
    return torch.cat([every[0], samples(2000, 1)]), torch.cat([every[1], samples(2000, 2).flip(0)])


def test_atan2(routed_device):
    y, x = pairs()
    got = pentode.kernel(pm.atan2)(y.to(routed_device), x.to(routed_device))
    assert ulps_off(got, torch.atan2(y.double(), x.double())).max() <= 4


def test_pow(routed_device):
    x, y = pairs()
    x, y = torch.cat([x, samples(2000, 3).abs()]), torch.cat([y, samples(2000, 4).clamp(-3, 3)])
    got = pentode.kernel(lambda x, y: x**y)(x.to(routed_device), y.to(routed_device))
    exact = x.double() ** y.double()
    # The error grows with the part of the exponent that the base's mantissa gives.
    allowed = 3 + 2.5 * torch.minimum(y.abs() / 2, exact.abs().log2().abs()).nan_to_num(0, 0, 0)
    assert (ulps_off(got, exact) <= allowed).all()


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, -3, 0.5, -0.5, 2.0, 1.5])
def test_constant_powers(exponent):
    x = torch.linspace(-3, 3, 60)
    got = pentode.kernel(lambda x: x**exponent)(x)
    torch.testing.assert_close(got, (x.double() ** exponent).float(), rtol=1e-6, atol=0, equal_nan=True)


def test_arithmetic_is_correctly_rounded_and_never_fused(routed_device):
    a, b = pairs()

    def formula(a, b):
        return a * b + a, a / b, -a, abs(a), pm.minimum(a, b), pm.maximum(a, b), a != b, a <= b, a * 1e-45 + 3e38

    wanted = a * b + a, a / b, -a, abs(a), a.minimum(b), a.maximum(b), a != b, a <= b, a * 1e-45 + 3e38
    got = pentode.kernel(formula)(a.to(routed_device), b.to(routed_device))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.uint8])
def test_integers_wrap(routed_device, dtype):
    random, limits = torch.Generator().manual_seed(0), torch.iinfo(dtype)
    a, b = torch.randint(limits.min, limits.max + 1, (2, 300), generator=random, dtype=dtype)

    def formula(a, b, minimum):
        return a * b - a, ~a ^ (b | 5), abs(a), a**3, minimum(a, b), a >> (b & 7), a << 3, a >= b, a / 4

    got = pentode.kernel(lambda a, b: formula(a, b, pm.minimum))(a.to(routed_device), b.to(routed_device))
    torch.testing.assert_close(got, formula(a, b, torch.minimum), rtol=0, atol=0, check_device=False)


def test_int64(routed_device):
    a, b = torch.randint(-(2**63), 2**63 - 1, (2, 300), generator=torch.Generator().manual_seed(0))
    x = samples(100, 0)[:300]

    def formula(a, b, minimum, cast):
        bits = ~a ^ (b | 5), a >> (b & 63), a << 40, a & 0x7123_4567_89AB_CDEF
        return a * b - 2**40, abs(a), minimum(a, b), a >= b, *bits, cast(a, torch.int32), cast(a, torch.float32)

    fused = pentode.kernel(lambda a, b, x: (*formula(a, b, pm.minimum, pm.cast), pm.cast(x, torch.int64)))
    *got, truncated = fused(*(y.to(routed_device) for y in (a, b, x)))
    torch.testing.assert_close(got, formula(a, b, torch.minimum, torch.Tensor.to), rtol=0, atol=0, check_device=False)
    assert truncated.tolist() == [min(max(int(y), -(2**63)), 2**63 - 1) for y in x.nan_to_num().tolist()]


def test_casts(routed_device):
    x = samples(500, 0)
    x = x[~(x.abs() < 2**-126)]  # Triton's interpreter widens subnormal bfloat16 wrongly
    dtypes = torch.float16, torch.bfloat16, torch.bool, torch.int32, torch.int8, torch.uint8
    got = pentode.kernel(lambda x: [pm.cast(pm.cast(x, dtype), torch.float32) for dtype in dtypes])(x.to(routed_device))
    whole = x.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()
    wanted = [x.to(dtype).float() for dtype in dtypes[:3]] + [whole.to(dtype).float() for dtype in dtypes[3:]]
    torch.testing.assert_close(list(got), wanted, rtol=0, atol=0, equal_nan=True, check_device=False)
