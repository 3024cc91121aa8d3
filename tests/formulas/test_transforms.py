"""torch.func's transforms of kernels and of the operators made from them, against those of plain PyTorch."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn import functional

import pentode
from pentode import math as pm
from pentode import ops

LABELS = torch.tensor([1, -100, 4])


@pentode.kernel
def mixed(x, w, gain):
    y = pm.sin(x * w) * gain - pm.mean(x * x, axis=1) * pm.index(x, 0)
    return y, pm.mean(y * y, per=0), pm.sum(y * x), pm.max(y, axis=1)


def plain_mixed(x, w, gain):
    y = (x * w).sin() * gain - (x * x).mean(1, keepdim=True) * torch.arange(3)[:, None]
    return y, (y * y).mean(1), (y * x).sum(), y.amax(1, keepdim=True)


def both(function):
    return [lambda x, w, library=library: function(library, x, w) for library in (ops, functional)]


PAIRS = {
    "kernel": (lambda x, w: mixed(x, w, 0.5), lambda x, w: plain_mixed(x, w, 0.5)),
    "atan2": (lambda x, w: ops.atan2(x, w.expand_as(x)), torch.atan2),
    "softmax": both(lambda library, x, w: library.softmax(x * w, 0)),
    "layer_norm": (
        lambda x, w: ops.layer_norm(x, [5], w),
        lambda x, w: functional.rms_norm(x - x.mean(1, True), [5], w, 1e-5),
    ),
    "rms_norm": (lambda x, w: ops.rms_norm(x, w, 0.1), lambda x, w: functional.rms_norm(x, [5], w, 0.1)),
    "cross_entropy": both(lambda library, x, w: library.cross_entropy(x * w, LABELS)),
}


def scalar(function):
    return lambda x, w: sum(y.sin().sum() for y in torch.utils._pytree.tree_leaves(function(x, w)))


TRANSFORMS = {
    "grad": lambda f, x, w: func.grad(scalar(f), (0, 1))(x[0], w[0]),
    "vmap": lambda f, x, w: func.vmap(f, (1, None))(x.transpose(0, 1), w[0]),
    "vmap of vmap": lambda f, x, w: func.vmap(func.vmap(f, (None, 0)), (0, None))(x, w),
    "jvp": lambda f, x, w: func.jvp(f, (x[0], w[0]), (x[1], w[1])),
    "gradients of each sample": lambda f, x, w: func.vmap(func.grad(scalar(f), 1), (0, None))(x, w[0]),
    "hessian": lambda f, x, w: func.hessian(scalar(f), 1)(x[0], w[0]),
    "jacfwd twice": lambda f, x, w: func.jacfwd(func.jacfwd(scalar(f), 1), 1)(x[0], w[0]),
    "vjp": lambda f, x, w: func.vjp(scalar(f), x[0], w[0])[1](x[0, 0, 0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("case", PAIRS)
def test_it_gives_what_plain_pytorch_does(case, transform):
    torch.manual_seed(0)
    (ours, plain), x, w = PAIRS[case], torch.randn(4, 3, 5), torch.randn(2, 5)
    got, wanted = TRANSFORMS[transform](ours, x, w), TRANSFORMS[transform](plain, x.double(), w.double())
    torch.testing.assert_close(got, wanted, rtol=2e-4, atol=2e-4, check_dtype=False)


def test_labels_may_be_batched():
    x, labels = torch.randn(3, 5), torch.tensor([1, 0, 4])
    got = func.vmap(func.grad(ops.cross_entropy))(x, labels)
    torch.testing.assert_close(got, x.softmax(1) - functional.one_hot(labels, 5))
    with pytest.raises(ValueError, match="a label must be"):
        func.vmap(ops.cross_entropy)(x, labels + 1)


def test_dual_tensors_lists_and_results_that_are_integers():
    square, (x, tangent) = pentode.kernel(lambda x: (x * x, x > 0)), torch.randn(2, 6)
    with forward_ad.dual_level():
        (first, second), signs = square([forward_ad.make_dual(x, tangent), x])
        torch.testing.assert_close(forward_ad.unpack_dual(first).tangent, 2 * x * tangent)
        assert forward_ad.unpack_dual(second).tangent is None
    assert torch.equal(signs[0], x > 0)


def test_a_kernel_that_overwrites_is_refused():
    with pytest.raises(ValueError, match="overwrites its arguments"):
        func.vmap(pentode.kernel(lambda x: x + 1, inplace="x"))(torch.ones(2, 3))


def test_a_transform_inside_a_compiled_graph_is_refused():
    gradient = torch.compile(func.grad(lambda x: ops.atan(x).sum()), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError):
        gradient(torch.ones(3))
