"""pentode.optim: its rules, and its manners as a torch optimizer."""

import copy
import io
import pickle
import re
from itertools import product
from pathlib import Path

import pytest
import torch
from support import optimizers
from support.backends import BACKENDS
from support.marks import needs_gpu
from support.optimizers import SHAPES, drawn
from torch.nn import Parameter
from torch.testing import assert_close

import pentode
from pentode import optim
from pentode.backends.cpu import isa
from pentode.kernels import call

CASES = optimizers.CASES | {
    "Adafactor": ("Adafactor", {"relative_step": False, "beta1": 0.5, "scale_parameter": False}, None)
}
STORED = Path(__file__).parents[1] / "data" / "optimizer-state-v1.pt"

OTHER_ISAS = set(isa.ISAS) - {next(one.name for one in isa.runnable() if one.name in BACKENDS)}

every_case = pytest.mark.parametrize("case", CASES)


def sweep(cases, variants, is_usual):
    """Each pair compiles kernels of its own, so only the usual ones run without --exhaustive."""
    return [
        pytest.param(
            case, variant, marks=() if is_usual(case, variant) else pytest.mark.exhaustive, id=f"{case}-{variant}"
        )
        for case, variant in product(cases, variants)
    ]


def on_every_backend(cases, on_every_isa):
    pairs = sweep(cases, [*BACKENDS, "twin"], lambda case, name: name not in OTHER_ISAS or case in on_every_isa)
    return pytest.mark.parametrize(("case", "routed_device"), pairs, indirect=["routed_device"])


def in_dtypes(cases, *dtypes):
    pairs = sweep(
        cases, dtypes, lambda case, dtype: dtype != torch.float16 or case in ("Adamax", "AdagradDA", "Adafactor")
    )
    return pytest.mark.parametrize(("case", "dtype"), pairs)


def start(case, device="cpu", dtype=torch.float32, shapes=SHAPES, **changes):
    name, settings, _ = CASES[case]
    params = list(map(Parameter, drawn(0, device, dtype, shapes)))
    return params, getattr(optim, name)(params, **{"lr": 0.1, **settings, **changes})


def train(optimizer, seeds):
    params = optimizer.param_groups[0]["params"]
    for seed in seeds:
        for param, grad in zip(
            params, drawn(seed, params[0].device, params[0].dtype, [p.shape for p in params]), strict=True
        ):
            param.grad = grad
        optimizer.step()
    return params


def assert_same(got, wanted):
    assert_close(got, wanted, rtol=0, atol=0)


def test_every_class_has_a_case():
    assert {name for name, _, _ in CASES.values()} == set(optim.__all__) - {"AdamW"}  # an Adam with a setting


@on_every_backend(optimizers.CASES, on_every_isa=["Ftrl-power", "Adamax"])
def test_the_rule(routed_device, case):
    _, settings, rule = CASES[case]
    params, optimizer = start(case, routed_device, weight_decay=0.05)
    weights, states = drawn(0, dtype=torch.float64), [{} for _ in params]
    for step in range(1, 6):
        for index, grad in enumerate(drawn(step, dtype=torch.float64)):
            is_missing = (step + index) % 4 == 0
            laid_out = grad.T.contiguous().T if grad.dim() == 2 and step > 3 else grad
            params[index].grad = None if is_missing else laid_out.to(params[index])
            if not is_missing:
                weights[index] = rule(weights[index], grad + 0.05 * weights[index], states[index], 0.1, **settings)
        optimizer.step()
    assert_close([param.cpu().double() for param in params], weights, rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize(
    ("name", "settings", "theirs"),
    [
        ("GradientDescent", {}, torch.optim.SGD),
        ("Adagrad", {"initial_accumulator_value": 0.0}, torch.optim.Adagrad),
        ("Adadelta", {}, torch.optim.Adadelta),
        ("Adamax", {}, torch.optim.Adamax),
    ],
)
def test_pytorchs_namesakes_agree_under_a_schedule(device, name, settings, theirs):
    results = []
    for kind in (getattr(optim, name), theirs):
        optimizer = kind(map(Parameter, drawn(0, device, shapes=SHAPES[:3])), lr=0.1, weight_decay=0.1, **settings)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        for seed in range(1, 9):
            params = train(optimizer, [seed])
            schedule.step()
        results.append(params)
    assert_close(*results)


ADAFACTORS = {
    "defaults": {},
    "warmup": {"warmup_init": True, "weight_decay": 0.3, "beta1": 0.9},
    "T5": {"lr": 0.02, "relative_step": False, "scale_parameter": False, "clip_threshold": 0.8, "decay_rate": -0.5},
}


@on_every_backend(ADAFACTORS, on_every_isa=["warmup"])
def test_adafactor_is_transformers(routed_device, case):
    from transformers.optimization import Adafactor

    settings, shapes = ADAFACTORS[case], [(70, 300), (5,), (), (2, 3, 17), (1, 9), (9, 1)]
    before = drawn(0, routed_device, shapes=shapes)
    theirs, ours = (kind([Parameter(x.clone()) for x in before], **settings) for kind in (Adafactor, optim.Adafactor))
    assert_close(train(ours, [1, 2, 3]), train(theirs, [1, 2, 3]), rtol=1e-6, atol=1e-7)
    ours.load_state_dict(theirs.state_dict())
    got, wanted = train(ours, [4]), train(theirs, [4])
    assert_close(got, wanted, rtol=1e-6, atol=1e-7)
    assert_close(
        got[0] - before[0], wanted[0] - before[0], rtol=0, atol=0.1 * (wanted[0] - before[0]).abs().max().item()
    )


@in_dtypes(CASES, torch.float16, torch.bfloat16)
def test_half_parameters_follow_float32_ones_through_a_reload(device, case, dtype):
    """At this lr, most single updates are too small for the parameter to hold."""
    wide = train(start(case, device, lr=1e-4)[1], range(1, 41))
    params, first = start(case, device, dtype, lr=1e-4)
    train(first, range(1, 21))
    torch.save(first.state_dict(), file := io.BytesIO())
    second = getattr(optim, CASES[case][0])(params)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    train(second, range(21, 41))
    assert {x.dtype for state in second.state.values() for x in state.values()} <= {torch.float32, torch.int32}
    assert_close([param + second.state[param]["remainder"] for param in params], wide, rtol=1e-6, atol=1e-7)


def test_a_half_parameter_that_is_set_from_outside_forgets_its_remainder():
    (param,), optimizer = start("GradientDescent", dtype=torch.bfloat16, shapes=[(50,)])
    train(optimizer, [1])
    param.data.zero_()
    param.grad.zero_()
    optimizer.step()
    assert not param.any()


WARM = [case for case in CASES if not case.endswith("-cold")]
EDITS = [
    lambda x: x.fill_(5),
    lambda x: x.clamp_(-0.25, 0.25),
    lambda x: x.copy_(drawn(9, shapes=[x.shape])[0]),
    lambda x: x.mul_(x > 0),
]


@in_dtypes(optim.__all__, torch.float32, torch.float16, torch.bfloat16)
def test_weights_that_are_set_between_steps_stay_without_a_gradient(device, case, dtype):
    (param,) = map(Parameter, drawn(0, device, dtype, [(300,)]))
    no_momentum = {"betas": (0, 0.9)} if case.startswith("Adam") else {}
    optimizer = getattr(optim, case)([param], weight_decay=0.0, **no_momentum)
    for seed, edit in enumerate(EDITS, 1):
        train(optimizer, [seed])
        wanted, param.grad = edit(param.data).clone(), torch.zeros_like(param)
        optimizer.step()
        assert_same(param.detach(), wanted)


@pytest.mark.parametrize("case", [case for case in WARM if case in optimizers.CASES])
def test_the_rule_goes_on_from_weights_that_are_set_between_steps(device, case):
    _, settings, rule = CASES[case]
    (param,), optimizer = start(case, device, shapes=[(300,)])
    (weight,), state = drawn(0, dtype=torch.float64, shapes=[(300,)]), {}
    for step in range(1, 17):
        if step % 4 == 0:
            edit = EDITS[::-1][step // 4 - 1]
            edit(param.data)
            optimizers.follow_edit(rule, weight.clone(), edit(weight), state, 0.1, **settings)
        weight = rule(weight, *drawn(step, dtype=torch.float64, shapes=[(300,)]), state, 0.1, **settings)
        assert_close(train(optimizer, [step])[0].cpu().double(), weight, rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize("name", ["Ftrl", "AdagradDA"])
def test_past_penalties_do_not_fall_on_weights_that_are_loaded(name):
    """Even where the accumulator is next to 0, and the penalties alone decide the solution."""
    (param,), optimizer = start(name, shapes=[(300,)], initial_accumulator_value=0.0)
    for grad in drawn(1, shapes=[(300,)] * 30):
        param.grad = grad * (torch.arange(300) % 2)
        optimizer.step()
    loaded, optimizer.param_groups[0]["lr"] = EDITS[2](param.data).clone(), 0.0
    param.grad.zero_()
    optimizer.step()
    assert_close(param.detach(), loaded)
    optimizer.param_groups[0]["lr"] = 0.01
    assert train(optimizer, [2])[0].abs().max() < 2 * loaded.abs().max()


@every_case
def test_stored_state_of_version_1(case):
    stored = torch.load(STORED)[case]
    params = list(map(Parameter, stored["params"]))
    optimizer = getattr(optim, CASES[case][0])(params)
    optimizer.load_state_dict(stored["state"])
    unbroken = train(start(case, dtype=torch.bfloat16, shapes=[(2, 3), (2,)])[1], [1, 2, 3])
    assert_same(train(optimizer, [3]), unbroken)


def test_other_state_is_refused_whole():
    (_, ours), (_, other), (_, smaller) = start("Adagrad"), start("Ftrl"), start("Adagrad", shapes=[(2,)] * 6)
    for optimizer in (ours, other, smaller):
        train(optimizer, [1])
    before, newer = copy.deepcopy(ours.state_dict()), copy.deepcopy(ours.state_dict())
    newer["param_groups"][0]["state_version"] = 2
    foreign = torch.optim.Adagrad(ours.param_groups[0]["params"]).state_dict()
    for state, words in [
        (other.state_dict(), "Ftrl"),
        (smaller.state_dict(), "must be"),
        (newer, "version 2"),
        (foreign, "library"),
    ]:
        with pytest.raises(pentode.PentodeError, match=words):
            ours.load_state_dict(state)
    assert_same(ours.state_dict()["state"], before["state"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_goes_its_own_way(duplicate):
    _, optimizer = start("Adamax")
    train(optimizer, [1])
    other = duplicate(optimizer)
    assert_same([x.clone() for x in train(other, [2])], train(optimizer, [2]))


def test_moved_parameters_and_replaced_state_are_noticed(device):
    params, optimizer = start("Adagrad")
    train(optimizer, [1])
    for param in params:
        param.grad, param.data = None, param.data.to(device, copy=True)
    train(optimizer, [2])
    optimizer.state[params[0]]["accum"] = optimizer.state[params[0]]["accum"].T.contiguous().T
    assert_close(train(optimizer, [3]), train(start("Adagrad", device)[1], [1, 2, 3]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: stored["state"][0].pop("v"),
        lambda stored: stored["state"][0].update(v=None),
        lambda stored: stored["state"][0].update(var=torch.ones(33, 70)),
        lambda stored: stored["state"].update({"0": stored["state"].pop(0)}),
        lambda stored: stored["param_groups"][0].pop("eps"),
    ],
)
def test_damaged_state_is_refused(damage):
    _, optimizer = start("Adamax")
    train(optimizer, [1])
    damage(stored := copy.deepcopy(optimizer.state_dict()))
    with pytest.raises(pentode.PentodeError, match="Adamax"):
        optimizer.load_state_dict(stored)


def test_a_new_view_at_the_same_address_and_gradients_that_are_not_in_memory():
    base = torch.zeros(8)
    optimizer = optim.GradientDescent([param := Parameter(base[::2])], lr=1)
    param.grad = torch.ones(4)
    optimizer.step()
    param.data = base.zero_()[:4]
    optimizer.step()
    param.grad = torch.full([4], 2j).conj().imag
    optimizer.step()
    param.grad = None
    param.sgn().sum().backward()
    optimizer.step()
    assert base.tolist() == [1, 1, 1, 1, 0, 0, 0, 0]


def test_a_schedule_may_round_below_zero():
    _, optimizer = start("Adagrad")
    optimizer.param_groups[0]["lr"] = -2.2e-20  # as LinearLR leaves it
    assert_same(train(optimizer, [1]), start("Adagrad")[0])


def test_groups_and_a_closure(device):
    a, b, c = (Parameter(torch.ones(3, device=device)) for _ in range(3))
    optimizer = optim.GradientDescent(
        [{"params": [a]}, {"params": [b], "lr": torch.tensor([0.5], device=device)}], 0.25
    )
    optimizer.add_param_group({"params": c, "weight_decay": 1})

    def closure():
        (loss := (a + b + c).sum()).backward()
        return loss

    assert optimizer.step(closure).item() == 9
    assert [x[0].item() for x in (a, b, c)] == [0.75, 0.5, 0.5]


@pytest.mark.parametrize("case", ["Adagrad", "Adadelta", "RMSProp-centered", "Ftrl"])
def test_a_group_is_one_launch(monkeypatch, case):
    from pentode.backends.cpu.threads import Standalone

    launches, run = [], Standalone.run
    monkeypatch.setattr(Standalone, "run", lambda *arguments: launches.append(1) or run(*arguments))
    _, optimizer = start(case)
    train(optimizer, [1])
    monkeypatch.setattr(call.Call, "__init__", lambda *_: pytest.fail("the step was planned again"))
    optimizer.param_groups[0]["lr"] = 1
    train(optimizer, [2])
    assert len(launches) == 2


@pytest.mark.parametrize("case", ["Adamax", "AdagradDA", "Adafactor"])
def test_grad_scaler(device, case):
    params, optimizer = start(case, device, torch.float16)
    scaler = torch.amp.GradScaler(device, init_scale=64)
    for seed in (None, 1, None, 2):
        grads = drawn(seed, device) if seed else [torch.inf] * len(params)
        optimizer.zero_grad()
        scaler.scale(sum((param.float() * grad).sum() for param, grad in zip(params, grads, strict=True))).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 16
    assert_same(params, train(start(case, device, torch.float16)[1], [1, 2]))


@pytest.mark.parametrize("case", ["Adagrad", "Ftrl", "Ftrl-cold"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_sparse_gradients_touch_only_their_rows(device, case, dtype):
    ((table,), sparse), ((whole,), dense) = (start(case, device, dtype, [(9, 20)], weight_decay=0.1) for _ in range(2))
    before, ids = table.detach().clone(), torch.tensor([7, 2, 7], device=device)
    for param, optimizer in ((table, sparse), (whole, dense)):
        for _ in range(2):
            optimizer.zero_grad()
            torch.nn.functional.embedding(ids, param, sparse=param is table).sum().backward()
            optimizer.step()
    wanted = before.index_copy(0, ids[:2], whole.detach()[ids[:2]])
    assert_same(table.detach(), wanted)
    table.grad = torch.zeros_like(table).to_sparse(1)
    sparse.step()
    assert_same(table.detach(), wanted)


def test_a_refused_step_changes_nothing():
    good, bad = Parameter(torch.ones(3)), Parameter(torch.ones(3))
    optimizer = optim.Adadelta([{"params": [good]}, {"params": [bad]}])
    good.grad, bad.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(TypeError, match="dense gradients"):
        optimizer.step()
    bad.data, bad.grad = bad.data.double(), None
    bad.grad = torch.ones(3).double()
    with pytest.raises(TypeError, match="float64"):
        optimizer.step()
    bad.grad, optimizer.param_groups[1]["rho"] = None, 2
    with pytest.raises(ValueError, match="rho must be"):
        optimizer.step()
    assert good.tolist() == [1, 1, 1]
    assert not optimizer.state


@pytest.mark.parametrize(
    ("name", "settings", "error"),
    [
        ("Adagrad", {"lr": -1}, ValueError),
        ("Adagrad", {"lr": "0.1"}, TypeError),
        ("Adagrad", {"lr": True}, TypeError),
        ("Adagrad", {"lr": torch.ones(2)}, TypeError),
        ("Adadelta", {"eps": 1e-50}, ValueError),
        ("Adamax", {"betas": (1.0, 0.9)}, ValueError),
        ("Adamax", {"betas": 0.9}, TypeError),
        ("RMSProp", {"centered": 1}, TypeError),
        ("Ftrl", {"lr_power": 0.5}, ValueError),
        ("Ftrl", {"l1": float("nan")}, ValueError),
        ("Adafactor", {"lr": 0.1}, ValueError),
        ("Adafactor", {"relative_step": False}, ValueError),
    ],
)
def test_bad_settings(name, settings, error):
    with pytest.raises(error, match=name):
        getattr(optim, name)([Parameter(torch.ones(1))], **settings)


@pytest.mark.parametrize("case", [case for case in CASES if not re.search("Sign|Descent|SGD", case)])
def test_a_long_run_stays_finite(case):
    """Under gradients that are steady, absent, tiny, huge or stop, with the least epsilon and accumulator."""
    defaults = start(case)[1].defaults
    least = {name: 1e-37 for name in ("eps", "initial_accumulator_value") if isinstance(defaults.get(name), float)}
    (param,), optimizer = start(
        case, shapes=[(6, 8)], **least | dict.fromkeys({"l1", "l2", "l2_shrinkage"} & {*defaults}, 0)
    )
    param.grad = torch.tensor([0.3, 0, 1e-30, 1e-42, -3e38, 1])[:, None] * torch.linspace(0.5, 1, 8)
    for step in range(3000):
        param.grad[5] *= step < 10
        optimizer.step()
    assert all(x.isfinite().all() for x in (param, *optimizer.state[param].values()))


@pytest.mark.parametrize("name", ["Ftrl", "AdagradDA"])
def test_a_warm_start_keeps_the_weights_under_any_schedule(name):
    (before,) = drawn(0, shapes=[(200,)])
    optimizer = getattr(optim, name)([param := Parameter(before.clone())])
    for lr in [0.0, 1e-5, 1e-3, 1e-2, 1e-4]:
        optimizer.param_groups[0]["lr"] = lr
        train(optimizer, [1])
        assert (param - before).abs().max() < 0.02
    trained, optimizer.param_groups[0]["lr"], param.grad = param.detach().clone(), 0.0, torch.zeros(200)
    optimizer.step()
    assert_close(param.detach(), trained)
    assert (trained - before).abs().max() > 0.003


@every_case
def test_the_step_that_makes_the_state_for_a_checkpoint_does_not_count(case):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    params, optimizer = start(case)
    get_optimizer_state_dict(torch.nn.ParameterList(params), optimizer)
    assert_same(train(optimizer, [1, 2]), train(start(case)[1], [1, 2]))


@needs_gpu
@every_case
def test_cuda_graph(case):
    rates = [0.1, 0.05, 0.2, 0.01]
    (params, optimizer), (wanted, eager) = start(case, "cuda", lr=torch.tensor(0.1, device="cuda")), start(case, "cuda")
    train(optimizer, [1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for seed, lr in enumerate(rates[1:], 2):
        optimizer.param_groups[0]["lr"].fill_(lr)
        torch._foreach_copy_([param.grad for param in params], drawn(seed, "cuda"))
        graph.replay()
    for seed, eager.param_groups[0]["lr"] in enumerate(rates, 1):
        train(eager, [seed])
    assert_same(params, wanted)


@needs_gpu
@pytest.mark.parametrize("case", ["Adadelta", "Ftrl", "Adafactor"])
def test_no_temporary_the_size_of_a_parameter(case):
    (param,), optimizer = start(case, "cuda", torch.bfloat16, [(2048, 2048)])
    train(optimizer, [1])
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < param.nbytes / 4
