import random

import pytest
import torch
from support.backends import TWIN, open_backend
from support.formats import READ_ONLY
from support.rig import Rig, assert_close, with_twin

from pentode.backends.cpu import CpuBackend, isa
from pentode.formats import Q4_0, Q8_0, format_name
from pentode.formats.k_quants import Q5_K
from pentode.ir import tables
from pentode.ir.drafts import Accept, Draft
from pentode.ir.plan import DecodeAttention, Linear
from pentode.ir.slots import Candidates, Field

FORKS, CAPACITY = CpuBackend.most_forks, 40
FLOAT8 = next(x for x in READ_ONLY if x.code_dtype)


@pytest.fixture(params=[name for name, one in isa.ISAS.items() if not one.has_amx])
def backend(request):
    """Only the CPU drafts."""
    return open_backend(request.param)


def draft_step(rig, pasts, sources, **fields):
    """Every slot has the same choices and stop strings, over five tokens."""
    shared = {
        "choices": tables.choice_trie([past[1:] + sources[0] for past in pasts]),
        "stop_strings": tables.stop_automaton([b"abcab", b"ddd"]),
        "spellings": tables.spelling_table([b"a", b"b", b"c", b"d", b"ab"]),
    }
    pool, offsets = [0, 0], []
    for table in (*shared.values(), *map(tables.token_list, sources)):
        offsets.append(len(pool))
        pool += table.tolist()
    fields = {"max_tokens": CAPACITY, "source_ids": offsets[3:], **dict(zip(shared, offsets, strict=False)), **fields}
    slots = rig.slots(
        len(pasts), CAPACITY, token=[x[-1] for x in pasts], position=[len(x) - 1 for x in pasts], **fields
    )
    for row, past in zip(slots.history, pasts, strict=True):
        row[: len(past)] = torch.tensor(past)
    owners, counts = torch.zeros(FORKS + 2, dtype=torch.int32).split(FORKS)
    return Draft(slots, torch.tensor(pool, dtype=torch.int32), rig.slots(FORKS, CAPACITY), owners, counts)


@pytest.mark.parametrize(
    ("past", "fields", "wanted"),
    [
        ([0], {}, []),
        ([0, 2], {}, [3]),
        ([0, 4, 2], {}, [1, 1, 3]),
        ([0, 3, 0, 2], {}, [1]),  # an older token breaks the tie
        ([0, 1, 2, 3], {}, [4, 2, 1, 1, 3]),
        ([0, 2, 1, 1], {}, [3, 3]),
        ([0, 1, 2, 3], {"max_tokens": 6}, [4, 2]),
        ([0, 1, 2, 3], {"max_tokens": 4, "prefix_length": 2}, [4, 2]),
        ([0, 1, 2, 3], {"do_sample": 1}, []),
        ([0, 1, 2, 3], {"pauses": 1}, []),
        ([0, 1, 2, 3], {"source_ngram_size": 3}, []),
    ],
)
def test_a_draft_continues_the_best_match(backend, past, fields, wanted):
    for rig in Rig(backend, 0), Rig(TWIN, 0):
        rig.run(step := draft_step(rig, [past], [[1, 2, 3, 4, 2, 1, 1, 3, 3]], **fields))
        assert step.counts.tolist() == [1 + len(wanted), len(wanted)]
        assert step.forks.state[: 1 + len(wanted), Field.TOKEN].tolist() == [past[-1], *wanted]


def test_random_drafts_and_their_checks(backend):
    def case(rig):
        draw, results = random.Random(0), []
        for _ in range(80):
            count = draw.choice([1, 1, 2, 3, 5])
            sources = [draw.choices(range(5), k=draw.randint(1, 30)) for _ in range(count)]
            pasts = [[0, *source[draw.randrange(3) : draw.randrange(20)]] for source in sources]
            limits = [len(past) + draw.choice([0, 2, 9]) for past in pasts]
            done = [0, *draw.choices([0, 0, 1, 2], k=count - 1)]
            rig.run(step := draft_step(rig, pasts, sources, done=done, max_tokens=limits))
            forks = rig.slots(made := int(step.counts[0]), CAPACITY)
            forks.state.copy_(step.forks.state[:made])
            # Mostly the next fork's token, and seldom an end.
            agreed = forks.state[:, Field.TOKEN, None].roll(-1, 0)
            tokens = torch.where(rig.integers(0, 4, made, 1) > 0, agreed, rig.integers(0, 5, made, 1))
            candidates = Candidates(tokens, rig.integers(0, 8, made, 1) // 7, *rig.normal(3, made, 1))
            rig.run(Accept(candidates, forks, step.owners, step.slots))
            results += [step.counts, step.owners, *vars(step.forks).values(), *vars(step.slots).values()]
        return results

    results = with_twin(backend, case)
    assert all(torch.equal(got, wanted) for got, wanted in results)
    assert sum(int(counts[1]) for counts, _ in results[::12]) > 100


def test_a_fork_attends_to_the_keys_of_those_before_it(backend):
    def case(rig):
        rows = torch.arange(CAPACITY).repeat(FORKS, 1)
        slots, cache = rig.slots(FORKS, CAPACITY, rows, position=range(5, 5 + FORKS)), rig.normal(CAPACITY, 96)
        cache[5:], out = torch.nan, rig.output(FORKS, 48)
        rig.run(DecodeAttention(rig.normal(FORKS, 48), cache, out, 3, slots, rig.normal(FORKS, 96), has_forks=True))
        return [out]

    assert_close(*with_twin(backend, case)[0], 1e-5)


@pytest.mark.parametrize("stored_as", [Q8_0, Q4_0, Q5_K, FLOAT8], ids=format_name)
@pytest.mark.usefixtures("on_one_isa")
def test_a_row_among_forks_gets_the_sums_that_it_gets_alone(backend, stored_as):
    rig = Rig(backend, 0)
    x, weight = rig.normal(FORKS, 512), rig.matrix(rig.normal(70, 512), stored_as)
    alone = rig.output(FORKS, 70)
    rig.run(*(Linear(row, weight, out, fine_input=True) for row, out in zip(x.split(1), alone.split(1), strict=True)))
    for count in range(2, FORKS + 1):
        rig.run(Linear(x[:count], weight, together := rig.output(count, 70), fine_input=True))
        assert torch.equal(together, alone[:count])
