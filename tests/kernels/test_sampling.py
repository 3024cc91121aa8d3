import pytest
import torch
from support.rig import Rig, with_twin

from pentode.ir.plan import Advance, AdvanceBeams, Sample
from pentode.ir.slots import Candidates, Field, Hypotheses, candidate_count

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
    "beams": {"num_beams": 3, "length_penalty": 0.5},
    "beams that stop early": {"num_beams": 2, "early_stopping": True},
    "beams that never stop early": {"num_beams": 2, "early_stopping": "never", "length_penalty": 2.0},
    "penalised beams": {"num_beams": 3, "repetition_penalty": 1.5, "no_repeat_ngram_size": 3},
    "sampled beams": {"num_beams": 3, "do_sample": True, "top_k": 20, "top_p": 0.99, "temperature": 1.5},
    "many beams": {"num_beams": 9},
}


def new_candidates(rig, count, beams, end_tokens=END):
    zeros = torch.zeros(count, candidate_count(beams, len(end_tokens)))
    return Candidates(*(rig.place(zeros, dtype) for dtype in (torch.int32, torch.float32, torch.float32)))


def search_case(*rules, vocabulary, steps, end_tokens=END):
    """Decode from random logits, in which a few tokens and the end token are likely enough to recur.

    Each of the rules has three inputs, side by side in one batch.
    """
    beams, params = rules[0].get("num_beams", 1), [{k: x for k, x in own.items() if k != "num_beams"} for own in rules]
    count = 3 * beams * len(rules)

    def case(rig):
        slots = rig.slots(
            count,
            steps,
            end_tokens=end_tokens,
            params=[own | {"min_new_tokens": least} for own in params for least in (0, steps // 2, steps)],
            scores=rig.normal(count) - 2,
            random_key=rig.integers(-(2**31), 2**31 - 1, count),
        )
        candidates = new_candidates(rig, count, beams, end_tokens)
        advance, results = (
            Advance(candidates, slots),
            [slots.state, slots.scores, slots.history, slots.cache_indirection],
        )
        if beams > 1:
            lengths, scores = rig.place(torch.zeros(count), torch.int32), rig.place(torch.full((count,), -torch.inf))
            finished = Hypotheses(torch.zeros_like(slots.history), lengths, scores)
            advance = AdvanceBeams(candidates, slots, beams, finished)
            results += [finished.tokens, finished.lengths, finished.scores]
        logits, may_sample = rig.output(count, vocabulary), any(own.get("do_sample") for own in params)
        program = rig.backend.compile(
            [Sample(logits, rig.output(count, vocabulary), slots, candidates, may_sample), advance]
        )
        for _ in range(steps + 1):  # the last finds every slot done
            logits.copy_(rig.normal(count, vocabulary) + 4 * (torch.arange(vocabulary) < 5))
            program()
        rig.run()
        return results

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
    rules = RULES[name] | {"top_k": 0, "top_p": 1.0}
    check(backend, search_case(rules, vocabulary=53, steps=4, end_tokens=(0, 4, 2)))


@pytest.mark.parametrize("name", ["penalties", "top-k and top-p", "beams"])
def test_a_real_vocabulary(compiled_backend, name):
    check(compiled_backend, search_case(RULES[name], vocabulary=32128, steps=5))


def test_beams_longer_than_a_block_of_columns(compiled_backend):
    check(compiled_backend, search_case({"num_beams": 3}, vocabulary=53, steps=70))


def sample_once(backend, logits, num_beams=1, **params):
    rig = Rig(backend, seed=0)
    keys = rig.integers(-(2**31), 2**31 - 1, len(logits))
    slots, candidates = (
        rig.slots(len(logits), 4, params=[params], random_key=keys),
        new_candidates(rig, len(logits), num_beams),
    )
    rig.run(Sample(rig.rows(logits), rig.output(*logits.shape), slots, candidates, params.get("do_sample", False)))
    return candidates


def test_ties_go_to_the_lowest_id(backend):
    logits = torch.zeros(1, 100)
    logits[0, [90, 37, 53]] = 1
    assert sample_once(backend, logits, num_beams=2).tokens.tolist() == [[37, 53, 90, 0]]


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
