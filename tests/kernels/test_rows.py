"""Layouts, the weight quantizer, embedding and the norm."""

import random

import pytest
import torch
from support.backends import TWIN
from support.formats import READ_ONLY
from support.rig import Rig, assert_close, rounding, with_twin

from pentode import math
from pentode.formats import Q4_0, Q8_0, BlockFormat, format_name
from pentode.formats.float8 import FLOAT8_FORMATS, float8_blocks
from pentode.ir.plan import Apply, Embed, Linear, Norm, Normalize, Positions

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
STORED = pytest.mark.parametrize("stored_as", [F32, F16, BF16, Q8_0, Q4_0, *READ_ONLY], ids=format_name)


def awkward_width(stored_as):
    return (768 if stored_as.blocks > 1 else 288) if isinstance(stored_as, BlockFormat) else 277


@STORED
@pytest.mark.usefixtures("on_one_isa")
def test_a_layout_loses_nothing(backend, stored_as):
    rig = Rig(backend, seed=0)
    columns = awkward_width(stored_as)
    nbytes = stored_as.bytes_for(columns) if isinstance(stored_as, BlockFormat) else columns * stored_as.itemsize
    noise = rig.place(rig.integers(0, 256, 37, nbytes), torch.uint8)
    canonical = noise if isinstance(stored_as, BlockFormat) else noise.view(stored_as)
    assert torch.equal(backend.canonical(backend.lay_out(canonical, stored_as)).view(torch.uint8), noise)


@STORED
@pytest.mark.usefixtures("on_one_isa")
def test_embedding_gives_the_stored_values_exactly(backend, stored_as):
    def case(rig):
        table = rig.matrix(rig.normal(37, awkward_width(stored_as), scale=100), stored_as)
        ids = rig.place(torch.tensor([[0, 9], [36, 9], [17, 9], [17, 9], [8, 9]], dtype=torch.int32))[:, 0]
        out = rig.output(len(ids), table.columns)
        rig.run(Embed(table, ids, out))
        return [out]

    ((got, wanted),) = with_twin(backend, case)
    assert torch.equal(got, wanted)


@pytest.mark.parametrize(
    ("stored_as", "out_dtype", "has_positions", "has_norm"),
    [(F32, F32, True, True), (Q8_0, F32, True, False), (Q4_0, BF16, False, True)],
    ids=["whole", "positions", "norm"],
)
@pytest.mark.usefixtures("on_one_isa")
def test_embedding_with_a_scale_positions_and_a_norm(backend, stored_as, out_dtype, has_positions, has_norm):
    def case(rig):
        columns = awkward_width(stored_as)
        table, out = rig.matrix(rig.normal(37, columns, scale=0.1), stored_as), rig.output(4, columns, out_dtype)
        # The second token has no position, and the last two positions are past the table.
        ids, indices = rig.place(torch.tensor([[0, 3], [36, 0], [17, 6], [8, 900]], dtype=torch.int32)).T
        positions = (
            Positions(rig.rows(rig.normal(6, columns) + 2), indices, skipped_token=36) if has_positions else None
        )
        rig.run(Embed(table, ids, out, 11.3, positions, rig.layer_norm(columns) if has_norm else None))
        return [out]

    ((got, wanted),) = with_twin(backend, case)
    assert_close(got, wanted, rounding(out_dtype))


@pytest.mark.parametrize("dtype", FLOAT8_FORMATS, ids=format_name)
def test_every_8_bit_float_widens_exactly(backend, dtype):
    every, rig = torch.arange(256, dtype=torch.uint8).view(dtype).view(4, 64), Rig(backend, seed=0)
    table, out = backend.lay_out(rig.place(float8_blocks(every, 0.3)), FLOAT8_FORMATS[dtype]), rig.output(4, 64)
    rig.run(Embed(table, rig.place(torch.arange(4), torch.int32), out))
    torch.testing.assert_close(out.cpu(), every.float() * 0.3, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("columns", [1, 33, 768, 8200])
@pytest.mark.parametrize(("dtype", "out_dtype"), [(F32, F32), (F32, BF16), (F16, F16), (BF16, F32)], ids=str)
def test_norm(backend, columns, dtype, out_dtype):
    def case(rig):
        out = rig.output(11, columns, out_dtype)
        x = rig.rows(rig.normal(11, columns, scale=3000), dtype)  # squares far beyond float16
        rig.run(Normalize(x, Norm(rig.place(rig.normal(columns)), 1e6), out))
        return [out]

    ((got, wanted),) = with_twin(backend, case)
    assert_close(got, wanted, rounding(out_dtype))


@pytest.mark.parametrize("columns", [1, 33, 768, 8200])
@pytest.mark.parametrize("out_dtype", [F32, BF16], ids=format_name)
def test_layer_norm_whatever_the_mean(backend, columns, out_dtype):
    rig = Rig(backend, seed=0)
    x, norm = rig.normal(4, columns) + torch.tensor([[0], [-3], [1000], [0]]), rig.layer_norm(columns, 1e-5)
    x[3, 0] = 1000  # no better a guess at the mean than zero is
    out = rig.output(4, columns, out_dtype)
    rig.run(Normalize(rig.rows(x), norm, out))
    wanted = torch.layer_norm(x.double(), [columns], norm.weight.cpu().double(), norm.bias.cpu().double(), 1e-5)
    for row, tolerance in enumerate([1e-5, 1e-5, 2e-4, 1e-5]):  # float32 holds a mean of 1000 to 3e-5
        assert_close(out[row].cpu(), wanted[row].to(out_dtype), max(tolerance, rounding(out_dtype)))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=format_name)
def test_every_half_precision_value_widens_exactly(compiled_backend, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(64, -1)
    rig = Rig(compiled_backend, seed=0)
    out = rig.output(*every.shape)
    rig.run(Embed(rig.matrix(every, dtype), rig.place(torch.arange(64), torch.int32), out))
    torch.testing.assert_close(out.cpu(), every.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=format_name)
def test_stores_round_to_nearest_even(compiled_backend, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    ties = (every.double() + every.roll(1).double()).div(2).float()
    values = torch.cat([every, ties, ties.nextafter(every), torch.full((1024,), 65520.0)]).view(-1, 1024)
    rig = Rig(compiled_backend, seed=0)
    out = rig.output(*values.shape, dtype)
    rig.run(Embed(rig.matrix(values, F32), rig.place(torch.arange(len(values)), torch.int32), out))
    torch.testing.assert_close(out.cpu(), values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_maxima_of_random_groups(compiled_backend, dtype):
    draw, rig = random.Random(0), Rig(compiled_backend, 0)
    for rows, columns in [(1, 1), (3, 13000), *((draw.randint(1, 70), draw.randint(1, 90)) for _ in range(60))]:
        matrices, groups = draw.choice([1, 2]), draw.choice([n for n in range(1, 999) if rows * columns % n == 0])
        x = rig.rows(rig.normal(matrices * rows, columns), dtype).unflatten(0, (matrices, rows))
        x[0, draw.randrange(rows), draw.randrange(columns)] = draw.choice([0.0, -torch.inf, torch.nan])
        got, wanted = compiled_backend.group_maxima(x, groups).cpu(), TWIN.group_maxima(x.cpu(), groups)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("on_one_isa")
@pytest.mark.parametrize("rows", [1, 70])
def test_a_formula_is_a_step_between_others(backend, rows):
    def gated_by_softmax(out, usage, x, gain):
        shares = math.exp(x * gain - math.logsumexp(x * gain, axis=-1))
        return math.where(math.index(x, -1) < 40, shares * x, 0), math.sum(shares, per=-1)

    rig = Rig(backend, seed=0)
    x, gain, first, second = rig.normal(rows, 32), rig.normal(64), rig.normal(64, 32, scale=0.2), rig.normal(32, 64)
    hidden, gated, out, usage = rig.output(rows, 64), rig.output(rows, 64), rig.output(rows, 32), rig.output(1, 64)[0]
    rig.run(
        Linear(rig.rows(x), rig.matrix(first, F32), hidden),
        Apply.of(gated_by_softmax, gated, usage, hidden, rig.place(gain), results=2),
        Linear(gated, rig.matrix(second, F32), out),
    )
    shares = ((x @ first.T) * gain).softmax(-1)
    assert_close(out.cpu(), (shares * (x @ first.T))[:, :40] @ second[:, :40].T, 1e-4)
    assert_close(usage.cpu(), shares.sum(0), 1e-4)
