"""The formula operators under opcheck, torch.compile and autograd, and on what the golden cases lack."""

import inspect
import random

import pytest
import torch
from support.golden import arguments_of, arrays_of, cases_of
from support.layouts import scrambled
from support.marks import needs_compiler
from torch.testing import assert_close

import pentode
from pentode import ops
from pentode.ops.operator import COMPOSITES

# The others have files of their own.
OTHERS = "bucket", "quantize", "grouped", "bmm", "softmax", "_norm", "cross_entropy"
ELEMENTWISE = [name for name in COMPOSITES if not name.endswith(OTHERS)]
every_operator = pytest.mark.parametrize("name", ELEMENTWISE)


def arguments(name, device, key="float32"):
    """Those of a golden case, by keyword."""
    cases = [case for case in cases_of(name) if "outputs" in case]
    case = next((case for case in cases if case["key"] in (key, f"{key}_3", f"{key}_mean")), cases[0])
    inputs = arrays_of(case, device)[0]
    return arguments_of(case, inputs | {name: inputs[name][0] for name in case.get("stepped", [])})


def mapped(function, given):
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, given)


def assert_same(got, wanted):
    assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_every_operator_is_registered():
    without_tensors = ["ggml_gemm_cost", "ggml_gemm_facts"]
    assert [name for name in ops.__all__ if not hasattr(torch.ops.pentode, name)] == without_tensors


@every_operator
def test_opcheck(device, name):
    given = mapped(lambda x: x.nan_to_num(0.5, 2, -2), arguments(name, device))
    domain = {"asin": torch.sigmoid, "asin_grad": torch.sigmoid, "acosh": lambda x: 2 + x.sigmoid()}
    if not name.startswith("fake_quant"):
        given = mapped(domain.get(name, lambda x: x.masked_fill(x == 0, 1).clamp(-9, 9).to(x.dtype)), given)
    if not COMPOSITES[name]._schema.is_mutable:
        given = mapped(lambda x: x.requires_grad_(x.is_floating_point()), given)
    assert set(torch.library.opcheck(COMPOSITES[name], (), given).values()) == {"SUCCESS"}


@every_operator
def test_compiles_whole(device, name):
    function, ours, eager = getattr(ops, name), arguments(name, device), arguments(name, device)
    assert_same(torch.compile(function, fullgraph=True, backend="aot_eager")(**ours), function(**eager))
    assert_same(*([x for x in given.values() if isinstance(x, torch.Tensor)] for given in (ours, eager)))


@needs_compiler
def test_a_compiled_step_takes_numbers_and_runs_in_place(device):
    def train(var, accum, grad, lr):
        return ops.apply_adagrad(var, accum, lr, ops.atan(grad) * 2)[0].sum()

    compiled, ours = torch.compile(train, fullgraph=True), list(torch.rand(3, 40, device=device).half().unbind())
    ours, eager = [x.clone() for x in ours], [x.clone() for x in ours]
    for index, lr in enumerate([0.1, 0.2, 0.3, 0.4]):
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            compiled(*ours, lr)
        train(*eager, lr)
    assert_same(ours, eager)


@every_operator
def test_strides_and_bfloat16(device, name):
    function, draw = getattr(ops, name), random.Random(0)
    assert_close(
        function(**mapped(lambda x: scrambled(x, draw), arguments(name, device))),
        function(**arguments(name, device)),
        equal_nan=True,
    )
    if not name.startswith("fake_quant"):
        narrow = mapped(lambda x: x.bfloat16() if x.is_floating_point() else x, arguments(name, device))
        wide = function(**mapped(lambda x: x.float() if x.is_floating_point() else x.clone(), narrow))
        assert_same(function(**narrow), mapped(lambda x: x.bfloat16() if x.is_floating_point() else x, wide))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)], ids=str)
@pytest.mark.parametrize("name", [name for name in ELEMENTWISE if "per_channel" not in name and "diag" not in name])
def test_empty_and_0d_tensors(name, shape):
    given = mapped(lambda x: x if x.shape == (1,) else x.new_ones(shape), arguments(name, "cpu"))
    results = getattr(ops, name)(**given)
    assert (results[0] if isinstance(results, tuple) else results).shape == (() if name == "l1_loss" else shape)


@pytest.mark.parametrize("name", [name for name in COMPOSITES if name.startswith("apply") or "vars" in name])
def test_scalars_may_be_numbers_or_0d(device, name):
    function = getattr(ops, name)
    wanted = mapped(torch.flatten, function(**arguments(name, device)))
    for convert in (torch.Tensor.item, torch.squeeze, lambda x: x.squeeze().cpu()):
        given = mapped(lambda x, convert=convert: convert(x) if x.shape == (1,) else x, arguments(name, device))
        assert_same(mapped(torch.flatten, function(**given)), wanted)


@pytest.mark.parametrize(
    "function",
    [
        lambda h, x: ops.minimum_ad(h, x, 2 * x),
        lambda h, x: ops.minimum_ad(h, x, x),
        lambda h, x: ops.atan_grad(h * x, x * x),
        lambda h, x: ops.fake_quant_with_min_max_args(x, -0.3, 1.1),
        lambda h, x: 2 * ops.fake_quant_with_min_max_vars(2 * x, -1, 0.7, 5),
    ],
)
def test_inside_a_formula_an_operator_is_the_same(function):
    h, x = torch.randn(2, 500)
    assert_same(pentode.kernel(function)(h, x), function(h, x))
    with pytest.raises(ValueError, match="min must be below max"):
        pentode.kernel(lambda x: ops.fake_quant_with_min_max_args(x, 3, -3))(x)


def test_values_are_checked_at_every_call():
    given = arguments("apply_adadelta", "cpu")
    ops.apply_adadelta(**given)
    before = given["var"].clone()
    with pytest.raises(ValueError, match="epsilon must be above 0"):
        ops.apply_adadelta(**given | {"epsilon": float("nan")})
    for wrong in ({"epsilon": True}, {"lr": "0.1"}, {"lr": None}, {"grad": [given["grad"]]}, {"grad": 1.0}):
        with pytest.raises(TypeError, match="apply_adadelta"):
            ops.apply_adadelta(**given | wrong)
    assert_same(given["var"], before)
    assert inspect.signature(ops.apply_adadelta).parameters["var"].annotation is torch.Tensor


PYTORCHS = {
    "atan": (ops.atan, torch.atan),
    "asin": (ops.asin, torch.asin),
    "acosh": (lambda x: ops.acosh(x + 1), lambda x: torch.acosh(x + 1)),
    "inv": (ops.inv, torch.reciprocal),
    "atan2": (lambda x, y: ops.atan2(x, y), lambda x, y: torch.atan2(x, y)),
    "minimum": (lambda x, y: ops.minimum(x, y[0]), lambda x, y: torch.minimum(x, y[0])),
    "select": (lambda x, y: ops.select(x[0] > 0.5, x, y), lambda x, y: torch.where(x[0] > 0.5, x, y)),
    "l1_loss": (lambda x, y: ops.l1_loss(x, y, "mean"), lambda x, y: (x - y).abs().mean()),
    "addn": (lambda x, y: ops.addn([x, y] * 20), lambda x, y: 20 * (x + y)),
    "product": (lambda x, y: ops.eltwise([x, y, x], 0), lambda x, y: x * y * x),
    "weighted": (lambda x, y: ops.eltwise([x, y] * 20, 1, [2, -0.5] * 20), lambda x, y: 40 * x - 10 * y),
    "maximum": (lambda x, y: ops.eltwise([x, y], 2), lambda x, y: torch.maximum(x, y)),
    "asin_grad": (lambda x, y: ops.asin_grad(x, y), lambda x, y: y / (1 - x * x).sqrt()),
    "diag_part": (lambda x: ops.matrix_diag_part(x), lambda x: x.diagonal()),
    "set_diag": (lambda x, y: ops.matrix_set_diag(x, y[:, 0]), lambda x, y: x.diagonal_scatter(y[:, 0])),
}


@pytest.mark.parametrize("name", PYTORCHS)
def test_gradients_are_pytorchs(device, name):
    ours, theirs = PYTORCHS[name]
    torch.manual_seed(0)
    inputs = [
        (0.1 + 0.8 * torch.rand(5, 7, device=device)).requires_grad_() for _ in inspect.signature(ours).parameters
    ]
    got, wanted = ours(*inputs), theirs(*(x.double() for x in inputs)).float()
    grad_output = torch.randn_like(got)
    assert_close(
        [got, *torch.autograd.grad(got, inputs, grad_output)],
        [wanted, *torch.autograd.grad(wanted, inputs, grad_output)],
    )


@pytest.mark.parametrize(
    "case",
    [case for case in cases_of(*(name for name in COMPOSITES if name.endswith("_gradient"))) if "outputs" in case],
    ids=lambda case: case["id"],
)
def test_autograd_gives_fake_quantizations_golden_gradients(device, case):
    inputs, wanted = arrays_of(case, device)
    grad_output = inputs.pop("input_gradients")
    y = getattr(ops, case["op"].removesuffix("_gradient"))(
        *mapped(torch.Tensor.requires_grad_, inputs).values(), **case["attrs"]
    )
    got = torch.autograd.grad(y, list(inputs.values()), grad_output)
    assert_close(got, tuple(wanted.values()), rtol=case["rtol"], atol=case["atol"])
