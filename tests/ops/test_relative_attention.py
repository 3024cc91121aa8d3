"""Relative positions and attention, against dense float64 PyTorch with transformers' buckets."""

import pytest
import torch
from support.backends import TWIN
from support.marks import needs_compiler, needs_gpu
from support.rig import assert_close, rounding
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.t5.modeling_t5 import T5Attention

import pentode
from pentode import ops
from pentode.backends.select import backends

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def dense_bias(table, queries, keys, bidirectional, max_distance=128, offset=0):
    relative = torch.arange(keys) - torch.arange(offset, offset + queries)[:, None]
    buckets = T5Attention._relative_position_bucket(relative, bidirectional, len(table), max_distance)
    return table[buckets.to(table.device)].permute(2, 0, 1)[None]


def dense_attention(q, k, v, table, causal=False, key_mask=None, query_offset=0, scale=1.0, max_distance=128, kept=1):
    scores, (queries, keys) = scale * q @ k.mT, (q.shape[2], k.shape[2])
    if table is not None:
        scores = scores + dense_bias(table, queries, keys, not causal, max_distance, query_offset)
    seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(query_offset if causal else keys)
    seen = seen if key_mask is None else seen & key_mask.bool()[:, None, None]
    return (scores.masked_fill(~seen, -1e300).softmax(-1) * seen * kept) @ v


def inputs_for(device, dtype, batch, heads, queries, keys, size, buckets=32):
    torch.manual_seed(queries + keys)
    q = (torch.randn(batch, queries, heads, size) * 2 / size**0.5).transpose(1, 2)
    k, v = torch.randn(2, batch, heads, keys + 3, size)[..., 3:, :]
    tensors = [x.to(device, dtype) for x in (q, k, v)] + [
        torch.randn(buckets, heads, device=device) if buckets else None
    ]
    return [x if x is None else x.requires_grad_() for x in tensors]


def compare(got, inputs, **settings):
    exact = [x if x is None else x.detach().double().requires_grad_() for x in inputs]
    wanted, grad_output = dense_attention(*exact, **settings), torch.randn_like(got)
    ours = got, *torch.autograd.grad(got, [x for x in inputs if x is not None], grad_output)
    answers = wanted, *torch.autograd.grad(wanted, [x for x in exact if x is not None], grad_output.double())
    for result, answer in zip(ours, answers, strict=True):
        assert_close(result, answer.to(result.dtype), 3 * rounding(got.dtype))  # of the weights, the result and its own


CASES = {
    "encoder": (F32, (2, 2, 330, 330, 64), {}),
    "decoder": (F32, (1, 2, 300, 300, 16), {"causal": True}),
    "cross": (BF16, (3, 2, 70, 200, 64, 0), {"key_mask": True, "scale": 0.5}),
    "cached": (F16, (2, 3, 1, 333, 24), {"causal": True, "query_offset": 332}),
    "chunk": (BF16, (3, 1, 100, 257, 64), {"causal": True, "query_offset": 157, "key_mask": True}),
    "few, masked": (F32, (3, 2, 3, 215, 64), {"causal": True, "query_offset": 190, "key_mask": True}),
    "one, across": (BF16, (3, 2, 1, 181, 64, 0), {"key_mask": True, "scale": 0.5}),
    "keys far behind": (F32, (1, 2, 260, 70, 5, 8), {"query_offset": 30, "max_distance": 20}),
    "keys far ahead": (F16, (1, 1, 3, 460, 128, 16), {"max_distance": 40}),
    "more queries": (F32, (1, 1, 290, 33, 128), {"causal": True}),
    "long reach": (F32, (3, 1, 130, 129, 16, 64), {"max_distance": 10**9, "key_mask": True}),
}


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(routed_device, case):
    dtype, shape, settings = CASES[case]
    inputs = inputs_for(routed_device, dtype, *shape)
    if settings.get("key_mask"):
        mask = (torch.rand(shape[0], shape[3]) > 0.3).long()
        mask[0], mask[1, :170] = 0, 0
        settings = settings | {"key_mask": mask.to(routed_device)}
    got = ops.relative_attention(*inputs, **settings)
    assert got.transpose(1, 2).is_contiguous()
    assert "key_mask" not in settings or not got[0].any()
    compare(got, inputs, **settings)


@pytest.mark.parametrize("causal", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_dropout_is_the_same_in_both_passes(routed_device, causal):
    q, k, v, table = inputs = inputs_for(routed_device, F32, 2, 1, 270, 100, 100)

    def attended(q, v):
        torch.manual_seed(1)
        return ops.relative_attention(q, k, v, table, causal=causal, dropout_p=0.25)

    is_kept = attended(0 * q, torch.eye(100, device=routed_device).expand_as(v)) != 0
    compare(attended(q, v), inputs, causal=causal, kept=is_kept.double() / 0.75)
    dropped = 1 - is_kept[:, 0, 100:].double()
    neighbours = [(dropped * dropped.roll(1, axis)).mean() for axis in range(3)]
    assert abs(dropped.mean() - 0.25) < 0.01
    assert all(abs(both - 0.25**2) < 0.008 for both in neighbours)
    assert not ops.relative_attention(q, k, v, None, dropout_p=1).any()


@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.parametrize("extreme", ["scores", "bias"])
def test_gradients_when_a_logsumexp_has_no_room_for_the_sum(monkeypatch, twin, extreme):
    if twin:
        monkeypatch.setitem(backends, TWIN.device, TWIN)
    q, k, v, table = (x.detach().clone() for x in inputs_for("cpu", F32, 1, 2, 140, 9, 16))
    # Scores that tie, and that float32 holds exactly.
    q[..., :8], k[..., 8:] = 0, 0
    table.fill_(-1e9 if extreme == "bias" else 0)
    if extreme == "scores":
        q[..., 0], k[..., 0] = 2.0**27, torch.arange(9) % 2
    inputs = [x.requires_grad_() for x in (q, k, v, table)]
    compare(ops.relative_attention(*inputs), inputs)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("hider", ["key_mask", pytest.param("causal", marks=pytest.mark.sweep)])
def test_a_key_that_no_query_sees_may_hold_anything(routed_device, hider, queries):
    inputs = inputs_for(routed_device, F32, 2, 2, queries, 70, 16)
    is_seen = torch.arange(70, device=routed_device).expand(2, -1) < queries + 5
    settings = {"key_mask": is_seen} if hider == "key_mask" else {"causal": True, "query_offset": 5}
    q, k, v, table = inputs
    spoilt = (x + torch.where(is_seen, 0, bad)[:, None, :, None] for x, bad in ((k, torch.inf), (v, torch.nan)))
    compare(ops.relative_attention(q, *spoilt, table, **settings), inputs, **settings)


def test_a_key_that_takes_all_the_weight_leaves_the_scores_no_gradient():
    q, k, v, table = inputs_for("cpu", F32, 1, 2, 9, 9, 16)
    out = ops.relative_attention(1e4 * q, 1e4 * k, v, table)
    grad_v, *others = torch.autograd.grad(out, (v, q, k, table), grad_output := torch.randn_like(out))
    assert_close(grad_v, torch.eye(9)[(q @ k.mT).argmax(-1)].mT @ grad_output, rounding(F32))
    assert not any(x.any() for x in others)


def test_one_tensor_as_all_three_then_three(routed_device):
    q, k, v = (torch.randn(1, 2, 9, 16, device=routed_device, requires_grad=True) for _ in range(3))
    ops.relative_attention(q, q, q, None).sum().backward()
    compare(ops.relative_attention(q, k, v, None), [q, k, v, None])


def test_a_second_derivative_is_refused_and_not_dropped():
    q = torch.randn(1, 1, 4, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.relative_attention(q, q, q, None).sum() + q.exp().sum(), q, create_graph=True)
    with pytest.raises(ValueError, match="no second derivative"):
        gradient.sum().backward()


def test_the_gradients_are_the_same_every_time(device):
    inputs = inputs_for(device, BF16, 4, 3, 700, 700, 64)
    first, *others = (torch.autograd.grad(ops.relative_attention(*inputs).square().sum(), inputs) for _ in range(3))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4, 8), (1, 2, 0, 4, 8), (1, 2, 3, 0, 8)], ids=str)
def test_nothing_to_attend_to(device, shape):
    inputs = inputs_for(device, F32, *shape)
    out = ops.relative_attention(*inputs)
    assert out.shape == inputs[0].shape
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


@needs_gpu
def test_memory_is_linear_and_offsets_pass_two_billion():
    frame = torch.randn(2**31 + 2**22, dtype=BF16, device="cuda") * 0.3
    q = frame.as_strided((2, 1, 2**14, 64), (2**31, 0, 64, 1)).requires_grad_()
    table = torch.randn(32, 1, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    far, near = (
        torch.autograd.grad(ops.relative_attention(x, x, x, table).sum(), (x, table)) for x in (q, q.contiguous())
    )
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**26
    assert all(map(torch.equal, far, near))
    bias = ops.relative_position_bias(table.detach().half(), 2**16 + 5, 2**15)
    assert torch.equal(bias[..., -9:, :], dense_bias(table.detach().half(), 9, 2**15, False, offset=2**16 - 4))


def test_pytorchs_machinery(device):
    inputs = inputs_for(device, F32, 2, 2, 9, 11, 16)
    mask = torch.zeros(2, 11, device=device)
    for operator, arguments in [
        (torch.ops.pentode.relative_attention, (*inputs, mask, None, True, False, 128, 2, 0.5, 0.0)),
        (torch.ops.pentode.relative_position_bias, (inputs[3], 5, 7, 128, True, 1)),
        (torch.ops.pentode.relative_position_bucket, (torch.arange(-9, 9, device=device),)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}

    def model(q, k, v, table):
        return ops.relative_attention(q, k, v, table, causal=True) + 0 * ops.relative_position_bias(
            table, q.shape[2], 1
        )

    compare(torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)(*inputs), inputs, causal=True)
    with FlopCounterMode(display=False) as counter:
        ops.relative_attention(*inputs).sum().backward()
    assert counter.get_total_flops() == 7 * 2 * (2 * 2 * 9 * 11 * 16)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"k": torch.ones(1, 2, 4, 9)}, ValueError),
        ({"v": torch.ones(1, 2, 5, 8)}, ValueError),
        ({"q": torch.ones(2, 3, 8)}, ValueError),
        ({"v": torch.ones(1, 2, 4, 8).half()}, TypeError),
        (dict.fromkeys("qkv", torch.ones(1, 2, 4, 129)), ValueError),
        ({"bias_table": torch.ones(32, 3)}, ValueError),
        ({"bias_table": torch.ones(3, 2)}, ValueError),
        ({"key_mask": torch.ones(1, 4)}, TypeError),
        ({"key_mask": torch.ones(4).bool()}, ValueError),
        ({"query_offset": -1}, ValueError),
        ({"query_offset": 2**31}, ValueError),
        ({"scale": 2e-38}, ValueError),
        ({"scale": 0}, ValueError),
        ({"dropout_p": 1.5}, ValueError),
        ({"causal": 1}, TypeError),
    ],
)
def test_refusals(change, error):
    arguments = dict.fromkeys("kv", torch.ones(1, 2, 4, 8)) | {"q": torch.ones(1, 2, 3, 8), "bias_table": None}
    with pytest.raises(error, match="relative_attention"):
        ops.relative_attention(**arguments | change)


@pytest.mark.parametrize(("queries", "keys", "offset"), [(300, 420, 0), (1, 50, 49), (33, 1, 500), (0, 4, 0)])
def test_the_dense_bias_and_its_gradient(routed_device, queries, keys, offset):
    module = pentode.nn.RelativePositionBias(3, is_bidirectional=True, device=routed_device)
    got, wanted = module(queries, keys, offset), dense_bias(module.weight, queries, keys, True, offset=offset)
    assert torch.equal(got, wanted)
    grad_output = torch.randint_like(got, 4).requires_grad_()
    ours, theirs = (torch.autograd.grad(y, module.weight, grad_output, create_graph=True)[0] for y in (got, wanted))
    assert torch.equal(ours, theirs)
    assert torch.equal(torch.autograd.grad(ours, grad_output, module.weight)[0], wanted)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
def test_lengths_as_tensors_compile_once(compiler):
    def biases(table, n, m):
        return [ops.relative_position_bias(table, *lengths, query_offset=2) for lengths in ((n,), (n, m), (4, m))]

    table, compiled = torch.randn(32, 3, requires_grad=True), torch.compile(biases, fullgraph=True, backend=compiler)
    for index, (n, m) in enumerate([(5, 7), (40, 1), (0, 3)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = compiled(table, torch.tensor([n]), torch.tensor(m, dtype=torch.int32))
        wanted = [dense_bias(table, *lengths, False, offset=2) for lengths in ((n, n), (n, m), (4, m))]
        assert all(map(torch.equal, got, wanted))
        assert torch.equal(*(torch.autograd.grad(sum(y.sum() for y in ys), table)[0] for ys in (got, wanted)))
    with pytest.raises(RuntimeError, match=">= 0"):
        compiled(table, torch.tensor([-1]), torch.tensor(1, dtype=torch.int32))


class Layer(torch.nn.Module):
    def __init__(self, function, offset=0):
        super().__init__()
        self.function, self.offset, self.table = function, offset, torch.nn.Parameter(torch.randn(32, 2))

    def forward(self, q, k):
        return self.function(q, k, self.table, self.offset)


def attention_of(q, k, table, offset):
    return ops.relative_attention(q, k, k, table, key_mask=k[:, 0, :, 0] > 0, query_offset=offset)


def bias_of(q, k, table, offset):
    return ops.relative_position_bias(table, q.shape[2], k.shape[2], query_offset=offset)


def of_lengths(*lengths):
    return tuple(torch.randn(2, 2, length, 16) for length in lengths)


def exported(layer, strict):
    lengths = [{2: torch.export.Dim(name)} for name in ("queries", "keys")]
    return torch.export.export(layer, of_lengths(5, 7), dynamic_shapes=lengths, strict=strict).module()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("function", [attention_of, bias_of])
def test_export_with_unbounded_lengths(function, strict):
    program = exported(layer := Layer(function), strict)
    for inputs in (of_lengths(3, 300), of_lengths(40, 2)):
        assert torch.equal(program(*inputs), layer(*inputs))


@pytest.mark.parametrize("function", [bias_of, attention_of])
def test_an_exported_program_checks_its_positions_as_it_runs(function):
    program = exported(layer := Layer(function, 2**30 - 20), strict=False)
    assert torch.equal(program(*(inputs := of_lengths(10, 10))), layer(*inputs))
    with pytest.raises(ValueError, match=r"2\^30 in all"):
        program(*of_lengths(10, 11))


def test_the_other_layout_lengths_as_tensors_and_the_farthest_positions():
    table = torch.randn(3, 32, requires_grad=True)
    bias = ops.relative_position_bias(table.view(32, 3), torch.tensor([40]), column_major=True)
    wanted = dense_bias(table.T, 40, 40, False)
    assert torch.equal(bias, wanted)
    assert torch.equal(*(torch.autograd.grad(y.sum(), table)[0] for y in (bias, wanted)))
    assert ops.relative_position_bucket(torch.tensor([-(2**63), 2**63 - 1]), is_bidirectional=True).tolist() == [15, 31]
