"""A call that is replayed from a tape gives what the function itself would, and no other call is replayed."""

import copy
import threading
from contextlib import nullcontext

import pytest
import torch
from support.backends import TWIN
from support.tapes import note, replay_of
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import pentode
from pentode import ops
from pentode.backends import select
from pentode.backends.tape import active
from pentode.kernels import replays
from pentode.kernels.call import plans
from pentode.kernels.replays import replayed

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def joined(monkeypatch):
    """An operator on a CPU that records, with a list of the times that its function has run."""
    backend, runs = copy.copy(TWIN), []
    backend.record = replay_of
    monkeypatch.setattr(replays, "recorders", [backend])
    monkeypatch.setitem(select.backends, backend.device, backend)

    @replayed
    def join(a, b, *, first=0):
        runs.append(None)
        parts = a[first:].contiguous(), b
        if active.recording is None:
            return torch.cat(parts)
        out = a.new_empty(sum(map(len, parts)))
        for part, x in zip(out.split([len(x) for x in parts]), parts, strict=True):
            note(part, x)
        return out

    join.runs = runs
    yield join
    plans.clear()


def test_calls_of_one_layout_are_replayed_on_their_own_tensors(joined):
    whole = torch.arange(16.0)
    for _ in range(3):
        assert joined(whole[4:8], whole[4:8], first=1).tolist() == [5, 6, 7, 4, 5, 6, 7]
        assert joined(whole[:4], whole[:2]).tolist() == [0, 1, 2, 3, 0, 1]
    joined.runs.clear()
    assert joined(whole[:4], whole[12:] + 1, first=1).tolist() == [1, 2, 3, 13, 14, 15, 16]
    assert joined(whole[8:12], whole[4:6]).tolist() == [8, 9, 10, 11, 4, 5]
    assert not joined.runs


@pytest.mark.parametrize(
    ("change", "first", "context"),
    [
        (lambda x: x, 2, nullcontext),
        (lambda x: x, True, nullcontext),
        (lambda x: x.int(), 1, nullcontext),
        (lambda x: x.repeat(2)[::2], 1, nullcontext),
        (lambda x: x.repeat(2)[1:5], 1, nullcontext),
        (lambda x: x.requires_grad_(), 1, nullcontext),
        (torch._neg_view, 1, nullcontext),
        (lambda x: x, 1, lambda: FlopCounterMode(display=False)),
    ],
    ids=["option", "type", "dtype", "strides", "alignment", "gradient", "negated", "mode"],
)
def test_any_other_call_runs_the_function(joined, change, first, context):
    for _ in range(4):
        joined(torch.ones(4), torch.ones(4), first=1)
    joined.runs.clear()
    for _ in range(4):
        a, b = change(torch.randn(4) * 9), change(torch.randn(4) * 9).contiguous()
        with context():
            got = joined(a, b, first=first)
        assert joined.runs
        assert torch.equal(got, torch.cat([a[first:], b]))
        assert got.requires_grad == a.requires_grad


def calls(normal):
    """By name: a function, and a way to make its arguments."""

    def gradients(function):
        def run(*tensors):
            out = function(*(inputs := [x.detach().requires_grad_() for x in tensors]))
            return out, *torch.autograd.grad(out, inputs, out.detach())

        return run

    def attention():
        return *normal(3, 2, 70, 4, 32).transpose(2, 3), normal(32, 4)

    def product(rows):
        return ops.quantized_linear, lambda: (normal(rows, 2048), pentode.pack(normal(2048, 2048), "q4_0"))

    def codes():
        return ops.ggml_quantize(normal(5, 64), "Q8_1"), ops.ggml_quantize(normal(48, 64), "Q4_0"), "Q8_1", "Q4_0"

    return {
        "gemv": product(1),
        "gemm": product(200),
        "blas": product(8192),
        "attention": (ops.relative_attention, attention),
        "dropout": (lambda *given: ops.relative_attention(*given, dropout_p=0.3), attention),
        "mask": (
            lambda mask, *given: ops.relative_attention(*given, key_mask=mask),
            lambda: ((normal(2, 70) > 0).long(), *attention()),
        ),
        "formula": (ops.atan2, lambda: normal(2, 5, 64).unbind()),
        "sum": (ops.l1_loss, lambda: (*normal(2, 500, 64), "mean")),
        "attention's gradients": (gradients(ops.relative_attention), attention),
        "bias": (ops.relative_position_bias, lambda: (normal(32, 4), 70)),
        "norm": (ops.rms_norm, lambda: (normal(2, 5, 64), normal(64), 1e-6)),
        "norm's gradients": (
            gradients(lambda x, gain: ops.rms_norm(x, gain, 1e-6)),
            lambda: (normal(300, 64), normal(64)),
        ),
        "dequantize": (ops.dequantize, lambda: (*ops.quantize_grouped(normal(70, 48), 14), 48, 70, 14, 0)),
        "ggml_quantize": (ops.ggml_quantize, lambda: (normal(5, 64), "Q8_0")),
        "ggml_dequantize": (ops.ggml_dequantize, lambda: codes()[1::2]),
        "ggml_gemm": (ops.ggml_gemm, codes),
    }


CALLS = calls(lambda *shape: torch.randn(shape, device="cuda", dtype=torch.bfloat16))


@needs_gpu
@pytest.mark.parametrize("name", CALLS)
def test_an_operators_replay_has_the_bits_of_a_first_call(name):
    """Also on another stream, on a thread that has no context yet, and in a CUDA graph."""
    function, make = CALLS[name]

    def seeded(arguments):
        torch.manual_seed(0)
        return function(*arguments)

    cases, wanted = [make() for _ in range(7)], []
    for arguments in cases:
        plans.clear()
        wanted.append(seeded(arguments))
    got = [seeded(arguments) for arguments in cases[:4]]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        got.append(seeded(cases[4]))
    (thread := threading.Thread(target=lambda: got.append(seeded(cases[5])))).start()
    thread.join()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got.append(function(*cases[6]))
    torch.manual_seed(0)
    graph.replay()
    assert_close(got, wanted, rtol=0, atol=0)


@needs_gpu
def test_a_replayed_operator_still_follows_autocast_and_refuses_freed_memory():
    x, weight = CALLS["gemv"][1]()
    for dtype in [torch.bfloat16] * 4 + [torch.float16] * 4:
        with torch.autocast("cuda", dtype):
            assert ops.quantized_linear(x, weight).dtype == dtype
    for _ in range(4):
        ops.quantized_linear(x, weight)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        ops.quantized_linear(x, weight)
