"""pentode.facts and pentode.cost."""

import builtins

import pytest
import torch
from support.golden import arguments_of, arrays_of, cases_of

import pentode
from pentode import ops
from pentode.core.facts import Cost, Fact


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("name", sorted({case["op"] for case in cases_of(*ops.__all__) if "outputs" in case}))
def test_facts_are_those_of_the_golden_answers(name):
    for case in cases_of(name):
        inputs, outputs = arrays_of(case)
        facts = {key: Fact.of(x[0] if key in case.get("stepped", []) else x) for key, x in inputs.items()}
        if "raises" in case:
            with pytest.raises(getattr(builtins, case["raises"])):
                pentode.facts(name, **arguments_of(case, facts))
        else:
            wanted = tuple(Fact.of(x[0] if "steps" in case else x) for x in outputs.values())
            assert pentode.facts(name, **arguments_of(case, facts)) == (wanted if wanted[1:] else wanted[0])


X, Q = meta(10, 20), meta(2, 3, 10, 8)


@pytest.mark.parametrize(
    ("op", "arguments", "operations", "elements"),
    [
        (ops.apply_adagrad, (X, X, 0.1, X), 6 * 200, 5 * 200),
        (ops.apply_adagrad, (X, X, 0.1, X, False), 4 * 200, 4 * 200),
        (ops.addn, ([X, meta(20).expand(10, 20)],), 200, 2 * 200 + 20),
        (ops.matrix_set_diag, (X, meta(10), X), 0, 2 * 200),
        (ops.l1_loss, (X, X, "sum"), 3 * 200, 2 * 200 + 1),
        (ops.addn, ([X, X, X],), 2 * 200, 4 * 200),
        (ops.matrix_diag_part, (X, X), 0, 2 * 10),
        (ops.rms_norm, (X, meta(20), 1e-6), 4 * 200 + 3 * 10, 2 * 200 + 20),
        (ops.relative_position_bias, (meta(32, 3), torch.tensor([5]), 7), 0, 96 + 3 * 5 * 7),
        (ops.relative_attention, (Q, Q, Q, meta(32, 3)), 4 * 480 * 10, 4 * 480 + 96),
        (ops.bmm, (meta(2, 3, 4), meta(2, 4, 5)), 2 * 120, 24 + 40 + 30),
        (
            ops.gemm_strided_batched,
            ("N", "N", 3, 5, 4, 1, meta(999), 9, 0, meta(999), 9, 99, 1, meta(999), 9, 99, 2),
            2 * 120,
            12 + 40 + 2 * 30,
        ),
        (
            ops.gemm_strided_batched,
            ("N", "N", 3, 5, 4, 0, meta(999), 9, 0, meta(999), 9, 99, 0, meta(999), 9, 99, 2),
            0,
            30,
        ),
        (pentode.kernel(lambda x, y: x * y + 1), (X, meta(20)), 2 * 200, 2 * 200 + 20),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_costs(op, arguments, operations, elements):
    assert pentode.cost(op, *arguments) == Cost(operations, 4 * elements)


def test_a_value_that_is_only_written_is_counted_once():
    assert pentode.cost(ops.apply_adagrad_da, X, X, X, X, 0.1, 0.1, 0.1, 1).bytes == 4 * (3 + 3) * 200


@pytest.mark.parametrize("groups", [4, 40, 8], ids=["whole columns", "within a column", "across columns"])
def test_grouped_int8_costs_the_same_however_its_groups_lie(groups):
    codes, moved = meta(10, 20, dtype=torch.int8), (4 + 1) * 200 + 4 * groups
    assert pentode.cost(ops.quantize_grouped, X, groups) == Cost(2 * 200, moved)
    assert pentode.cost(ops.dequantize, codes, meta(groups), 20, 10, groups, 0) == Cost(200, moved)


@pytest.mark.parametrize("ask", [pentode.facts, pentode.cost])
def test_strides_and_layouts_are_checked_as_in_a_call(ask):
    a, strided = torch.ones(4), torch.ones(8)[::2]
    with pytest.raises(ValueError, match="c must be a contiguous buffer"):
        ask(ops.gemm_strided_batched, "N", "N", 2, 2, 2, 1, a, 2, 0, a, 2, 0, 0, strided, 2, 0, 1)
    with pytest.raises(TypeError, match="dense"):
        ask(ops.atan, a.to_sparse())


def test_facts_chain_and_real_tensors_are_left_alone():
    codes, scales = pentode.facts(ops.quantize_grouped, X, 4)
    assert pentode.facts("dequantize", codes, scales, 20, 10, 4, 0, torch.float16) == Fact(torch.float16, (10, 20))
    x = torch.ones(3, requires_grad=True)
    assert pentode.facts(ops.assign_sub, x, x) == Fact.of(x)
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="neither an operator"):
        pentode.cost(torch.add, x, x)
