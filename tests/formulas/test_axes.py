"""Formulas that reduce along an axis or read a position, against PyTorch in float64."""

import math
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.backends import seed_range
from support.gradients import derivatives
from support.layouts import scrambled
from support.marks import needs_gpu
from support.rig import assert_close

import pentode
from pentode import math as pm


def position(x, axis):
    return torch.arange(x.shape[axis]).view(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


def kept(function):
    return lambda x, axis=None: function(x) if axis is None else function(x, axis, keepdim=True)


TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("sin", "tanh", "exp", "rsqrt", "where")},
    **{name: kept(getattr(torch, name)) for name in ("sum", "mean", "logsumexp")},
    max=kept(torch.amax),
    min=kept(torch.amin),
    index=position,
)
STEPS = [
    lambda m, a, b, axis: a - m.mean(a * m.tanh(b), axis=axis),
    lambda m, a, b, axis: a * m.rsqrt(m.mean(b * b, axis=axis) + 0.5),
    lambda m, a, b, axis: m.exp(a - m.logsumexp(a, axis=axis)) + m.sin(b),
    lambda m, a, b, axis: m.sin(m.max(a, axis=axis) * b),
    lambda m, a, b, axis: m.tanh(m.min(a + b, axis=axis)),
    lambda m, a, b, axis: m.sin(m.sum(m.tanh(a), axis=axis) / 30) * b,
    lambda m, a, b, axis: m.tanh(a) * b,
]


def check(device, formula, tensors, seed=0):
    inputs = [scrambled(x.to(device), random.Random(seed)).requires_grad_() for x in tensors]
    exact = [x.double().requires_grad_() for x in tensors]
    ours = derivatives(pentode.kernel(lambda *given: formula(pm, *given))(*inputs), inputs, seed)
    for got, wanted in zip(ours, derivatives(formula(TORCH, *exact), exact, seed), strict=True):
        assert_close(got.cpu(), wanted.float(), 2e-4)


@pytest.mark.parametrize("seed", seed_range(20, usual=2))
def test_random_values_and_two_derivatives(routed_device, seed, request):
    draw = random.Random(seed := seed + 100 * sum(request.node.callspec.params["routed_device"].encode()))
    space = [draw.choice([1, 2, 3, 5, 16, 33, 70]) for _ in range(draw.randint(1, 3))]
    shapes = [space] + [[size if draw.random() < 0.6 else 1 for size in space] for _ in range(2)]
    program = [(draw.choice(STEPS), draw.randrange(3 + index), draw.randrange(3 + index)) for index in range(3)]
    axis, other = (draw.randrange(-len(space), len(space)) for _ in range(2))
    ending = draw.choice([None, "sum", "mean"])

    def formula(m, x, y, z):
        values = [x, y, z]
        for step, first, second in program:
            values.append(step(m, values[first], values[second], axis))
        whole = m.where(m.index(x, other) == 1, values[-2], values[-1]) + m.sin(x + y - z)
        by_row = m.mean(whole * whole, axis=axis)
        return whole, getattr(m, ending)(by_row) if ending else by_row

    torch.manual_seed(seed)
    check(routed_device, formula, [torch.randn(shape) for shape in shapes], seed)


@pytest.mark.parametrize("shape", [(3, 40_000), (600, 24), (20, 17_001)], ids=str)
def test_long_rows_and_weight_gradients_that_span_tiles(routed_device, shape):
    def formula(x, weight, gain):
        y = x * weight
        return pm.exp(y - pm.logsumexp(y, axis=-1)) * gain

    torch.manual_seed(0)
    *tensors, seed = (torch.randn(size) for size in (shape, shape[1], (), shape))
    inputs, exact = ([x.to(to).requires_grad_() for x in tensors] for to in (routed_device, torch.float64))
    got, wanted = pentode.kernel(formula)(*inputs), (exact[0] * exact[1]).softmax(-1) * exact[2]
    ours, theirs = ([y, *torch.autograd.grad(y, own, seed.to(y))] for y, own in ((got, inputs), (wanted, exact)))
    for one, other in zip(ours, theirs, strict=True):
        assert_close(one.cpu(), other.float(), 1e-4)


@pytest.mark.parametrize("rows", [1, 7])
def test_long_rows_of_bfloat16_with_two_costly_values(routed_device, rows):
    def formula(m, x, y):
        first, second = m.exp(x), m.tanh(y)
        return first * m.mean(second * second, axis=-1) + second * m.mean(first, axis=-1)

    x, y = torch.randn(2, rows, 40_001, generator=torch.Generator().manual_seed(0)).bfloat16()
    got = pentode.kernel(lambda x, y: pm.cast(formula(pm, x, y), torch.float32))(
        x.to(routed_device), y.to(routed_device)
    )
    assert_close(got.cpu(), formula(TORCH, x.double(), y.double()).float(), 1e-5)


@pytest.mark.parametrize("length", [1, 37, 20_000])
def test_infinities_and_nan(routed_device, length):
    x = torch.randn(5, length, generator=torch.Generator().manual_seed(0))
    x[0], x[1, -1], x[2, 0], x[3, length // 2] = -math.inf, math.nan, math.inf, -math.inf
    reduce = pentode.kernel(lambda x: [f(x, axis=1) for f in (pm.max, pm.min, pm.logsumexp, pm.mean)])
    for got, name in zip(reduce(x.to(routed_device)), ("amax", "amin", "logsumexp", "mean"), strict=True):
        torch.testing.assert_close(got.cpu(), getattr(x, name)(1, keepdim=True), equal_nan=True)


def plain_softmax(x):
    weights = pm.exp(x - pm.max(x, axis=-1))
    return weights / pm.sum(weights, axis=-1)


@pytest.mark.parametrize("columns", [1, 4], ids=["whole rows", "elements"])
def test_a_row_that_is_not_chosen_keeps_its_nan_out_of_the_gradients(columns):
    def formula(m, x, weight, mask):
        x = x * weight
        return [m.where(mask, m.exp(x - m.logsumexp(x, axis=-1)) * m.mean(x, axis=-1), 0)]

    x, weight = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[True, False, True, True], [False] * 4, [False] * 4])[:, :columns]
    inputs = [torch.stack([x, x - math.inf, x * math.nan]).requires_grad_(), weight.requires_grad_()]
    exact = [torch.stack([x] * 3).double().requires_grad_(), weight.double().requires_grad_()]
    ours = derivatives(pentode.kernel(lambda *given: formula(pm, *given))(*inputs, mask), inputs, 0)
    for got, wanted in zip(ours, derivatives(formula(TORCH, *exact, mask), exact, 0), strict=True):
        assert_close(got, wanted.float(), 1e-5)


@pytest.mark.parametrize("is_nested", [True, False])
def test_the_gradient_of_a_deep_formula_has_few_reductions(is_nested):
    @pentode.kernel
    def deep(x):
        x = x - pm.mean(x, axis=-1)
        for _ in range(12):
            x = x + pm.tanh(x - pm.mean(x, axis=-1) if is_nested else x)
        return x - pm.mean(x, axis=-1)

    assert deep.lower(torch.empty(3, 8)).backward().formula.count("axis_total") == 2 + 12 * is_nested


def variance(x):
    return pm.mean((x - pm.mean(x, axis=-1)) ** 2, axis=-1)


@pytest.mark.parametrize("length", [40_008, 70_001])
def test_online_reductions_over_awkward_rows(routed_device, length):
    x = torch.randn(6, length, generator=torch.Generator().manual_seed(0))
    x[0] += torch.linspace(-300, 300, length)
    x[1] += 1e4
    x[2, :-3], x[3], x[4, 9] = -math.inf, -math.inf, math.inf
    got = pentode.kernel(lambda x: (plain_softmax(x), variance(x)))(x.to(routed_device))
    wanted = x.double().softmax(-1), x.double().var(-1, correction=0, keepdim=True)
    torch.testing.assert_close([y.cpu().double() for y in got], wanted, rtol=2e-5, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize(
    ("formula", "forward", "backward"),
    [
        (plain_softmax, 2, 2),
        (lambda x: pm.logsumexp(x, axis=-1), 1, 0),
        (lambda x: (x - pm.mean(x, axis=-1)) * pm.rsqrt(variance(x)), 2, 2),
    ],
    ids=["softmax", "logsumexp", "layer norm"],
)
def test_the_passes_along_a_long_row_are_few(formula, forward, backward):
    lowered = pentode.kernel(formula).lower(torch.empty(4, 100_000, device="meta"))
    counts = [one.source("cuda").count("for step in") for one in (lowered, lowered.backward())]
    assert counts == [forward, backward]


def test_aligned_rows_at_an_odd_address(routed_device):
    flat, softmax = torch.randn(3 * 64 + 1).to(routed_device), pentode.kernel(plain_softmax)
    for x in (flat[:-1].view(3, 64), flat[1:].view(3, 64)):
        torch.testing.assert_close(softmax(x), x.softmax(-1))


def test_positions_and_lengths_stay_put_when_a_call_is_replayed(device):
    ramp = pentode.kernel(lambda x: x - pm.mean(x, axis=-1) + pm.index(x, -1))
    for x in torch.randn(4, 3, 64, device=device):
        torch.testing.assert_close(ramp(x), x - x.mean(-1, keepdim=True) + torch.arange(64, device=device))


@pytest.mark.parametrize("length", [5, 3000])
def test_a_sum_of_one_term(routed_device, length):
    @pentode.kernel
    def pick(x, weight, label):
        return [pm.sum(pm.where(pm.index(x, -1) == at, x * weight, 0), axis=-1) for at in (label, 2)]

    x, weight, labels = torch.randn(5, length), torch.randn(length), torch.tensor([0, length - 1, -1, length, 2**32])
    first, second = pick(*(one.to(routed_device) for one in (x, weight, labels[:, None])))
    assert first[:, 0].tolist() == [x[0, 0] * weight[0], x[1, -1] * weight[-1], 0, 0, 0]
    assert torch.equal(second[:, 0].cpu(), x[:, 2] * weight[2])


@needs_gpu
@pytest.mark.parametrize("shape", [(3, 40_001), (200, 100_000), (1, 300_008)], ids=str)
def test_rows_that_a_cluster_shares(shape):
    @pentode.kernel
    def summary(x, weight):
        centred = x - pm.mean(x, axis=-1)
        first = pm.min(pm.where(x == pm.max(x, axis=-1), pm.index(x, -1), 2**40), axis=-1)
        return plain_softmax(centred * pm.rsqrt(variance(x)) * weight), first

    x, seed = torch.randn(2, *shape, device="cuda") + torch.linspace(0, 3, shape[1], device="cuda")
    inputs = x.requires_grad_(), torch.randn(shape[1], device="cuda", requires_grad=True)
    wanted = (torch.nn.functional.layer_norm(x.double(), shape[1:], eps=0) * inputs[1]).softmax(-1)
    for _ in range(3):  # the later ones are replayed
        assert torch.equal(summary(*(one.detach() for one in inputs))[1][:, 0], x.argmax(-1))
    ours, exact = ([y, *torch.autograd.grad(y, inputs, seed.to(y))] for y in (summary(*inputs)[0], wanted))
    for one, other in zip(ours, exact, strict=True):
        assert_close(one, other.float(), 1e-4)


def test_empty_rows_have_an_empty_gradient():
    x = torch.ones(3, 0, requires_grad=True)
    assert torch.autograd.grad(pentode.kernel(plain_softmax)(x).sum(), x)[0].shape == (3, 0)


def test_integers_are_exact(routed_device):
    x = torch.randint(-(2**55), 2**55, (4, 50), generator=torch.Generator().manual_seed(0))

    @pentode.kernel
    def summary(x):
        first = pm.min(pm.where(x == pm.max(x, axis=-1), pm.index(x, -1), 99), axis=-1)
        return first, pm.sum(x, axis=-1), pm.sum(x > 0, axis=-1)

    wanted = x.argmax(-1), x.sum(-1), (x > 0).sum(-1)
    assert [got[:, 0].tolist() for got in summary(x.to(routed_device))] == [x.tolist() for x in wanted]


def test_positions_without_a_reduction(routed_device):
    x = torch.randn(2, 70, 90)
    causal = pentode.kernel(lambda x: pm.where(pm.index(x, -1) <= pm.index(x, 1), x, 0))
    assert torch.equal(causal(x.to(routed_device)).cpu(), x.tril())


@pytest.mark.parametrize("length", [100, 17_000])
def test_lists_in_place(routed_device, length):
    tensors = [torch.randn(rows, length) for rows in (3, 1, 5)]
    own = [x.to(routed_device, copy=True) for x in tensors]
    pentode.kernel(lambda x: x - pm.max(x, axis=-1), inplace="x")(own)
    torch.testing.assert_close([x.cpu() for x in own], [x - x.amax(-1, keepdim=True) for x in tensors])


def test_ties_share_the_gradient_of_a_maximum():
    x = torch.tensor([1.0, 3, 3, 0], requires_grad=True)
    pentode.kernel(lambda x: pm.max(x, axis=0))(x).backward(torch.ones(1))
    assert x.grad.tolist() == [0, 0.5, 0.5, 0]


def test_any_number_of_threads_gives_the_same_bits():
    x, weight, before = torch.randn(700, 300), torch.randn(300, requires_grad=True), torch.get_num_threads()
    norm, gradients = pentode.kernel(lambda x, w: (x - pm.mean(x, axis=-1)) * w), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            gradients += torch.autograd.grad(norm(x, weight), weight, x)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*gradients)


def test_facts_cost_source_and_compilation():
    centred, x = pentode.kernel(lambda x: (x - pm.mean(x, axis=-1), pm.max(x, axis=-1))), torch.randn(6, 10)
    lowered = centred.lower(x)
    assert [fact.shape for fact in lowered.facts] == [(6, 10), (6, 1)]
    assert (lowered.cost.operations, lowered.cost.bytes) == (3 * 60, 4 * (60 + 60 + 6))
    assert 'reduced("axis_total"' in lowered.backward().source("cuda")
    compiled = torch.compile(lambda x: centred(x * 2), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (x.requires_grad_(), x[:4, :7]):
        pair = (
            torch.autograd.grad(sum(y.sin().sum() for y in f(rows)), x) for f in (compiled, lambda x: centred(x * 2))
        )
        torch.testing.assert_close(*pair)


@pytest.mark.parametrize(
    ("formula", "shape", "words"),
    [
        (lambda x: x / pm.sum(x), (2, 3), "give it an axis"),
        (lambda x: pm.max(x), (2, 3), r"write max\(x, axis=-1\)"),
        (lambda x: pm.max(x, 0), (2, 3), r"write maximum\(a, b\)"),
        (lambda x: pm.sum(x, axis=(0, 1)), (2, 3), "takes one axis"),
        (lambda x: pm.sum(x, axis=0) + pm.sum(x, axis=1), (2, 3), "write a kernel for each"),
        (lambda x: pm.sum(x, axis=2), (2, 3), "no axis 2"),
        (lambda x: pm.max(x, axis=1), (2, 0), "nothing along axis 1"),
    ],
)
def test_an_error_says_what_to_write(formula, shape, words):
    with pytest.raises(pentode.PentodeError, match=words):
        pentode.kernel(formula)(torch.ones(shape))


def test_the_examples():
    examples = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples/kernels.py"))
    functional, (a, b) = torch.nn.functional, torch.randn(2, 3, 5, 8, generator=torch.Generator().manual_seed(0))
    angles = torch.arange(5)[:, None] * 1e4 ** (-torch.arange(8) / 8)
    turned = torch.complex(a, b) * torch.polar(torch.ones(5, 8), angles)
    divergence = functional.kl_div((a / 2).log_softmax(-1), (b / 2).softmax(-1), reduction="sum") * 4 / 15
    torch.testing.assert_close(
        (
            examples.add_and_norm(a, b, a[0, 0]),
            examples.rotary(a, b),
            examples.swiglu(a, b),
            examples.distillation_loss(a, b),
        ),
        (
            (a + b, functional.rms_norm(a + b, [8], a[0, 0], 1e-6)),
            (turned.real, turned.imag),
            functional.silu(a) * b,
            divergence,
        ),
    )


@needs_gpu
@pytest.mark.parametrize("length", [2**12, 2**18])
def test_more_than_2_to_the_31_elements(length):
    x = torch.ones(2**31 // length + 2, length, dtype=torch.int8, device="cuda")
    x[-1, -1] = 7
    got = pentode.kernel(lambda x: x - pm.max(x, axis=-1))(x)
    assert (got[-1, -2:].tolist(), got[-2].any().item()) == ([-6, 0], False)
