"""The golden cases, on every backend."""

import builtins
import json

import pytest
import torch
from support.golden import arguments_of, arrays_of, cases_of

import pentode
from pentode import ops
from pentode.ops.operator import COMPOSITES

CASES = cases_of(*ops.__all__)


def every(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


def test_every_operator_has_cases():
    assert {case["op"] for case in CASES} == set(ops.__all__) - {
        "softmax",
        "log_softmax",
        "layer_norm",
        "cross_entropy",
        "rms_norm",
        "relative_attention",
        "quantize_grouped",
        "quantized_linear",
    }


def with_marks(case):
    """A custom operator has a kernel of its own in each backend. The others are formulas, or PyTorch's work."""
    return pytest.param(case, marks=[pytest.mark.sweep(case["op"])] if case["op"] in COMPOSITES else [])


@every([with_marks(case) for case in CASES if "outputs" in case])
def test_answers(routed_device, case):
    given, wanted = arrays_of(case, routed_device)
    inputs = {name: tensor.clone() for name, tensor in given.items()}
    for step in range(case.get("steps", 1)):
        inputs |= {name: given[name][step].clone() for name in case.get("stepped", [])}
        before = {name: tensor.clone() for name, tensor in inputs.items()}
        results = getattr(ops, case["op"])(**arguments_of(case, inputs))
        results = dict(zip(case["outputs"], results if len(case["outputs"]) > 1 else [results], strict=True))
        for name, got in results.items():
            answer = wanted[name][step] if "steps" in case else wanted[name]
            assert got.dtype == answer.dtype
            tolerances = {"rtol": case["rtol"], "atol": case["atol"], "equal_nan": True}
            torch.testing.assert_close(got.double(), answer.double(), **tolerances)
            got.copy_(answer)
        for name, result in zip(case.get("inplace", []), results.values(), strict=False):
            assert result is inputs[name]
        assert_unchanged(inputs, before, but=case.get("inplace", []))


@every([case for case in CASES if "returns" in case])
def test_plain_answers(case):
    assert json.loads(json.dumps(getattr(ops, case["op"])(**case["attrs"]))) == case["returns"]


@every([case for case in CASES if "raises" in case])
def test_refusals(device, case):
    inputs, before = arrays_of(case, device)[0], arrays_of(case, device)[0]
    with pytest.raises(getattr(builtins, case["raises"]), match=case["op"]) as caught:
        getattr(ops, case["op"])(**arguments_of(case, inputs))
    assert isinstance(caught.value, pentode.PentodeError)
    assert_unchanged(inputs, before)


def assert_unchanged(inputs, before, but=()):
    for name in inputs.keys() - set(but):
        torch.testing.assert_close(inputs[name], before[name], rtol=0, atol=0, equal_nan=True)
