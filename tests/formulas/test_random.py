"""Seeded random formulas on random layouts, against PyTorch in float64, with first and second derivatives."""

import random
from types import SimpleNamespace

import pytest
import torch
from support.backends import seed_range
from support.gradients import derivatives
from support.layouts import scrambled
from support.rig import assert_close

import pentode

# Each keeps values of about 1 at about 1, and is smooth or has its kinks where random inputs do not fall.
STEPS = [
    lambda m, a, b: a + 0.5 * b,
    lambda m, a, b: a - b / 3,
    lambda m, a, b: a * m.tanh(b),
    lambda m, a, b: a / (1.5 + abs(b)),
    lambda m, a, b: m.sigmoid(a) * b,
    lambda m, a, b: m.exp(-a * a) + m.expm1(m.sin(b)),
    lambda m, a, b: m.log(1.2 + m.cos(a)) - m.log1p(b * b),
    lambda m, a, b: m.sqrt(1 + a**2) * m.rsqrt(2 + m.erf(b)),
    lambda m, a, b: m.atan(a) + m.atan2(b, 2 + m.tanh(a)),
    lambda m, a, b: m.asin(m.tanh(a) * 0.8) * m.acos(m.tanh(b) * 0.8),
    lambda m, a, b: m.asinh(a) - m.acosh(2 + abs(b)) * m.atanh(m.sin(a) / 2),
    lambda m, a, b: m.sinh(m.sin(a)) * m.cosh(m.cos(b)) + m.tan(m.tanh(a) / 2),
    lambda m, a, b: (1 + m.sigmoid(a)) ** m.sin(b) + 2 ** m.cos(a),
    lambda m, a, b: m.where(a > 0.3 * b + 0.1, a * b, m.sin(a)),
    lambda m, a, b: m.minimum(a, 0.7 * b + 0.1) + m.maximum(b, 0.2 - 0.4 * a),
    lambda m, a, b: m.clamp(a, -0.7, 0.9) * (b < 0.2) + m.sign(b + 0.1) * a,
]
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in pentode.math.__all__ if hasattr(torch, name)}
    | {
        "sum": lambda x, per=None: x.sum() if per is None else x.movedim(per, 0).reshape(x.shape[per], -1).sum(1),
        "mean": lambda x, per=None: x.mean() if per is None else x.movedim(per, 0).reshape(x.shape[per], -1).mean(1),
    }
)


def random_case(seed):
    draw = random.Random(seed)
    space = [draw.choice([1, 2, 3, 5, 16, 33, 70]) for _ in range(draw.randint(1, 3))]
    shapes = [space] + [[size if draw.random() < 0.6 else 1 for size in space[draw.randint(0, 3) :]] for _ in range(2)]
    program = [(draw.choice(STEPS), draw.randrange(4 + index), draw.randrange(4 + index)) for index in range(4)]
    endings = [draw.choice([None, None, "sum", "mean"]) for _ in range(draw.randint(1, 2))]
    axis = draw.choice([None, *range(-len(space), len(space))])

    def formula(m, x, y, z, number):
        values = [x, y, z, x * number]
        for step, first, second in program:
            values.append(step(m, values[first], values[second]))
        # Every result depends on every input, and not linearly.
        results = [value + m.sin(x + y - z) for value in values[-len(endings) :]]
        return [getattr(m, end)(r * r, per=axis) if end else r for r, end in zip(results, endings, strict=True)]

    return formula, shapes, draw


@pytest.mark.parametrize("seed", seed_range(12, usual=3))
def test_values_and_two_derivatives(routed_device, seed, request):
    # Each backend has seeds of its own: compiling is most of the time.
    seed += 100 * sum(request.node.callspec.params["routed_device"].encode())
    formula, shapes, draw = random_case(seed)
    torch.manual_seed(seed)
    inputs = [scrambled(torch.randn(shape).to(routed_device), draw).requires_grad_() for shape in shapes]
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    fused = pentode.kernel(lambda x, y, z, number: formula(pentode.math, x, y, z, number))
    ours, wanted = (
        derivatives(fused(*inputs, 0.75), inputs, seed),
        derivatives(formula(TORCH, *exact, 0.75), exact, seed),
    )
    for got, answer in zip(ours, wanted, strict=True):
        assert_close(got.cpu(), answer.float(), 1e-4)
