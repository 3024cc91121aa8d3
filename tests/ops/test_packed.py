"""pack, PackedTensor, quantized_linear and QuantizedLinear."""

import copy
import io
import itertools
import operator
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support.backends import seed_range
from support.marks import needs_compiler, needs_gpu
from support.rig import assert_close, rounding, whole_codes

import pentode
from pentode import PackedTensor, ops, pack
from pentode.backends.cpu import amx_linear, isa
from pentode.backends.select import backend_for
from pentode.formats import PACKED_FORMATS
from pentode.nn import QuantizedLinear

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ROUNDED_INPUT = 0.015  # the error of 8-bit blocks
every_format = pytest.mark.parametrize("name", PACKED_FORMATS)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def values_of(weight):
    """By the reference codec, in float64."""
    return PACKED_FORMATS[weight.format].decode(weight.to_bytes()).double()


def check_matmul(x, weight, precision=F32):
    """With x overwritten by values that 8-bit blocks hold exactly."""
    x.copy_(whole_codes(x[..., 0].numel(), x.shape[-1]).view(x.shape))
    got, grad_output = (
        ops.quantized_linear(x.requires_grad_(), weight),
        x.new_empty(*x.shape[:-1], len(weight)).normal_(),
    )
    assert_close(got, (x.double() @ values_of(weight).T).to(x.dtype), rounding(x.dtype, precision))
    assert_close(
        torch.autograd.grad(got, x, grad_output)[0],
        (grad_output.double() @ values_of(weight)).to(x.dtype),
        rounding(x.dtype),
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["Q4_0", "q8_0"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_packing_loses_only_what_ggml_does(routed_device, name, dtype):
    matrix, stored_as = torch.randn(96, 37).T.to(dtype), PACKED_FORMATS[name.lower()]
    weight = pack(matrix.to(routed_device), name)
    assert (weight.shape, weight.dtype, weight.format, weight.device) == ((37, 96), dtype, name.lower(), routed_device)
    assert torch.equal(weight.to_bytes().cpu(), stored_as.encode(matrix))
    assert torch.equal(weight.dequantize().cpu(), stored_as.decode(stored_as.encode(matrix)).to(dtype))


@every_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e7, -1e7, 5e5])
def test_a_weight_that_would_not_come_back_finite_is_refused(routed_device, name, value):
    layer = torch.nn.Linear(96, 5, device=routed_device)
    layer.weight.data[3, 41] = value
    if abs(value) <= (1e7 if name == "int8" else 5e5):  # its scales are float32
        assert pack(layer.weight, name).dequantize()[3, 41].item() == pytest.approx(value, rel=1e-3)
        return
    for packing in (lambda: pack(layer.weight, name), lambda: QuantizedLinear.from_linear(layer, name)):
        with pytest.raises(ValueError, match=f"NaN, infinity or values too large for {name}"):
            packing()


def test_a_weight_that_rounds_past_its_dtype_is_refused():
    with pytest.raises(ValueError, match="too large for q8_0 in float16"):
        pack(torch.full((1, 32), 65504, dtype=F16), "q8_0")


@pytest.mark.sweep
@pytest.mark.parametrize(("groups", "merges"), [(1, 0), (36, 0), (144, 0), (48, 0), (8, 1), (12, 2)])
def test_grouped_int8_is_packed_without_loss(routed_device, groups, merges):
    matrix = torch.randn(36, 128, device=routed_device)
    codes, scales = ops.quantize_grouped(matrix.T, groups, merges)
    codes[0, 0] = -128
    weight = PackedTensor.from_grouped(codes, scales, groups, merges)
    assert torch.equal(weight.dequantize(), ops.dequantize(codes, scales, 36, 128, groups, merges).T)
    assert torch.equal(
        pack(matrix, "int8", groups=groups, merge_count=merges).dequantize()[1:], weight.dequantize()[1:]
    )


@pytest.mark.sweep  # in an order that gives each of three backends every format and every dtype
@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5, 3, 8, 6, 7, *seed_range(18, usual=9)[9:]])
def test_random_matmuls_and_their_gradients(routed_device, seed):
    draw, name, dtype = random.Random(seed), list(PACKED_FORMATS)[seed % 3], [F32, F16, BF16][seed // 3 % 3]
    n, k = draw.choice([3, 31, 70, 200]), 32 * draw.randint(1, 11)
    batch = draw.choice([(), (1,), (2, 3), (9,), (20,), (5, 9), (150,)])
    x = torch.randn(*batch, k + 3).to(routed_device, dtype)[..., draw.choice([slice(3, None), slice(k)])]
    check_matmul(x, pack(torch.randn(n, k, device=routed_device), name))


def t5s_shapes():
    """The CPU's float64 answers are slow, so it takes a Latin square: every pair of format, rows and matrix."""
    axes = PACKED_FORMATS, [1, 17, 513], [(32128, 384), (384, 1472), (1472, 3968)]
    for (i, name), (j, rows), (k, matrix) in itertools.product(*map(enumerate, axes)):
        yield pytest.param("cpu", name, rows, *matrix, marks=[pytest.mark.exhaustive] if (i + j + k) % 3 else [])
        yield "cuda", name, rows, *matrix


@pytest.mark.parametrize(("device", "name", "rows", "n", "k"), list(t5s_shapes()), indirect=["device"])
def test_t5s_shapes(device, name, rows, n, k):
    x = torch.randn(rows, k, device=device, dtype=BF16 if device == "cuda" else F32)
    takes_amx = isa.chosen().has_amx and rows >= amx_linear.FEWEST_ROWS
    check_matmul(x, pack(torch.randn(n, k, device=device), name), BF16 if takes_amx else F32)


@needs_gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_large_matmuls(seed):
    """Only these sizes have several tiles in a thread block, and several waves."""
    draw, name, dtype = random.Random(seed), list(PACKED_FORMATS)[seed % 3], [F16, BF16][seed % 2]
    weight = pack(torch.randn(draw.randint(2000, 12000), 32 * draw.randint(1, 140), device="cuda"), name)
    for low, high in [(1, 8), (9, 16), (17, 32), (33, 200), (201, 900)]:
        check_matmul(torch.empty(draw.randint(low, high), weight.shape[1], device="cuda", dtype=dtype), weight)


@needs_gpu
@pytest.mark.parametrize(("rows", "dtype"), [(3, BF16), (70, BF16), (3, F32), (300, F32)])
def test_offsets_pass_two_billion(rows, dtype):
    """In the weights and in the input."""
    period, stride = pack(torch.randn(1000, 4096, device="cuda"), "q8_0"), 2**31 // (rows - 1) // 8 * 8 + 8
    weight = PackedTensor.from_bytes(period.to_bytes().repeat(530, 1), "q8_0")
    x = torch.empty_strided((rows, 4096), (stride, 1), device="cuda", dtype=dtype).copy_(whole_codes(rows, 4096))
    wanted = (x.double() @ values_of(period).T).to(dtype).repeat(1, 530)
    assert_close(ops.quantized_linear(x, weight), wanted, max(rounding(dtype), 1e-5))


@needs_gpu
def test_a_matmul_may_have_two_billion_elements():
    x, weight = whole_codes(90, 64).to("cuda", BF16), pack(torch.randn(2**19, 64, device="cuda"), "q4_0")
    last = ops.quantized_linear(x.repeat(46, 1), weight)[-90:]
    assert_close(last, (x.double() @ values_of(weight).T).to(BF16), rounding(BF16))


def test_weights_are_expanded_a_slab_at_a_time(routed_device, monkeypatch):
    backend = backend_for(routed_device)
    monkeypatch.setattr(backend, "most_expanded", 1)
    monkeypatch.setattr(backend, "rows_for_blas", lambda format: 1, raising=False)
    weight = pack(torch.randn(300, 64, device=routed_device), "q4_0")
    check_matmul(torch.randn(5, 64, device=routed_device, dtype=F16), weight)


def test_empty_tensors_and_repeated_rows(routed_device):
    x, weight = torch.randn(3, 64, device=routed_device), pack(torch.randn(5, 64, device=routed_device), "q8_0")
    assert ops.quantized_linear(x[:0], weight).shape == (0, 5)
    assert ops.quantized_linear(x, pack(x[:0], "q4_0")).shape == (3, 0)
    assert ops.quantized_linear(x[:, :0], pack(x[:2, :0], "q4_0")).tolist() == [[0, 0]] * 3
    repeated = x[:1].bfloat16().expand(40, -1)
    assert torch.equal(ops.quantized_linear(repeated, weight), ops.quantized_linear(repeated.contiguous(), weight))


def test_calls_that_share_a_layout_keep_to_their_own_tensors(device):
    pairs = [
        (torch.randn(40, 256, device=device).half(), pack(torch.randn(99, 256).to(device), "q4_0")) for _ in range(16)
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ops.quantized_linear, *zip(*pairs, strict=True)))
    for got, (x, weight) in zip(results, pairs, strict=True):
        assert_close(got, (x.double() @ values_of(weight).T).half(), ROUNDED_INPUT)


def test_it_passes_for_a_tensor(device):
    weight = pack(torch.randn(5, 64), "q4_0")
    values, x, bias = weight.dequantize().to(device), torch.randn(3, 64, device=device), torch.randn(5, device=device)
    with torch.inference_mode():
        moved = weight.detach().to(device)
    for same in (moved, moved.clone(), copy.deepcopy(moved), moved.half().float(), moved.cpu().to(device), moved.data):
        assert (type(same), same.format) == (PackedTensor, "q4_0")
        assert torch.equal(same.dequantize(), values)
    assert moved.contiguous() is moved
    assert repr(weight.bfloat16().to("meta")) == "PackedTensor(q4_0, [5, 64], bfloat16, on meta)"
    assert_close(F.linear(x, moved, bias), F.linear(x, values, bias), ROUNDED_INPUT)
    with torch.autocast(device, BF16):
        assert_close(F.linear(x, moved, bias=bias), F.linear(x, values, bias), 2 * ROUNDED_INPUT)


@pytest.mark.parametrize(
    "name", ["add", "iadd", "sub", "isub", "mul", "imul", "truediv", "itruediv", "matmul", "pow", "eq", "ne", "lt"]
)
def test_arithmetic_says_what_to_do(name):
    packed = pentode.pack(dense := torch.ones(32, 32), "q8_0")
    for operands in ((packed, dense), (dense, packed), (packed, 2)):
        with pytest.raises(TypeError, match=r"call its dequantize\(\) first"):
            getattr(operator, name)(*operands)


@pytest.mark.parametrize(
    "read", [torch.from_dlpack, lambda x: x.numpy(), lambda x: x.tolist(), lambda x: x.apply_(abs)]
)
def test_its_elements_cannot_be_read(read):
    with pytest.raises(TypeError, match=r"call its dequantize\(\) first"):
        read(pack(torch.ones(32, 32), "q8_0"))


def _multiply_in_worker(_, layer, x, out):
    assert isinstance(layer.weight, torch.nn.Parameter)
    out.copy_(layer(x))


def test_a_layer_is_shared_with_another_process():
    layer, x, out = QuantizedLinear(512, 512, bias=False), torch.randn(3, 512), torch.zeros(3, 512)
    wanted = layer(x)
    assert not layer.weight.is_shared()
    assert layer.share_memory().weight.is_shared()
    torch.multiprocessing.spawn(_multiply_in_worker, (layer, x, out))
    assert torch.equal(out, wanted)
    assert torch.equal(layer(x), wanted)


def test_lora_trains_over_packed_weights_as_over_their_values(device):
    base = QuantizedLinear(64, 48, format="q8_0", device=device).requires_grad_(False)
    first, x = torch.nn.Linear(16, 64, device=device), torch.randn(200, 16, device=device)
    target, start = torch.randn(200, 48, device=device), torch.randn(4, 64, device=device)
    losses = []
    for frozen in (base, lambda x: F.linear(x, base.weight.dequantize(), base.bias)):
        before, down, up = copy.deepcopy(first), start.clone(), torch.zeros(48, 4, device=device)
        optimizer = torch.optim.SGD([*before.parameters(), down.requires_grad_(), up.requires_grad_()], lr=0.5)
        for _ in range(30):
            optimizer.zero_grad()
            (loss := F.mse_loss(frozen(hidden := before(x)) + hidden @ down.T @ up.T, target)).backward()
            optimizer.step()
            losses.append(loss.detach())
    assert losses[29] < 0.9 * losses[0]
    assert_close(torch.stack(losses[:30]), torch.stack(losses[30:]), 1e-3)


def test_second_derivatives(device):
    x, weight = torch.randn(3, 64, device=device, requires_grad=True), pack(torch.randn(5, 64, device=device), "q8_0")
    results = []
    for y in (ops.quantized_linear(x, weight), x @ weight.dequantize().T):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), x)
    assert_close(*results, 2 * ROUNDED_INPUT)


@every_format
def test_a_layer_is_saved_as_canonical_bytes(device, name):
    dense = torch.nn.Linear(64, 5, device=device)
    layer, x = QuantizedLinear.from_linear(dense, name), torch.randn(3, 64, device=device)
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    assert torch.equal(state["weight"], pack(dense.weight.cpu(), name).to_bytes())
    loaded, assigned, emptied = (QuantizedLinear(64, 5, format=name, device=at) for at in (device, "meta", "meta"))
    loaded.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    emptied.to_empty(device=device).load_state_dict(layer.state_dict(keep_vars=True))
    torch.save(layer, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    for same in (loaded, assigned, emptied, unpickled, copy.deepcopy(layer)):
        assert isinstance(same.to(device).weight, torch.nn.Parameter)
        assert not same.weight.requires_grad
        assert torch.equal(same(x), layer(x))
    loaded.reset_parameters()
    assert 0 < (loaded.weight.dequantize() - dense.weight).abs().mean() < 1 / 8


def test_version_1_of_the_stored_forms():
    stored = torch.load(Path(__file__).parents[1] / "data" / "packed-v1.pt")
    for name in ("q4_0", "q8_0", "int8"):
        layer = QuantizedLinear(64, 3, format=name)
        layer.load_state_dict(stored[name]["state"])
        for weight in (layer.weight, stored[name]["tensor"]):
            assert torch.equal(weight.dequantize(), stored[name]["values"])


def test_a_layer_refuses_other_weights_and_keeps_its_own():
    layer = QuantizedLinear(64, 5, bias=False)
    before, later = layer.weight.to_bytes(), layer.state_dict()
    later._metadata[""]["version"] = 2
    for state, words in [
        ({"weight": torch.randn(5, 64)}, "from_linear"),
        (QuantizedLinear(64, 5, bias=False, format="q8_0").state_dict(), r"\[5, 36\], not \[5, 68\]"),
        (later, "upgrade Pentode"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            layer.load_state_dict(state)
    assert torch.equal(layer.weight.to_bytes(), before)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
def test_it_compiles_whole(device, compiler):
    layer, loose = QuantizedLinear(64, 32, device=device), pack(torch.randn(7, 32, device=device), "int8")

    def network(x, weight):
        return F.linear(layer(x).relu(), weight) + weight.dequantize().sum()

    compiled = torch.compile(network, fullgraph=True, backend=compiler, dynamic=True)
    for rows in range(2, 12):
        x = torch.randn(rows, 64, device=device, requires_grad=True)
        got, wanted = ((y := f(x, loose), *torch.autograd.grad(y.sum(), (x, layer.bias))) for f in (compiled, network))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def test_opcheck_facts_and_cost(device):
    x, weight = torch.randn(2, 3, 64, device=device, requires_grad=True), pack(torch.randn(5, 64).to(device), "q4_0")
    report = torch.library.opcheck(torch.ops.pentode.quantized_linear.default, (x, weight._laid_out, "q4_0", 5))
    assert set(report.values()) == {"SUCCESS"}
    assert pentode.facts("quantized_linear", x, weight).shape == (2, 3, 5)
    cost = pentode.cost(ops.quantized_linear, x, pack(torch.empty(5, 64, device="meta"), "int8"))
    assert (cost.operations, cost.bytes) == (2 * 6 * 5 * 64, 4 * 6 * (64 + 5) + 5 * 72)


@needs_gpu
@pytest.mark.parametrize("rows", [1, 20, 300, 5000])
def test_it_can_be_captured_in_a_graph(rows):
    x, weight = torch.randn(rows, 256, device="cuda").half(), pack(torch.randn(200, 256, device="cuda"), "q4_0")
    ops.quantized_linear(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = ops.quantized_linear(x, weight)
    eager = ops.quantized_linear(x.normal_().clone(), weight)
    graph.replay()
    assert torch.equal(captured, eager)


W = torch.ones(4, 64)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: pack(W, "q5_k"), ValueError, "q4_0, q8_0 or int8"),
        (lambda: pack(W[:, :40], "q4_0"), ValueError, "whole blocks of 32"),
        (lambda: pack(W[0], "q4_0"), ValueError, "a matrix"),
        (lambda: pack(W.int(), "q4_0"), TypeError, "float32"),
        (lambda: pack(W, "q4_0", groups=2), ValueError, "are for 'int8'"),
        (lambda: pack(W, "int8", groups=16), ValueError, "multiples of 32"),
        (lambda: pack(pack(W, "q4_0"), "q8_0"), TypeError, "already packed"),
        (lambda: PackedTensor.from_bytes(W.byte(), "q4_0"), ValueError, "whole blocks of 18"),
        (lambda: PackedTensor.from_grouped(W.T.char(), W[0], 4), ValueError, "4 scales"),
        (lambda: ops.quantized_linear(W, W), TypeError, "PackedTensor"),
        (lambda: ops.quantized_linear(W[:, :32], pack(W, "q4_0")), ValueError, "64 columns"),
        (lambda: ops.quantized_linear(W.to("meta"), pack(W, "q4_0")), ValueError, "on cpu"),
        (lambda: pack(W, "q4_0").sum(), TypeError, "dequantize"),
        (lambda: pack(W, "q4_0").int(), TypeError, "dtype"),
        (lambda: pack(W, "q4_0").copy_(W), TypeError, "copy_"),
        (lambda: QuantizedLinear(40, 4), ValueError, "multiple of 32"),
    ],
)
def test_mistakes(mistake, error, words):
    with pytest.raises(error, match=words) as caught:
        mistake()
    assert isinstance(caught.value, pentode.PentodeError)
