"""GGML's operators, beyond their golden cases."""

import random

import pytest
import sympy
import torch
from support.backends import open_backend
from support.marks import needs_gpu
from support.rig import assert_close

import pentode
from pentode import ops
from pentode.formats import GGML_FORMATS, Q4_0, Q8_1


def blocks(stored_as, *shape):
    """With any codes, and in Q8_1 a sum that is not a number, since it must not be read."""
    count = (*shape[:-1], shape[-1] // 32)
    header = torch.stack([torch.randn(count), *[torch.full(count, torch.nan)] * stored_as.has_sum], -1)
    return stored_as.join(header.half(), torch.randint(0, 256, (*count, stored_as.code_bytes), dtype=torch.uint8))


def exact_matmul(a, b):
    for axis in range(a.dim() - 2):
        b = b.repeat_interleave(max(a.shape[axis] // b.shape[axis], 1), axis)
    return a.double() @ b.double().mT


def shifted(x, offset, gap, device):
    """The same bytes at another address, with a gap between their rows."""
    frame = torch.full((offset + x[..., 0].numel() * (x.shape[-1] + gap),), 255, dtype=torch.uint8, device=device)
    return frame[offset:].view(*x.shape[:-1], -1)[..., : x.shape[-1]].copy_(x)


def check_matmul(a_shape, b_shape, device, offset=0, gap=0):
    a, b = blocks(Q8_1, *a_shape), blocks(Q4_0, *b_shape)
    got = ops.ggml_gemm(shifted(a, offset, gap, device), shifted(b, offset, gap, device), "Q8_1", "q4_0")
    assert_close(got.cpu(), exact_matmul(Q8_1.decode(a), Q4_0.decode(b)).float(), 2e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_matmuls_of_blocks(routed_device, seed):
    draw = random.Random(torch.manual_seed(seed).initial_seed())
    rows, n, k = draw.choice([1, 2, 7, 9, 33, 70]), draw.randint(1, 70), 32 * draw.choice([1, 3, 8, 46])
    check_matmul((rows, k), (n, k), routed_device, draw.choice([0, 0, 1, 2, 8]), draw.choice([0, 0, 3, 4]))


@pytest.mark.parametrize(("rows", "n"), [(1, 11000), (12, 4500), (30, 9000), (50, 2200), (100, 7000), (200, 300)])
def test_every_tiling_of_blocks_on_cuda(rows, n):
    check_matmul((rows, 32 * 83), (n, 32 * 83), open_backend("cuda").device, gap=2 * (rows % 3))


BATCHES = [((4,), (2,)), ((1,), (3,)), ((2, 4), (2, 2)), ((2, 3), (1, 3)), ((4, 2), (2, 1)), ((1, 2, 1), (2, 1, 2))]


@pytest.mark.sweep
@pytest.mark.parametrize(("of_a", "of_b"), BATCHES)
def test_batches_of_blocks(routed_device, of_a, of_b):
    torch.manual_seed(0)
    check_matmul((*of_a, 3, 64), (*of_b, 5, 64), routed_device)


@pytest.mark.parametrize(("of_a", "of_b"), BATCHES)
def test_batches_of_floats_and_their_gradients(device, of_a, of_b):
    torch.manual_seed(0)
    a, b = (torch.randn(*shape, device=device, requires_grad=True) for shape in ((*of_a, 3, 9), (*of_b, 5, 9)))
    with torch.autocast(device):
        got, wanted = ops.ggml_gemm(a, b), exact_matmul(a, b).float()
    grad_output = torch.randn_like(got)
    for ours, exact in zip(*((y, *torch.autograd.grad(y, (a, b), grad_output)) for y in (got, wanted)), strict=True):
        assert_close(ours, exact, 1e-5)


def test_float16_is_summed_in_float32(device):
    torch.manual_seed(0)
    a, b = (torch.randn(rows, 2**16, device=device).half() for rows in (4, 16))
    torch.testing.assert_close(ops.ggml_gemm(a, b).double(), exact_matmul(a, b), rtol=6e-4, atol=2e-3)


@pytest.mark.parametrize("rows", [1, 17, 513])
@pytest.mark.parametrize(("n", "k"), [(32128, 384), (250, 1472), (130, 3968)])
def test_t5s_shapes(device, rows, n, k):
    torch.manual_seed(0)
    check_matmul((rows, k), (n, k), device)


@pytest.mark.sweep
@pytest.mark.parametrize("name", GGML_FORMATS)
def test_many_blocks_decode_as_each_does_alone(routed_device, name):
    """The golden cases check the values. These are longer than a kernel's share, and oddly placed."""
    block_format = GGML_FORMATS[name]
    few = torch.randint(0, 256, (7, block_format.block_bytes), dtype=torch.uint8, generator=torch.manual_seed(0))
    picks = torch.randint(0, 7, (3, 23000 // block_format.values))
    got = ops.ggml_dequantize(shifted(few[picks].flatten(1), 1, 0, routed_device), name).cpu()
    wanted = ops.ggml_dequantize(few.to(routed_device), name).cpu()[picks].flatten(1)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q8_1"])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_damage_is_not_hidden_and_keeps_to_its_block(routed_device, name, damage):
    x = torch.randn(33, 32)
    x.diagonal().fill_(damage)
    values = ops.ggml_dequantize(ops.ggml_quantize(x.to(routed_device), name), name)
    assert values.isfinite().sum(1).tolist() == [0] * 32 + [32]


def test_any_strides_and_empty_tensors(routed_device):
    x = torch.randn(64, 6, device=routed_device).bfloat16().requires_grad_().T[::2]
    data = ops.ggml_quantize(x, "Q8_1")
    assert torch.equal(data.cpu(), Q8_1.encode(x.detach().cpu()))
    assert torch.equal(ops.ggml_dequantize(data.T.contiguous().T, "Q8_1"), Q8_1.decode(data))
    assert ops.ggml_dequantize(ops.ggml_quantize(x[:0], "Q4_0"), "Q4_0").shape == (0, 64)
    assert ops.ggml_gemm(data[:, :0], data[:2, :0], "Q8_1", "Q4_0").tolist() == [[0, 0]] * 3
    assert ops.ggml_gemm(data[:0], data[:, :36], "Q8_1", "Q4_0").shape == (0, 3)
    assert ops.ggml_gemm(x[None, :, :0], x[None, :2, :0]).tolist() == [[[0, 0]] * 3]
    assert ops.ggml_gemm(x[None], x.expand(0, -1, -1)).shape == ops.ggml_gemm(x.expand(0, -1, -1), x[None]).shape


@needs_gpu
def test_offsets_pass_two_billion():
    period, times = blocks(Q4_0, 1000, 4096).cuda(), 940
    b = period.repeat(times, 1)
    for rows in (2, 40):
        a = blocks(Q8_1, rows, 4096).cuda()
        wanted = exact_matmul(Q8_1.decode(a), Q4_0.decode(period)).float().repeat(1, times)
        assert_close(ops.ggml_gemm(a, b, "q8_1", "q4_0"), wanted, 2e-6)
    values = ops.ggml_dequantize(b, "q4_0")
    assert torch.equal(values[-1000:], Q4_0.decode(period))
    assert torch.equal(ops.ggml_quantize(values, "q4_0")[-1000:], ops.ggml_quantize(values[:1000], "q4_0"))


def test_sizes_may_be_symbols():
    assert ops.ggml_gemm_facts(["B", "M", "K"], "Q8_1", [1, 9, "K"], "Q4_0") == (("B", "M", 9), "float32")
    count, kind = ops.ggml_gemm_cost([1, "M", 64], "float16", ["B", 9, 64], "float16")
    assert (str(count), kind) == ("576*B*M", "float16")
    assert count.subs({"B": 2, sympy.Symbol("M"): 3}) == 576 * 6
    n = sympy.Symbol("n", integer=True)
    assert ops.ggml_gemm_cost([4 * n, 2, 32 * n], "Q8_1", [n, n + 1, 32 * n], "Q4_0")[0] == 256 * n**2 * (n + 1)
    for a_shape, b_shape in [([1, "K"], [1, "L"]), ([1, 32 * n + 1], [1, 32 * n + 1]), ([-1, 32], [1, 32])]:
        with pytest.raises(ValueError, match="ggml_gemm_facts"):
            ops.ggml_gemm_facts(a_shape, "Q8_1", b_shape, "Q4_0")


def test_pytorchs_machinery(device):
    def quantized_matmul(x, weights):
        return ops.ggml_gemm(ops.ggml_quantize(x, "Q8_1"), weights, "Q8_1", "Q4_0"), ops.ggml_dequantize(
            weights, "Q4_0"
        )

    compiled = torch.compile(quantized_matmul, fullgraph=True, backend="aot_eager", dynamic=True)
    weights = blocks(Q4_0, 5, 64).to(device)
    for rows in range(2, 12):
        x = torch.randn(rows, 64, device=device)
        torch.testing.assert_close(compiled(x, weights), quantized_matmul(x, weights))
    inputs = ops.ggml_quantize(x, "Q8_1")
    calls = {"ggml_quantize": (x, "q8_1"), "ggml_dequantize": (weights, "q4_0"), "ggml_gemm": (inputs, weights)}
    for name, arguments in calls.items():
        assert set(torch.library.opcheck(getattr(torch.ops.pentode, name).default, arguments).values()) == {"SUCCESS"}
    cost = pentode.cost("ggml_gemm", inputs, weights, "Q8_1", "Q4_0")
    assert (cost.operations, cost.bytes) == (2 * 11 * 5 * 64, 11 * 72 + 5 * 36 + 4 * 55)
