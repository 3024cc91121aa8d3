"""Products on Intel's matrix units, which are emulated where the processor lacks them."""

import random
from dataclasses import replace

import pytest
import torch
from support.amx import amx_backend
from support.checkpoints import random_t5, rounded_to_q8_0
from support.formats import READ_ONLY
from support.matmuls import ROLES, check, check_post_norm, linear_case, post_norm_case
from support.rig import Rig, assert_close, extended, rounding, with_twin

from pentode.backends.cpu import amx_linear, jit
from pentode.backends.cpu.amx_linear import FEWEST_ROWS
from pentode.bench import peaks
from pentode.formats import INT8, Q4_0, Q8_0, format_name
from pentode.formats.k_quants import Q5_K, Q6_K
from pentode.ir.plan import Linear, Norm
from pentode.runtime.load import load_on

BF16 = torch.bfloat16
# M, N, K: a lone band, shallower or deeper than its ring; a whole band; several chunks of bands.
SIZES = [(FEWEST_ROWS, 34, 32), (19, 70, 288), (32, 64, 64), (33, 130, 96), (203, 34, 8352)]


@pytest.fixture(scope="module")
def backend():
    with amx_backend() as backend:
        yield backend


def takes_amx(backend, rows, stored_as, precision=torch.float32):
    rig = Rig(backend, seed=0)
    weight = rig.matrix(rig.normal(8, 64), stored_as)
    step = Linear(rig.normal(rows, 64), weight, rig.normal(rows, 8), precision=precision)
    return backend.lower([step], 2)[-1].variant.function.__module__ == amx_linear.__name__


def test_only_many_rows_that_may_be_rounded_take_them(backend):
    assert takes_amx(backend, FEWEST_ROWS, Q4_0)
    assert takes_amx(backend, FEWEST_ROWS, BF16, BF16)
    assert not takes_amx(backend, FEWEST_ROWS - 1, Q4_0)
    assert not any(takes_amx(backend, 100, stored_as) for stored_as in (torch.float32, torch.float16, BF16))


def test_a_step_with_a_field_that_they_lack_is_declined(backend):
    rig = Rig(backend, seed=0)
    step = Linear(rig.normal(40, 64), rig.matrix(rig.normal(8, 64), Q4_0), rig.normal(40, 8), Norm(rig.normal(64), 0.1))
    post_norm = replace(step, norm=rig.layer_norm(64), bias=rig.normal(8), normed=rig.normal(40, 64))
    steps = extended(step, None), post_norm, extended(step, 1), replace(step, norm=extended(step.norm, 1))
    assert list(map(amx_linear.accepts, steps)) == [True, True, False, False]


def case_of(*values, is_usual):
    """Each compiles a kernel, which takes over a second."""
    name = "-".join(x if isinstance(x, str) else format_name(x) for x in values)
    return pytest.param(*values, id=name, marks=() if is_usual else pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("stored_as", "role"),
    [case_of(x, role, is_usual=role == "project" or x == BF16) for x in (Q8_0, Q4_0, BF16) for role in ROLES],
)
def test_matmuls_are_exact_to_bfloat16(backend, stored_as, role):
    for size in SIZES:
        check(backend, linear_case(size, stored_as, role, BF16), rounding(BF16))


@pytest.mark.parametrize("stored_as", [case_of(x, is_usual=x == Q8_0) for x in (Q8_0, Q4_0, BF16)])
def test_layer_norm_and_biases(backend, stored_as):
    for size in SIZES[:4]:
        check_post_norm(backend, post_norm_case(size, stored_as, BF16), 2 * rounding(BF16))


@pytest.mark.parametrize("stored_as", [case_of(x, is_usual=x in (Q5_K, Q6_K)) for x in (*READ_ONLY, INT8)])
def test_every_other_format(backend, stored_as):
    check(backend, linear_case((43, 66, 512), stored_as, "residual"), rounding(BF16))


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_of_dense_weights(backend, seed):
    draw = random.Random(seed)
    size = draw.randint(FEWEST_ROWS, 100), 2 * draw.randint(1, 70), draw.randint(1, 200)
    check(backend, linear_case(size, BF16, draw.choice(list(ROLES)), BF16), rounding(BF16), seed)


@pytest.mark.parametrize("stored_as", [Q8_0, Q4_0], ids=format_name)
def test_cutting_the_weights_short_does_not_shrink_them(backend, stored_as):
    ((got, wanted),) = with_twin(backend, linear_case((32, 256, 2208), stored_as, "project"))
    assert (got * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=2e-4)  # a plain cut loses 3e-3


@pytest.mark.parametrize("stored_as", [Q8_0, Q4_0, INT8], ids=format_name)
def test_a_weight_of_zero_hides_any_input(backend, stored_as):
    rig = Rig(backend, seed=0)
    x, weight, out = torch.zeros(20, 64), rig.normal(32, 64), rig.output(20, 32)
    x[:, 5], weight[:, 5] = 1e4, 0
    rig.run(Linear(rig.rows(x), rig.matrix(weight, stored_as), out))
    assert (out == 0).all()


def test_the_peak_probe_does_every_matmul_that_it_counts(backend):
    out = torch.empty(32, 32)
    backend._run(peaks.multiply_squares.task(1, operand=torch.ones(1024, dtype=BF16), out=out, steps=3, source=b""))
    assert (out == 3 * 32).all()


def test_rows_keep_to_themselves_when_zero_or_not_a_number(backend):
    rig = Rig(backend, seed=0)
    x, out = rig.normal(20, 64), rig.output(20, 32)
    x[0], x[1, 40] = 0, torch.nan
    rig.run(Linear(rig.rows(x), rig.matrix(rig.normal(32, 64), Q8_0), out))
    assert (out[0] == 0).all()
    assert out[1].isnan().all()
    assert out[2:].isfinite().all()


def test_a_model_agrees_with_transformers_and_compiles_nothing_for_more_rows(backend, tmp_path):
    reference = random_t5(tmp_path, feed_forward_proj="gated-gelu")
    rounded_to_q8_0(reference).save_pretrained(tmp_path)
    model, source, target = load_on(backend, tmp_path, Q8_0), torch.randint(2, 70, (70,)), torch.randint(2, 70, (40,))
    model.logits(source[:3], target[:2])
    compiled = len(jit._loaded)
    assert_close(model.logits(source, target), reference(source[None], labels=target[None]).logits[0], 0.03)
    assert len(jit._loaded) == compiled
