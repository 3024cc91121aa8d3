"""RMSNorm, against its twin and through PyTorch's machinery."""

import pytest
import torch
from support.rig import assert_close, rounding
from torch.utils.flop_counter import FlopCounterMode

import pentode
from pentode import ops
from pentode.backends.twin import layers
from pentode.ir.plan import Norm

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16

# From a maker of random tensors to the arguments.
CASES = [
    lambda new: (new(3, 5, 70), new(70), 1e-6, F32),
    lambda new: (new(33), new(33), 0.5, F32),
    lambda new: (new(40, 6).T, new(80)[::2], 1e-6, F32),
    lambda new: (new(1, 40).expand(3, 40), new(40), 1e-6, BF16),
    lambda new: (new(4, 64).half() * 1000, new(64).bfloat16(), 1e-6, F16),
]
every_case = pytest.mark.parametrize("index", range(len(CASES)))


def arguments_of(index, device):
    random = torch.Generator().manual_seed(index)
    arguments = CASES[index](lambda *shape: torch.randn(shape, generator=random).to(device))
    return [x.detach().requires_grad_() if isinstance(x, torch.Tensor) else x for x in arguments]


@every_case
def test_value_and_gradients_match_the_twin_in_float64(device, index):
    x, weight, eps, dtype = arguments_of(index, device)
    got = torch.ops.pentode.rms_norm(x, weight, eps, dtype)
    wanted = layers.rms_norm(x.double(), Norm(weight.double(), eps)).to(dtype)
    assert_close(got, wanted, rounding(got.dtype))
    grad_output = torch.randn_like(got)
    for ours, exact in zip(*(torch.autograd.grad(y, (x, weight), grad_output) for y in (got, wanted)), strict=True):
        assert_close(ours, exact, rounding(ours.dtype))


@every_case
def test_opcheck(device, index):
    assert set(torch.library.opcheck(torch.ops.pentode.rms_norm, arguments_of(index, device)).values()) == {"SUCCESS"}


def test_the_flop_counter_sees_the_cost():
    with FlopCounterMode(display=False) as counter:
        torch.ops.pentode.rms_norm(*arguments_of(0, "cpu"))
    assert counter.get_total_flops() == 3 * 5 * (4 * 70 + 5)


def test_rms_norm_is_pytorchs_and_compiles_whole(device):
    x, weight = torch.randn(5, 48, device=device), torch.randn(48, device=device)
    compiled = torch.compile(lambda x: ops.rms_norm(x, weight, 1e-6), fullgraph=True, backend="aot_eager", dynamic=True)
    assert_close(compiled(x), torch.nn.functional.rms_norm(x, [48], weight, 1e-6), 1e-5)
    assert ops.rms_norm(x[:0], weight, 1e-6, out_dtype=F16).shape == (0, 48)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((torch.ones(2, 4), torch.ones(3), 0.1), ValueError),
        ((torch.ones(()), torch.ones(()), 0.1), ValueError),
        ((torch.ones(2, 4), torch.ones(4), -1.0), ValueError),
        ((torch.ones(2, 4), torch.ones(4, device="meta"), 0.1), ValueError),
        ((torch.ones(2, 4, dtype=torch.int32), torch.ones(4), 0.1), TypeError),
        (([1.0], torch.ones(1), 0.1), TypeError),
    ],
)
def test_rms_norm_refuses(arguments, error):
    with pytest.raises(error, match="rms_norm") as caught:
        ops.rms_norm(*arguments)
    assert isinstance(caught.value, pentode.PentodeError)
