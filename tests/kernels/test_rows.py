"""Layouts, the weight quantizer, embedding and the norm."""

import random

import pytest
import torch
from support.backends import TWIN
from support.formats import READ_ONLY
from support.rig import Rig, assert_close, rounding, with_twin

from pentode.formats import Q4_0, Q8_0, BlockFormat, format_name
from pentode.formats.float8 import FLOAT8_FORMATS, float8_blocks
from pentode.ir.plan import Embed, Norm, Normalize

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
