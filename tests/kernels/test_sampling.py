import math
import random

import numpy as np
import pytest
import torch
from support.rig import Rig, with_twin

from pentode.ir import tables
from pentode.ir.plan import Advance, AdvanceBeams, Sample
from pentode.ir.slots import (
    ENDED,
    PARAMETER_FIELDS,
    PAUSED,
    Candidates,
    Field,
    Hypotheses,
    SamplingParams,
    candidate_count,
)
from pentode.ir.tables import token_list

END = (3,)
RULES = {
    "greedy": {},
    "penalties": {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
    "no token twice": {"no_repeat_ngram_size": 1},
    "sample": {"do_sample": True, "temperature": 0.7},
    "top-k": {"do_sample": True, "top_k": 5, "temperature": 3.0},
    "top-p": {"do_sample": True, "top_p": 0.6, "temperature": 2.0},
    "top-k and top-p": {"do_sample": True, "top_k": 9, "top_p": 0.8, "temperature": 4.0, "repetition_penalty": 1.3},
    "top-p of zero": {"do_sample": True, "top_p": 0.0},
    "min-p": {"do_sample": True, "min_p": 0.2, "temperature": 2.0},
    "beams": {"num_beams": 3, "length_penalty": 0.5},
    "beams that stop early": {"num_beams": 2, "early_stopping": True},
    "beams that never stop early": {"num_beams": 2, "early_stopping": "never", "length_penalty": 2.0},
    "penalised beams": {"num_beams": 3, "repetition_penalty": 1.5, "no_repeat_ngram_size": 3},
    "sampled beams": {"num_beams": 3, "do_sample": True, "top_k": 20, "top_p": 0.99, "temperature": 1.5},
    "many beams": {"num_beams": 9},
}


def controls(vocabulary):
    """A key in capitals names a table."""
    draw = random.Random(0)

    def runs(count, longest):
        return [
            tuple(draw.choice([0, 1, 2, 4, draw.randrange(5, vocabulary)]) for _ in range(draw.randint(1, longest)))
            for _ in range(count)
        ]

    biases = {run: draw.choice([-math.inf, -2.0, 3.0, 3.0]) if run[1:] else -1.0 for run in runs(vocabulary, 4)}
    spellings = [bytes(draw.choices(b"ab ", k=draw.randrange(4))) for _ in range(vocabulary)]
    source = [token for run in runs(vocabulary // 4, 3) for token in run]
    return {
        "biases": {"BIASES": tables.bias_trie(biases), "repetition_penalty": 1.4},
        "choices": {"CHOICES": tables.choice_trie([(*run, 3) for run in runs(vocabulary, 3)])},
        "stops": {
            "STOP_STRINGS": tables.stop_automaton([b"aab", b" bb", b"ba a"]),
            "SPELLINGS": tables.spelling_table(spellings),
        },
        "source": {
            "SOURCE_IDS": token_list(source),
            "SOURCE_TOKENS": token_list(set(source)),
            "encoder_no_repeat_ngram_size": 3,
            "encoder_repetition_penalty": 1.3,
            "renormalize_logits": True,
        },
        "ends": {
            "FORCED_FIRST": token_list([7]),
            "FORCED_LAST": token_list([3, 9]),
            "BANNED_FIRST": token_list([0, 1, 2]),
            "exponential_decay_length_penalty": (1, 1.2),
        },
    }


def sample_step(rig, count, capacity, logits, params, beams=1, **fields):
    """`params` are keywords of `SamplingParams` and tables, for equal runs of slots."""
    slots = rig.slots(count, capacity, random_key=rig.integers(-(2**31), 2**31 - 1, count), **fields)
    pool, checked = [0, 0], []
    for state, own in zip(slots.state.chunk(len(params)), params, strict=True):
        own = {"END_TOKENS": token_list(END), "max_new_tokens": capacity, **own}
        held = {Field[name]: own.pop(name) for name in [*own] if name.isupper()}
        checked.append(SamplingParams(**own, tables=held))
        state[:, PARAMETER_FIELDS] = rig.place(torch.from_numpy(checked[-1].fields))
        for field, table in held.items():
            state[:, field], pool = len(pool), np.concatenate([pool, table])
    zeros = torch.zeros(count, candidate_count(beams, checked[0].end_count))
    candidates = Candidates(*(rig.place(zeros, dtype) for dtype in [torch.int32] * 2 + [torch.float32] * 3))
    buffers = (
        rig.output(*logits.shape),
        torch.zeros_like(slots.logprobs),
        rig.place(torch.from_numpy(pool), torch.int32),
    )
    needs = any(x.do_sample for x in checked), any(x.has_controls for x in checked)
    return Sample(logits, *buffers, slots, candidates, *needs)


def advance_step(sample, beams):
    slots = sample.slots
    if beams == 1:
        return Advance(sample.candidates, slots)
    finished = Hypotheses(slots.history * 0, slots.logprobs * 0, slots.state[:, 0] * 0, slots.scores - math.inf)
    return AdvanceBeams(sample.candidates, slots, beams, finished)


def search_case(*rules, vocabulary, steps, prefix=0):
    """Decode from random logits, in which a few tokens and the end token are likely enough to recur.

    Each of the rules has three inputs, side by side in one batch.
    """
    beams, params = rules[0].get("num_beams", 1), [{k: x for k, x in own.items() if k != "num_beams"} for own in rules]
    params = [own | {"min_new_tokens": x, "max_new_tokens": steps} for own in params for x in (0, steps // 2, steps)]
    count = beams * len(params)

    def case(rig):
        logits, start = rig.output(count, vocabulary), {"position": prefix, "prefix_length": prefix}
        sample = sample_step(rig, count, prefix + steps, logits, params, beams, scores=rig.normal(count) - 2, **start)
        program = rig.backend.compile([sample, advance := advance_step(sample, beams)])
        for _ in range(steps + 1):  # the last finds every slot done
            logits.copy_(rig.normal(count, vocabulary) + 4 * (torch.arange(vocabulary) < 5))
            program()
        rig.run()
        return [*vars(sample.slots).values(), *(vars(advance.finished).values() if beams > 1 else ())]

    return case


def check(backend, case):
    results = with_twin(backend, case)
    assert torch.equal(*results[0])
    for got, wanted in results:
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-4)
    assert results[0][0][:, Field.DONE].all()


@pytest.mark.parametrize("name", RULES)
def test_a_whole_search(backend, name):
    is_slow_to_interpret = "top_k" in RULES[name] or RULES[name].get("num_beams", 1) > 4
    check(backend, search_case(RULES[name], vocabulary=53, steps=2 if is_slow_to_interpret else 7))


@pytest.mark.parametrize("beams", [1, 2, 3])
def test_each_slot_has_its_own_parameters(compiled_backend, beams):
    rules = [own for own in RULES.values() if own.get("num_beams", 1) == beams]
    check(compiled_backend, search_case(*rules, vocabulary=53, steps=7))


@pytest.mark.parametrize("name", ["greedy", "beams", "sampled beams"])
def test_several_end_tokens(backend, name):
    rules = RULES[name] | {"top_k": 0, "top_p": 1.0, "END_TOKENS": token_list([0, 4, 2])}
    check(backend, search_case(rules, vocabulary=53, steps=4))


@pytest.mark.parametrize(("name", "prefix"), [("greedy", 0), ("sample", 2), ("beams that stop early", 0)])
def test_controls_side_by_side(backend, is_brief, name, prefix):
    rules = [RULES[name] | own for own in controls(53).values()]
    check(backend, search_case(*rules, vocabulary=53, steps=3 if is_brief else 9, prefix=prefix))


@pytest.mark.parametrize("name", ["greedy", "top-k and top-p", "penalised beams", "sampled beams"])
def test_controls_together_on_a_real_vocabulary(compiled_backend, name):
    all_of = controls(32128)
    others = {key: x for kind in ("biases", "stops", "source", "ends") for key, x in all_of[kind].items()}
    rules = [RULES[name] | own | {"min_p": 0.01} for own in (others, all_of["choices"] | all_of["biases"])]
    check(compiled_backend, search_case(*rules, vocabulary=32128, steps=4, prefix=int(name != "greedy")))


@pytest.mark.parametrize("beams", [1, 2])
def test_a_slot_that_pauses_takes_one_token_from_its_list(backend, beams):
    def case(rig):
        params = [{"pauses": True, "CHOICES": token_list(tokens)} for tokens in ([9, 30, 9], [3], [])]
        sample = sample_step(rig, 3 * beams, 4, rig.rows(rig.normal(3 * beams, 53)), params, beams)
        rig.run(*[sample, advance_step(sample, beams)] * 2)
        return [sample.slots.state, sample.slots.scores]

    (state, wanted), (scores, wanted_scores) = with_twin(backend, case)
    assert state[::beams, Field.DONE].tolist() == [PAUSED, ENDED, ENDED]
    assert (state[0, Field.TOKEN] in (9, 30), state[0, Field.POSITION], scores[-1]) == (True, 1, -math.inf)
    torch.testing.assert_close([state, scores], [wanted, wanted_scores])


def test_the_stop_automaton_finds_what_a_search_finds():
    draw = random.Random(0)
    for _ in range(300):
        strings = [bytes(draw.choices(b"ab ", k=draw.randint(1, 5))) for _ in range(draw.randint(1, 4))]
        table, text, state = tables.stop_automaton(strings), b"", draw.choice([tables.TEXT_START, tables.MID_TEXT])
        dropped = b" " * (state == tables.TEXT_START)
        while state != tables.STOPPED and len(text) < 30:
            text += bytes(draw.choices(b"ab "))
            state = table[state + text[-1]]
            assert (state == tables.STOPPED) == text.removeprefix(dropped).endswith(tuple(strings))


@pytest.mark.parametrize("name", ["penalties", "top-k and top-p", "beams"])
def test_a_real_vocabulary(compiled_backend, name):
    check(compiled_backend, search_case(RULES[name], vocabulary=32128, steps=5))


def test_beams_longer_than_a_block_of_columns(compiled_backend):
    check(compiled_backend, search_case({"num_beams": 3}, vocabulary=53, steps=70))


def sample_once(backend, logits, num_beams=1, **params):
    rig = Rig(backend, seed=0)
    rig.run(step := sample_step(rig, len(logits), 4, rig.rows(logits), [params], num_beams))
    return step.candidates


def test_ties_go_to_the_lowest_id(backend):
    logits = torch.zeros(1, 100)
    logits[0, [90, 37, 53]] = 1
    assert sample_once(backend, logits, num_beams=2).tokens.tolist() == [[37, 53, 90, 0]]
    logits = torch.zeros(1, 2049)  # the CPU searches runs of 1,024
    logits[0, [2048, 1023, 1024]] = 1
    assert sample_once(backend, logits, num_beams=2).tokens.tolist() == [[1023, 1024, 2048, 0]]


@pytest.mark.parametrize("name", ["greedy", "top-k and top-p", "beams"])
def test_logits_that_are_not_numbers_give_a_real_token_and_say_so(backend, name):
    candidates = sample_once(backend, torch.full((1, 100), torch.nan), **RULES[name])
    assert ((candidates.tokens >= 0) & (candidates.tokens < 100)).all()
    assert candidates.scores[0, 0].isnan()


def test_samples_follow_the_distribution(compiled_backend):
    draws, probabilities = 20000, torch.tensor([0.4, 0.25, 0.15, 0.1, 0.06, 0.03, 0.01])
    tokens = sample_once(compiled_backend, probabilities.log().repeat(draws, 1), do_sample=True).tokens
    counts = tokens.cpu().flatten().bincount(minlength=7)
    chi_squared = ((counts - draws * probabilities) ** 2 / (draws * probabilities)).sum()
    assert chi_squared < 22.5  # exceeded one time in a thousand, with six degrees of freedom
