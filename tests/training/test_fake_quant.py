"""pentode.nn.FakeQuant. Its rounding is the operators', which the golden cases pin."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pentode
from pentode import ops
from pentode.nn import FakeQuant


def test_a_fixed_range_rounds_as_the_operator_does(device):
    x, module = torch.randn(50, device=device) * 2, FakeQuant(4, range="fixed", min=-1, max=3, device=device)
    assert torch.equal(module(x), ops.fake_quant_with_min_max_vars(x, -1.0, 3.0, 4))
    assert len(module(x * 9).unique()) <= 16
    assert not list(module.parameters())


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_learnt_ranges_get_the_operators_gradients(device, axis):
    x = torch.randn(5, 5, 5, device=device, requires_grad=True)
    module = FakeQuant(range="learnt", min=-torch.rand(5), max=1, channels=5, axis=axis, narrow_range=True).to(device)
    inputs, grad_output = (x, module.min, module.max), torch.randn_like(x)
    wanted = ops.fake_quant_with_min_max_vars_per_channel(x.movedim(axis, -1), *inputs[1:], 8, True).movedim(-1, axis)
    got = module(x)
    assert torch.equal(got, wanted)
    assert_close(torch.autograd.grad(got, inputs, grad_output), torch.autograd.grad(wanted, inputs, grad_output))


def test_a_range_is_learnt_and_may_cross_on_the_way():
    x, module = torch.linspace(-2, 3, 500), FakeQuant(range="learnt", min=-0.1, max=0.1)
    module.min.data.fill_(0.2)
    optimizer = pentode.optim.Adamax(module.parameters(), lr=0.1)
    for _ in range(300):
        optimizer.zero_grad()
        (loss := (module(x) - x).square().mean()).backward()
        optimizer.step()
    assert loss < 1e-3


def test_a_moving_average_follows_the_training_batches(device):
    module = FakeQuant(channels=3, axis=0, momentum=0.25, device=device)
    first = torch.tensor([[-1.0, 2], [1, 4], [torch.nan, 1]], device=device, requires_grad=True)
    y = module(first)
    assert (module.min.tolist(), module.max.tolist()) == ([-1, 0, -6], [2, 4, 6])
    module(torch.tensor([[-5.0, 6], [-4, 0], [-2, 1]], device=device))
    module(torch.ones(3, 0, device=device))
    module.eval()(first * 100)
    assert (module.min.tolist(), module.max.tolist()) == ([-2, -1, -2], [3, 3, 1])
    y[1].sum().backward()
    assert first.grad[1].tolist() == [1, 1]

    reloaded = FakeQuant(channels=3, axis=0, momentum=0.25, device=device)
    reloaded.load_state_dict(module.state_dict())
    assert_close(reloaded(first), module.train()(first), equal_nan=True)


def test_a_learnt_range_of_zero_grows_again():
    module = FakeQuant(range="learnt", min=0)
    module.calibrate(torch.zeros(3))
    module(torch.ones(3)).sum().backward()
    assert module.max.grad == 3


def test_checkpointing_does_not_move_the_range_twice():
    module, x, weight = FakeQuant(4, momentum=0.5), torch.randn(30) * 5, torch.ones(30, requires_grad=True)
    module(torch.randn(30))
    y = checkpoint(lambda x: module(x) * weight, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(weight.grad, y)


def test_a_dead_input_stays_finite():
    module = FakeQuant(momentum=0.5)
    module(torch.randn(9))
    assert not any(module(torch.zeros(9)).any() for _ in range(200))


def test_a_half_model_keeps_a_float32_range(device):
    module, x = FakeQuant(range="learnt").to(device, torch.bfloat16), torch.randn(40, device=device).bfloat16()
    module.calibrate(x)
    assert_close((module.min.data, module.max.data), (x.min().float(), x.max().float()))
    assert torch.equal(module(x), module(x.float()).bfloat16())


def test_compiles_whole(device):
    x, ours, eager = (
        torch.randn(6, 4, device=device),
        FakeQuant(channels=4).to(device),
        FakeQuant(channels=4).to(device),
    )
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert all(torch.equal(compiled(x * scale), eager(x * scale)) for scale in (1, 2))
    assert_close(ours.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    "settings",
    [
        {"num_bits": 1},
        {"num_bits": 8.0},
        {"range": "learned"},
        {"min": 7},
        {"max": torch.inf},
        {"momentum": 0},
        {"channels": 0},
        {"channels": 3, "min": -torch.ones(2)},
        {"channels": 4},
        {"channels": 3, "axis": 2},
    ],
    ids=str,
)
def test_refusals(settings):
    with pytest.raises(pentode.PentodeError, match="FakeQuant"):
        FakeQuant(**settings)(torch.ones(2, 3))
