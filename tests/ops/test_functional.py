"""The operators that stand in for torch.nn.functional's, against those in float64."""

import math
from functools import partial

import pytest
import torch
from support.rig import assert_close, rounding
from torch.nn import functional

import pentode
from pentode import ops


def normal(*shape):
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


LABELS = torch.tensor([[3, -100, 0], [39, 7, -100]])
CASES = {
    "softmax": ("softmax", [normal(5, 40)], {"dim": -1}),
    "softmax across": ("softmax", [normal(2, 40, 3)], {"dim": 1}),
    "log_softmax": ("log_softmax", [normal(5, 40) + 100], {"dim": 1}),
    "layer_norm": ("layer_norm", [normal(5, 40) + 30, [40], normal(40), normal(1, 40)[0]], {}),
    "layer_norm of two axes": ("layer_norm", [normal(2, 5, 8), (5, 8), None, normal(5, 8)], {"eps": 0.5}),
    "labels": ("cross_entropy", [normal(6, 40), LABELS.flatten()], {}),
    "bytes": ("cross_entropy", [normal(2, 200), torch.tensor([156, 3], dtype=torch.uint8)], {}),
    "one label": ("cross_entropy", [normal(40), torch.tensor(4)], {"reduction": "none"}),
    "smoothed": ("cross_entropy", [normal(2, 40, 3), LABELS], {"label_smoothing": 0.2, "reduction": "none"}),
    "weighted": (
        "cross_entropy",
        [normal(6, 40), LABELS.flatten().clamp(min=0)],
        {"weight": normal(40).abs(), "ignore_index": 0, "label_smoothing": 0.1},
    ),
    "probabilities": (
        "cross_entropy",
        [normal(2, 40, 3), normal(2, 3, 40).softmax(-1).mT],
        {"weight": normal(40).abs(), "label_smoothing": 0.1},
    ),
}


def outcome(function, case, device, dtype, rounded_to=torch.float32):
    """Its result, and the gradients of its positional floats."""

    def moved(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.to(rounded_to).to(device, dtype, copy=True) if x.is_floating_point() else x.to(device)

    arguments, keywords = [*map(moved, CASES[case][1])], {name: moved(x) for name, x in CASES[case][2].items()}
    floats = [x.requires_grad_() for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()]
    result = function(*arguments, **keywords)
    return [result, *torch.autograd.grad(result, floats, normal(*result.shape).to(rounded_to).to(result))]


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(routed_device, case):
    ours = outcome(getattr(ops, name := CASES[case][0]), case, routed_device, torch.float32)
    for got, wanted in zip(ours, outcome(getattr(functional, name), case, "cpu", torch.float64), strict=True):
        assert_close(got.cpu(), wanted.float(), 1e-5)


@pytest.mark.parametrize("case", ["softmax", "log_softmax", "layer_norm", "labels"])
def test_bfloat16_is_rounded_once(device, case):
    ours = outcome(getattr(ops, name := CASES[case][0]), case, device, torch.bfloat16, torch.bfloat16)
    exact = outcome(getattr(functional, name), case, "cpu", torch.float64, torch.bfloat16)
    for got, wanted in zip(ours, exact, strict=True):
        assert_close(got.cpu(), wanted.bfloat16(), rounding(torch.bfloat16))


@pytest.mark.parametrize(
    "case", ["softmax across", "log_softmax", "layer_norm of two axes", "weighted", "probabilities"]
)
def test_they_compile_whole(device, case):
    function = getattr(ops, CASES[case][0])
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(outcome(one, case, device, torch.float32) for one in (compiled, function)))


@pytest.mark.parametrize("case", ["softmax", "log_softmax", "layer_norm", "labels"])
def test_autocast_gives_pytorchs_dtype(device, case):
    with torch.autocast(device, torch.bfloat16):
        results = [outcome(getattr(x, CASES[case][0]), case, device, torch.bfloat16)[0] for x in (ops, functional)]
    assert results[0].dtype == results[1].dtype


@pytest.mark.parametrize(
    "formula",
    [
        lambda f, x, gain: f.softmax(x * gain, -1) * x,
        lambda f, x, gain: f.log_softmax(x + gain, 0) * gain,
        lambda f, x, gain: f.softmax(f.layer_norm(x * x, [40], gain, gain, 0.1), 1),
        lambda f, x, gain: x + f.rms_norm(x, *([gain] if f is ops else [[40], gain]), 0.1),
    ],
)
def test_a_formula_may_call_them(device, formula):
    def outcome(function, device, dtype):
        inputs = [x.to(device, dtype).requires_grad_() for x in (normal(5, 40), normal(40) / 3)]
        return [result := function(*inputs), *torch.autograd.grad(result, inputs, normal(40, 5).T.to(result))]

    ours = outcome(pentode.kernel(lambda x, gain: formula(ops, x, gain)), device, torch.float32)
    for got, wanted in zip(ours, outcome(partial(formula, functional), "cpu", torch.float64), strict=True):
        assert_close(got.cpu(), wanted.float(), 1e-5)


def test_results_are_contiguous_whatever_the_input():
    x, labels = normal(2, 3, 4, 5).transpose(1, 3), torch.zeros(2, 4, 3, dtype=torch.int64)
    ours, theirs = (
        [f.softmax(x, 1), f.log_softmax(x, -1), f.layer_norm(x, [3]), f.cross_entropy(x, labels, reduction="none")]
        for f in (ops, functional)
    )
    torch.testing.assert_close(ours, theirs, check_stride=True)


def test_masked_logits_and_rows_that_are_ignored():
    logits = torch.tensor([[0, -math.inf, 1], [math.nan] * 3], requires_grad=True)
    (loss := ops.cross_entropy(logits, torch.tensor([2, -100]))).backward()
    share = 1 / (1 + math.e)
    torch.testing.assert_close(
        (loss.item(), logits.grad),
        (-math.log(1 - share), torch.tensor([[share, 0, -share], [0] * 3])),
        atol=1e-6,
        rtol=0,
    )
    assert ops.cross_entropy(logits, torch.tensor([-100, -100])).isnan()


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (3, 1)], ids=str)
def test_empty_and_single_rows(shape):
    x = torch.ones(shape, dtype=torch.float16)
    torch.testing.assert_close(ops.softmax(x, -1, dtype=torch.float32), functional.softmax(x, -1, dtype=torch.float32))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ops.softmax(x, 2), "no dim 2"),
        (lambda x: ops.log_softmax(x.long(), 0), "log_softmax: input"),
        (lambda x: ops.layer_norm(x, [2]), "does not end with"),
        (lambda x: ops.layer_norm(x, [3], x), "weight must have the shape"),
        (pentode.kernel(lambda x: ops.layer_norm(x, [2, 3])), "flatten the others"),
        (pentode.kernel(lambda x: ops.cross_entropy(x, x)), "write it with pentode.math"),
        (lambda x: ops.cross_entropy(x, torch.tensor([0, 3])), "from 0 to 2, or -100"),
        (lambda x: ops.cross_entropy(x, torch.tensor([0])), "target must have the shape"),
        (lambda x: ops.cross_entropy(x[:, :0], x[:, :0]), "one class or more"),
        (lambda x: ops.cross_entropy(x, x, ignore_index=2**40), "ignore_index must fit"),
        (lambda x: ops.cross_entropy(x, x, reduction="max"), "reduction must be"),
        (lambda x: ops.cross_entropy(x, x, label_smoothing=2), "from 0 to 1"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(pentode.PentodeError, match=words):
        call(torch.ones(2, 3))
