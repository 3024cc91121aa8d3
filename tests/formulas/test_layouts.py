"""Loops and tiles. The values are small integers, so every sum is exact and any slip shows."""

import itertools
import random

import pytest
import torch
from support.backends import seed_range
from support.layouts import scrambled
from support.marks import needs_gpu

import pentode
from pentode import math as pm

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int8, torch.uint8]


def small(*shape, dtype=torch.float32, device="cpu"):
    return torch.randint(0, 6, shape).to(device, dtype)


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False, equal_nan=True)


@pentode.kernel(inplace=("a", "b"))
def swap_and_mix(a, b, c, flag):
    return b, a, pm.where(flag, a * c, b), flag ^ (c > 2)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", seed_range(12, usual=6))
def test_any_strides_and_nothing_written_outside(routed_device, seed):
    draw, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    torch.manual_seed(seed)
    space = [draw.choice([1, 2, 7, 16, 67, 130]) for _ in range(draw.randint(0, 2))] + [3, 2][: seed % 3]
    draw.shuffle(space)
    lesser = [[size if draw.random() < 0.6 else 1 for size in space] for _ in range(2)]
    values = [small(*shape, dtype=dtype) for shape in (space, space, lesser[0])] + [small(*lesser[1]) > 2]
    a, b, c, flag = (scrambled(x.to(routed_device), draw) for x in values)
    frame = a._base.clone()
    frame.as_strided(a.shape, a.stride(), a.storage_offset()).copy_(b)

    results = swap_and_mix(a, b, c, flag)
    assert results[0] is a
    assert_same(a._base, frame)
    a, b, c, flag = values
    assert_same(results, (b, a, torch.where(flag, a * c, b), (flag ^ (c > 2)).expand(space)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_every_length_and_alignment_of_a_flat_tensor(routed_device, dtype):
    double = pentode.kernel(lambda x: x + x, inplace="x")
    for start, length in itertools.product([0, 1], [1, 15, 16, 17, 1024, 2049, 2**15 + 3]):
        frame = small(start + length + 40, dtype=dtype, device=routed_device)
        wanted = frame.clone()
        wanted[start : start + length] *= 2
        double(frame[start : start + length])
        assert_same(frame, wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(70000,), (300, 130), (3, 9000), (9000, 3), (5, 40, 37), (4, 3, 2, 70)], ids=str)
def test_sums_that_span_tiles(routed_device, shape):
    @pentode.kernel
    def sums(x, w):
        y = x * (w + 1)
        return y, pm.sum(y), pm.mean(y), pm.sum(y > 3), *(pm.sum(y, per=axis) for axis in range(len(shape)))

    x, w = small(*shape, device=routed_device), small(shape[-1], device=routed_device)
    y = (x * (w + 1)).cpu()
    per_axis = (y.movedim(axis, 0).reshape(size, -1).sum(1) for axis, size in enumerate(shape))
    assert_same(sums(x, w), (y, y.sum(), y.double().mean().float(), (y > 3).sum(), *per_axis))


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(1, 5), (9000, 3), (3, 40000)], ids=str)
def test_integer_sums_and_means_are_exact(routed_device, shape):
    @pentode.kernel
    def totals(x, small):
        sums = pm.sum(x), pm.sum(x, per=0), pm.sum(x, per=1), pm.sum(pm.cast(x, torch.int64) * small)
        return *sums, pm.mean(x), pm.mean(x, per=1), pm.mean(pm.where(small > 0, x, -x))

    x = torch.randint(2**30, 2**31, shape, generator=torch.Generator().manual_seed(0))
    weights = small(*shape, dtype=torch.uint8)
    means = x.double().mean(), x.double().mean(0), x.where(weights > 0, -x).double().mean()
    wanted = x.sum(), x.sum(1), x.sum(0), (x * weights).sum(), *(mean.float() for mean in means)
    assert_same(totals(x.int().to(routed_device), weights.to(routed_device)), wanted)


def test_the_sum_of_a_4k_image_feeds_another_kernel(device):
    image = torch.full((2160, 3840, 3), 128, dtype=torch.uint8, device=device)
    total = pentode.kernel(lambda x: pm.sum(x))(image)
    assert_same(total, torch.tensor(3185049600))
    for place in (device, "cpu"):
        shares = pentode.kernel(lambda x, total: (x / total, total - x))(image[0, 0], total.to(place))
        assert_same(shares, (torch.full([3], 128 / 3185049600), torch.full([3], 3185049472)))


def test_an_integer_sum_overwrites_only_what_can_hold_it():
    count, x = pentode.kernel(lambda total, x: pm.sum(x), inplace="total"), torch.full([70000], 2**30).int()
    for dtype in (torch.int64, torch.float32):
        assert count(torch.zeros((), dtype=dtype), x).item() == 70000 * 2**30
    with pytest.raises(TypeError, match="total is int32, but a sum of integers needs int64"):
        count(torch.zeros((), dtype=torch.int32), x)


def test_sums_to_the_shapes_of_arguments(routed_device):
    shapes = [(4, 1, 1, 1), (1, 5, 1, 33), (4, 1, 6, 1), (4, 5, 6, 33), ()]
    x, targets = small(4, 5, 6, 33, device=routed_device), [small(*s, device=routed_device) for s in shapes]
    got = pentode.kernel(lambda x, *targets: [pm.sum(x, per=target) for target in targets])(x, *targets)
    assert_same(got, tuple(x.sum_to_size(shape) for shape in shapes))


def test_a_long_sum_does_not_drift(routed_device):
    x = torch.full([300_000], 0.1, device=routed_device)
    torch.testing.assert_close(pentode.kernel(lambda x: pm.mean(x))(x).cpu(), torch.tensor(0.1), rtol=3e-7, atol=0)


def test_lists_of_any_sizes_and_dtypes(routed_device):
    @pentode.kernel(inplace="x")
    def update(x, y, shared, number):
        return x + y * shared, pm.sum(pm.cast(y * number, torch.float32))

    shapes = [(5,), (), (0, 3), (40, 130), (2049,), (3, 4), (1,), (70, 9)]
    xs, ys = ([small(*shape, device=routed_device) for shape in shapes] for _ in range(2))
    xs[5], ys[5], ys[7] = xs[5].half(), ys[5].half(), ys[7].T.contiguous().T
    wanted = [x + 2 * y for x, y in zip(xs, ys, strict=True)], [3 * y.float().sum() for y in ys]
    got = update(xs, tuple(ys), torch.tensor(2.0, device=routed_device), 3)
    assert_same(got, wanted)
    assert all(result is x for result, x in zip(got[0], xs, strict=True))


def test_empty_spaces(routed_device):
    formula = pentode.kernel(lambda x, w: (x * w, pm.sum(x), pm.mean(x), pm.sum(x, per=1), pm.sum(x, per=0)))
    got = formula(torch.ones(0, 3, device=routed_device), torch.ones(3, device=routed_device))
    assert_same(got, (torch.ones(0, 3), torch.tensor(0.0), torch.tensor(torch.nan), torch.zeros(3), torch.ones(0)))


def test_results_are_laid_out_like_their_input(device):
    x = small(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    assert pentode.kernel(lambda w, x: w * x)(small(3, 1, 1, device=device), x).stride() == x.stride()


@needs_gpu
def test_more_than_two_billion_elements_on_the_gpu():
    rows, columns = 2**16 + 3, 2**15 + 16
    x = torch.randint(0, 2, (rows, columns), dtype=torch.uint8, device="cuda")
    assert torch.equal(pentode.kernel(lambda x: x * 3 + 1)(x), x * 3 + 1)
    w = torch.randint(0, 9, (columns,), dtype=torch.uint8, device="cuda")
    y, per_row, per_column = pentode.kernel(lambda x, w: (x + w, pm.sum(x, per=0), pm.sum(x, per=1)))(x, w)
    assert torch.equal(y, x + w)
    assert torch.equal(per_row, x.sum(1))
    assert torch.equal(per_column, x.sum(0))
    flipped = x.T.contiguous().T
    pentode.kernel(lambda y, x: y - x, inplace="y")([y, y.new_ones(3)], [flipped, y.new_ones(3)])
    assert torch.equal(y, w.expand_as(y))


def test_offsets_past_two_billion_on_the_cpu():
    frame = torch.empty(2**31 + 64, dtype=torch.uint8)  # only the pages that are touched take memory
    far = frame.as_strided((2, 20), (2**31, 1)).copy_(torch.arange(40).view(2, 20))
    assert_same(pentode.kernel(lambda x: x + 1)(far.T), far.T + 1)
    assert_same(pentode.kernel(lambda x: x + 1)(far[:, 3]), far[:, 3] + 1)
