import random

import pytest
import torch
from support.backends import open_backend
from support.rig import Rig, assert_close, rounding, with_twin

from pentode.core.buckets import bias_line
from pentode.formats import format_name
from pentode.ir.plan import Attend, DecodeAttention, StoreKV

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
HEADS = 2


def attend_case(
    query_lengths,
    key_lengths=None,
    head_size=16,
    dtype=F32,
    causal=False,
    hidden=None,
    bias=True,
    may_round=False,
    scale=1.0,
):
    key_lengths = key_lengths or query_lengths
    width = HEADS * head_size

    def case(rig):
        queries = rig.rows(rig.normal(sum(query_lengths), width, scale=2 * head_size**-0.5), dtype)
        keys, values = (rig.rows(rig.normal(sum(key_lengths), width), dtype) for _ in range(2))
        line = rig.place(bias_line(rig.normal(32, HEADS, scale=2), 128, bidirectional=not causal)) if bias else None
        mask = None if hidden is None else rig.place(torch.where(hidden, -torch.inf, 0.0))
        out, spans = rig.output(len(queries), width, dtype), (rig.spans(query_lengths), rig.spans(key_lengths))
        rig.run(Attend(queries, keys, values, out, HEADS, *spans, line, causal, mask, may_round, scale))
        return [out]

    return case


def check(backend, case, dtype=F32, seed=0):
    for got, wanted in with_twin(backend, case, seed):
        assert_close(got, wanted, rounding(dtype))


@pytest.mark.parametrize("causal", [False, True], ids=["encoder", "decoder"])
def test_packed_sequences_near_and_far_from_the_diagonal(backend, causal):
    check(backend, attend_case([1, 331, 17, 129], causal=causal))


def test_cross_attention(backend):
    check(backend, attend_case([5, 70, 1], [200, 3, 97], bias=False))


@pytest.mark.parametrize("bias", [False, True], ids=["plain", "biased"])
def test_a_scale_applies_to_the_products_and_not_to_the_bias(backend, bias):
    check(backend, attend_case([70, 9], bias=bias, scale=0.3))


@pytest.mark.parametrize("head_size", [4, 24, 64, 128])
@pytest.mark.usefixtures("on_one_isa")
def test_head_sizes(backend, head_size):
    check(backend, attend_case([70, 9], head_size=head_size))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=format_name)
@pytest.mark.usefixtures("on_one_isa")
def test_half_precision(backend, dtype):
    check(backend, attend_case([150, 9], head_size=64, dtype=dtype), dtype)


def test_hidden_keys_and_a_sequence_with_none_to_see(backend):
    hidden = torch.cat([torch.arange(150) < 110, torch.ones(7, dtype=torch.bool), torch.arange(20) % 3 == 0])
    ((got, wanted),) = with_twin(backend, attend_case([150, 7, 20], hidden=hidden))
    assert_close(got, wanted, 1e-5)
    assert (got[150:157] == 0).all()


@pytest.mark.parametrize("seed", range(4))
def test_random_lengths(backend, seed):
    draw = random.Random(seed)
    check(backend, attend_case([draw.randint(1, 260) for _ in range(2)], causal=seed % 2 == 1), seed=seed)


@pytest.mark.parametrize("head_size", [64, 24])
def test_rounded_operands_keep_as_many_bits_as_float16(compiled_backend, head_size):
    hidden = torch.cat([torch.arange(331) < 110, torch.ones(7, dtype=torch.bool), torch.zeros(98, dtype=torch.bool)])
    case = attend_case([331, 7, 1, 97], head_size=head_size, hidden=hidden, may_round=True, scale=0.7)
    ((got, wanted),) = with_twin(compiled_backend, case)
    assert_close(got, wanted, rounding(F16))
    assert (got[331:338] == 0).all()


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_rounded_operands_that_are_all_alike_do_not_overflow(compiled_backend, size):
    """Parallel vectors and equal weights make the largest integer sums."""
    rig = Rig(compiled_backend, seed=0)
    queries, values = (rig.rows(torch.full((200, 64), x)) for x in (1 / size, size))
    out, spans = rig.output(200, 64), rig.spans([200])
    rig.run(Attend(queries, values, values, out, 1, spans, spans, may_round=True))
    assert_close(out, values, rounding(F16))


@pytest.mark.parametrize("size", [1e3, 1e20])
@pytest.mark.parametrize("outlier", ["key", "value", "channel"])
def test_an_outlier_that_is_ignored_costs_the_rest_no_precision(compiled_backend, outlier, size):
    rig = Rig(compiled_backend, seed=0)
    queries, keys, values = (rig.normal(97, 64) * scale for scale in (0.3, 1, 1))
    if outlier == "channel":
        queries[:, 0], keys[:, 0] = 0, 8 * size
    else:
        queries[:, 0], keys[5, 0] = 1, -8 * size if outlier == "key" else -100
        values[5] *= size if outlier == "value" else 1
    wanted = (queries.double() @ keys.double().T).softmax(1) @ values.double()
    out, spans = rig.output(97, 64), rig.spans([97])
    rig.run(Attend(*map(rig.rows, (queries, keys, values)), out, 1, spans, spans, may_round=True))
    assert_close(out.cpu(), wanted.float(), rounding(F16))


def test_rounding_loses_no_nan_and_spreads_none_between_sequences(compiled_backend):
    rig = Rig(compiled_backend, seed=0)
    queries, keys, values = (rig.rows(rig.normal(40, 64)) for _ in range(3))
    queries[3, 5] = keys[13, 5] = values[23, 5] = torch.nan
    out, spans, wanted = rig.output(40, 64), rig.spans([10] * 4), torch.zeros(40, 64, dtype=torch.bool)
    rig.run(Attend(queries, keys, values, out, 1, spans, spans, may_round=True))
    wanted[3] = wanted[10:20] = wanted[20:30, 5] = True
    assert torch.equal(out.isnan().cpu(), wanted)


def test_scores_beyond_the_range_of_exp(backend):
    rig = Rig(backend, seed=0)
    queries = rig.rows(torch.eye(16) * 30)
    values, out, spans = rig.rows(rig.normal(16, 16)), rig.output(16, 16), rig.spans([16])
    rig.run(Attend(queries, queries, values, out, 1, spans, spans))
    assert_close(out, values, 1e-4)


@pytest.mark.parametrize(("head_size", "dtype"), [(4, F32), (24, F32), (64, F16), (128, BF16)], ids=str)
@pytest.mark.parametrize("cached", [True, False], ids=["cache", "source"])
@pytest.mark.usefixtures("on_one_isa")
def test_one_query_a_slot(backend, cached, head_size, dtype, monkeypatch):
    check_slots(backend, cached, head_size, dtype)
    if hasattr(backend, "routes") and (head_size == 64 or backend.device.type != "cpu"):
        monkeypatch.setattr("pentode.backends.triton.decode_attention._MANY_PROGRAMS", 1)
        check_slots(backend, cached, head_size, dtype)


@pytest.mark.parametrize("cached", [True, False], ids=["cache", "source"])
@pytest.mark.usefixtures("on_one_isa")
def test_one_query_a_slot_with_scaled_scores(backend, cached):
    check_slots(backend, cached, 64, F16, scale=0.3)


@pytest.mark.parametrize(("head_size", "dtype"), [(32, BF16), (64, F16), (128, BF16)], ids=str)
@pytest.mark.parametrize("card", ["cuda", "sm_80"])
def test_every_launch_for_one_query_on_cuda(card, head_size, dtype, monkeypatch):
    backend = open_backend(card)
    launches_of = backend.decode_attention_launches
    for number in range(4):
        monkeypatch.setattr(backend, "decode_attention_launches", lambda step, i=number: launches_of(step)[i:])
        check_slots(backend, True, head_size, dtype, scale=0.7)
        check_slots(backend, False, head_size, dtype, scale=0.7)
        check_beams(backend, 11, head_size, dtype)


@pytest.mark.usefixtures("on_one_isa")
def test_beams_that_share_a_source(backend, is_brief):
    for beams in [3] if is_brief else [3, 10, 11]:  # the CPU reads a source once for them all, twice, and for each
        check_beams(backend, beams, 64, BF16)


def check_beams(backend, beams, head_size, dtype):
    def case(rig):
        fields = {"done": [0, 1, 0], "source_start": [301, 0, 1], "source_length": [1, 9, 290]}
        slots = rig.slots(
            3 * beams, 4, **{name: torch.tensor(x).repeat_interleave(beams) for name, x in fields.items()}
        )
        queries = rig.rows(rig.normal(3 * beams, 2 * head_size, scale=2 * head_size**-0.5), dtype)
        kv_cache, out = rig.rows(rig.normal(302, 4 * head_size), dtype), rig.output(*queries.shape, dtype)
        rig.run(DecodeAttention(queries, kv_cache, out, 2, slots, beams=beams, scale=0.7))
        return [out]

    ((out, wanted),) = with_twin(backend, case)
    assert_close(out, wanted, rounding(dtype))
    assert (out[beams : 2 * beams] == 0).all()


def check_slots(backend, cached, head_size, dtype, scale=1.0):
    count, capacity, heads = 5, 200, 3
    width, positions = heads * head_size, [0, 199, 64, 30, 130]

    def case(rig):
        # A slot's past may lie anywhere in the cache, but not where another is writing now.
        cache_indirection = rig.integers(count, count * capacity, count, capacity)
        cache_indirection[range(count), positions] = torch.arange(count, dtype=cache_indirection.dtype)
        slots = rig.slots(
            count,
            capacity,
            cache_indirection=cache_indirection,
            position=positions,
            done=[0, 0, 0, 1, 0],
            source_start=[0, 1, 301, 0, 301],
            source_length=[1, 300, 65, 9, 65],
        )
        queries = rig.rows(rig.normal(count, width, scale=2 * head_size**-0.5), dtype)
        memory = rig.rows(rig.normal((count + 2) * capacity, 2 * width), dtype)
        fresh = rig.rows(rig.normal(count, 2 * width), dtype) if cached else None
        line = rig.place(bias_line(rig.normal(32, heads, scale=2), 128, bidirectional=False)) if cached else None
        out = rig.output(count, width, dtype)
        rig.run(DecodeAttention(queries, memory, out, heads, slots, fresh, line, scale=scale))
        return [out, memory]

    (out, wanted_out), (memory, wanted_memory) = with_twin(backend, case)
    assert_close(out, wanted_out, rounding(dtype))
    assert (out[3] == 0).all()
    assert torch.equal(memory, wanted_memory)


@pytest.mark.parametrize("columns", [24, 2100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("on_one_isa")
def test_storing_keys_and_values(backend, columns, dtype):
    rows = torch.tensor([7, -1, 0, *range(30, 12, -1), -1])

    def case(rig):
        new_kv, kv_cache = rig.rows(rig.normal(len(rows), columns), dtype), rig.rows(rig.normal(31, columns), dtype)
        rig.run(StoreKV(new_kv, rig.place(rows, torch.int32), kv_cache))
        return [kv_cache, new_kv]

    (kv_cache, wanted), (new_kv, _) = with_twin(backend, case)
    assert torch.equal(kv_cache, wanted)
    assert torch.equal(kv_cache[[7, 0, 13]], new_kv[[0, 2, -2]])
