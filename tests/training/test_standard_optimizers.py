"""Adam, AdamW and SGD beside torch.optim's, in float64."""

import copy
import inspect

import pytest
import torch
from support.optimizers import drawn

from pentode import optim

CASES = [
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "betas": (0.0, 0.5), "weight_decay": 0.3, "amsgrad": True, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.25, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.3, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.4, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
]
every_case = pytest.mark.parametrize(("name", "settings"), CASES)


def parameters(device="cpu", dtype=torch.float32):
    return [x.requires_grad_() for x in drawn(0, device, dtype)]


def train(optimizer, seeds):
    (group,) = optimizer.param_groups
    for seed in seeds:
        for param, grad in zip(group["params"], drawn(seed), strict=True):
            param.grad = grad.to(param)
        optimizer.step()
    return torch.cat([param.detach().flatten().cpu().double() for param in group["params"]])


def assert_same_travel(got, wanted):
    start = torch.cat([x.flatten() for x in drawn(0)])
    assert (got - wanted).norm() < 2e-4 * (wanted - start).norm()


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_the_arguments_and_defaults_are_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(library, name)).parameters.values() for library in (optim, torch.optim))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]
    with pytest.raises(ValueError, match="no derivative"):
        getattr(optim, name)(parameters(), differentiable=True)


@every_case
def test_the_steps_are_pytorchs(device, name, settings):
    got = train(getattr(optim, name)(parameters(device), fused=True, **settings), range(1, 9))
    assert_same_travel(got, train(getattr(torch.optim, name)(parameters(dtype=torch.float64), **settings), range(1, 9)))


@every_case
@pytest.mark.parametrize("libraries", [(torch.optim, optim), (optim, torch.optim)], ids=["from", "to"])
def test_a_run_moves_between_the_libraries(device, name, settings, libraries):
    params = parameters(device)
    first, second = getattr(libraries[0], name)(params, **settings), getattr(libraries[1], name)(params)
    train(first, range(1, 4))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    if libraries[1] is torch.optim:
        second.param_groups[0]["foreach"] = True  # a GPU's default, which is stricter about the state
    wanted = train(getattr(torch.optim, name)(parameters(dtype=torch.float64), **settings), range(1, 7))
    assert_same_travel(train(second, range(4, 7)), wanted)


def test_the_state_of_another_rule_is_refused():
    for ours, theirs in (
        (optim.Adam, torch.optim.RAdam),
        (optim.AdamW, torch.optim.SGD),
        (optim.SGD, torch.optim.RMSprop),
    ):
        with pytest.raises(ValueError, match="another library"):
            ours(parameters()).load_state_dict(theirs(parameters()).state_dict())


def test_a_beta_that_float32_would_round_to_1_is_refused():
    with pytest.raises(ValueError, match="below 1, in float32"):
        optim.Adam(parameters(), betas=(0.9, 1 - 1e-9))


def test_a_schedule_may_cycle_the_momentum():
    def run(library, name, dtype):
        optimizer = getattr(library, name)(parameters(dtype=dtype))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        return [(train(optimizer, [seed]), schedule.step())[0] for seed in range(1, 8)][-1]

    for name in ("AdamW", "SGD"):
        assert_same_travel(run(optim, name, torch.float32), run(torch.optim, name, torch.float64))


def test_sgd_takes_sparse_gradients_where_that_changes_nothing():
    weight = torch.ones(3, 2, requires_grad=True)
    weight.grad = torch.tensor([[0.0, 0], [1, 2], [0, 0]]).to_sparse(1)
    optim.SGD([weight], lr=0.5).step()
    assert weight.tolist() == [[1, 1], [0.5, 0], [1, 1]]
    with pytest.raises(TypeError, match="no momentum"):
        optim.SGD([weight], momentum=0.9).step()
