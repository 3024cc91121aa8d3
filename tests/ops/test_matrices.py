"""Batched matmuls and grouped int8, beyond their golden cases."""

import random

import pytest
import torch
from torch.testing import assert_close

from pentode import ops


@pytest.mark.parametrize("seed", range(40))
def test_random_matmuls_write_only_their_matrices(device, seed):
    draw, dtype = random.Random(seed), [torch.float32, torch.float16, torch.bfloat16][seed % 3]
    m, n, k, batch = (draw.choice([1, 2, 5, 17]) for _ in range(4))
    flags, alpha, beta = [draw.choice("NT") for _ in range(2)], draw.choice([0, 1, -2]), draw.choice([0, 1, 0.5])

    def operand(rows, columns, may_share):
        leading = rows + draw.choice([0, 3])
        stride = draw.choice([0] * may_share + [leading * columns, leading * columns + 5])
        if draw.random() < 0.3:
            leading, stride = batch * (rows + 1), rows + 1
        places = (
            torch.arange(batch)[:, None, None] * stride + torch.arange(rows)[:, None] + torch.arange(columns) * leading
        )
        buffer = torch.randint(-3, 4, [int(places.max()) + 9]).to(device, dtype)[1:]
        return (buffer, leading, stride), places

    (a, in_a), (b, in_b) = (
        operand(*(s if f == "N" else s[::-1]), True) for f, s in zip(flags, ((m, k), (k, n)), strict=True)
    )
    c, in_c = operand(m, n, False)
    left, right = (
        x[0][at].double() if f == "N" else x[0][at].double().mT
        for x, at, f in zip((a, b), (in_a, in_b), flags, strict=True)
    )
    wanted = c[0].clone()
    wanted[in_c] = (alpha * left @ right + beta * wanted[in_c]).to(dtype)
    assert ops.gemm_strided_batched(*flags, m, n, k, alpha, *a, *b, beta, *c, batch) is c[0]
    assert torch.equal(c[0], wanted)


def test_any_batch_count_and_strides_that_are_never_used(device):
    a, b, c = torch.tensor([2.0], device=device), torch.randn(70000, device=device), torch.empty(70000, device=device)
    assert torch.equal(ops.gemm_strided_batched("N", "N", 1, 1, 1, 1, a, 2**70, 0, b, 1, 1, 0, c, 1, 1, 70000), 2 * b)
    assert ops.gemm_strided_batched("T", "N", 1, 1, 1, 3, a, 1, 2**70, a, 1, 2**70, 0, c, 1, 2**70, 1)[0] == 12


def test_c_may_not_be_an_input():
    buffer = torch.ones(12)
    with pytest.raises(ValueError, match="shares memory with b"):
        ops.gemm_strided_batched("N", "N", 2, 2, 2, 1, buffer[:4], 2, 0, buffer[4:8], 2, 0, 0, buffer[7:11], 2, 0, 1)
    assert buffer.tolist() == [1] * 12


def test_pytorchs_machinery(device):
    x, y = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 4), (2, 4, 5)))
    a, b, c = x.detach().flatten(), y.detach().flatten(), torch.zeros(30, device=device)
    product = "N", "N", 5, 3, 4, 1.0, b, 5, 20, a, 4, 12, 0.0, c, 5, 15, 2
    codes, scales = ops.quantize_grouped(a.view(6, 4), 2, 1)
    for name, arguments in [
        ("bmm", (x, y)),
        ("gemm_strided_batched", product),
        ("dequantize", (codes, scales.requires_grad_(), 4, 6, 2, 1, torch.float16)),
        ("quantize_grouped", (a.view(6, 4), 3)),
    ]:
        assert set(torch.library.opcheck(getattr(torch.ops.pentode, name).default, arguments).values()) == {"SUCCESS"}
        compiled = torch.compile(getattr(ops, name), fullgraph=True, backend="aot_eager")
        assert_close(compiled(*arguments), getattr(ops, name)(*arguments))
    assert_close(c.view(2, 3, 5), x @ y)
    assert_close(torch.autograd.grad(ops.bmm(x, y).sum(), (x, y)), torch.autograd.grad((x @ y).sum(), (x, y)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("hidden", "columns", "groups", "merges"),
    [
        (64, 48, 1, 0),
        (64, 48, 12, 1),
        (64, 48, 192, 2),
        (70, 33, 14, 0),
        (140, 33, 210, 1),
        (4, 6, 24, 0),
        (75, 300, 500, 0),
    ],
)
def test_grouped_int8_there_and_back(routed_device, hidden, columns, groups, merges):
    torch.manual_seed(0)
    rows, (r, c) = hidden >> merges, torch.meshgrid(torch.arange(hidden), torch.arange(columns), indexing="ij")
    owner = ((r % rows + c * rows) // (rows * columns // groups) << merges) + r // rows
    weight = torch.randn(columns, hidden).T * (owner % 5)  # some groups are all zeros
    scales = torch.zeros(groups << merges).scatter_reduce(0, owner.flatten(), weight.abs().flatten(), "amax") / 127
    codes = (weight / scales[owner]).nan_to_num(0).round().to(torch.int8)
    got = ops.quantize_grouped(weight.to(routed_device), groups, merges)
    assert_close(got, (codes, scales), rtol=0, atol=0, check_device=False)
    back = ops.dequantize(*got, columns, hidden, groups, merges, torch.bfloat16)
    assert torch.equal(back.cpu(), (codes * scales[owner]).bfloat16())
    gradient = torch.randn(hidden, columns)
    ops.dequantize(got[0], got[1].requires_grad_(), columns, hidden, groups, merges).backward(
        gradient.to(routed_device)
    )
    wanted = torch.zeros_like(scales).double().index_add(0, owner.flatten(), (gradient.double() * codes).flatten())
    assert_close(got[1].grad.cpu().double(), wanted, rtol=1e-5, atol=1e-2)


def test_grouped_codes_stay_in_range_under_subnormal_scales(device):
    weight = torch.tensor([[189.0, 50.0, 127.0], [-189.0, -50.0, -2.5]]) * torch.tensor([2.0**-149, 2.0**-149, 1.0])
    codes, _ = ops.quantize_grouped(weight.to(device), 3)
    assert codes.tolist() == [[127, 0, 127], [-127, 0, -2]]
