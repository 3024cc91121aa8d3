import pytest
import torch

from pentode.backends.cpu import isa, maths
from pentode.backends.cpu.jit import kernel
from pentode.backends.cpu.threads import Schedule

every_isa = pytest.mark.parametrize("target", isa.runnable(), ids=lambda target: target.name)


def apply(function, x, target, *settings, lanes=8):
    @kernel
    def elementwise(chunk, x, out, name, lanes):
        (out + lanes * chunk.index).store(getattr(maths, name)((x + lanes * chunk.index).load(lanes), *settings))

    out = torch.empty_like(x)
    task = elementwise.task(len(x) // lanes, x=x, out=out, name=function.__name__, lanes=lanes)
    Schedule([task], target, threads=1).run()
    return out


@every_isa
def test_exp(target):
    x = torch.linspace(-87, 88.3, 80000)
    torch.testing.assert_close(apply(maths.exp, x, target), x.double().exp().float(), rtol=2.4e-7, atol=0)
    edges = torch.tensor([-torch.inf, -1e30, -88, 0, 89, 1e30, torch.inf, torch.nan])
    wanted = torch.tensor([0, 0, 0, 1, *[torch.inf] * 3, torch.nan])
    torch.testing.assert_close(apply(maths.exp, edges, target), wanted, rtol=0, atol=0, equal_nan=True)


@every_isa
def test_exp_of_negative(target):
    x = torch.linspace(-80, 0, 80000)
    got, wanted = apply(maths.exp_of_negative, x, target, -80.0), x.double().exp()
    assert ((got - wanted).abs() <= wanted * (2 - x) * 2.0**-23).all()
    edges = torch.tensor([-torch.inf, -1e30, -1e9, -200, -80.1, -0.0, 0, torch.nan])
    wanted = torch.tensor([0, 0, 0, 0, 0, 1, 1, torch.nan])
    got = apply(maths.exp_of_negative, edges, target, -80.0)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@every_isa
@pytest.mark.parametrize("lanes", [8, 32])
def test_rough_exp(target, lanes):
    x = torch.cat([torch.linspace(-87, 0, 80000), -torch.logspace(-12, 0, 3200)])
    got, wanted = apply(maths.rough_exp, x, target, lanes=lanes), x.double().exp()
    assert ((got - wanted).abs() <= wanted * (2 - x) * 2.0**-23).all()
    edges = torch.tensor([-torch.inf, -1e30, -88, 0, 89, 1e30, torch.inf, torch.nan]).repeat(4)
    wanted = torch.tensor([0, 0, 0, 1, *[torch.inf] * 3, torch.nan]).repeat(4)
    torch.testing.assert_close(
        apply(maths.rough_exp, edges, target, lanes=lanes), wanted, rtol=0, atol=0, equal_nan=True
    )


@every_isa
def test_log(target):
    x = torch.cat([torch.logspace(-37, 38, 40000), 1 + torch.arange(-400, 400) * 2.0**-23])
    torch.testing.assert_close(apply(maths.log, x, target), x.double().log().float(), rtol=4e-7, atol=0)
