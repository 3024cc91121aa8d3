"""Plain greedy search screens a Q8_0 head. No other search does, whatever runs beside it."""

import random

import pytest
from support.checkpoints import add_word_tokenizer, random_t5

from pentode.backends.cpu import CpuBackend
from pentode.formats import Q8_0
from pentode.runtime.engine.drafter import Drafter
from pentode.runtime.load import load_on

LENGTH = {"min_new_tokens": 12, "max_new_tokens": 12}
UNSCREENED = [
    {"do_sample": True, "seed": 0},
    {"num_beams": 2},
    {"repetition_penalty": 1.5},
    {"no_repeat_ngram_size": 2},
    {"suppress_tokens": [*range(2, 4000)]},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With the whole head and no drafts, and as users have it."""
    model = random_t5(folder := tmp_path_factory.mktemp("model"), vocab_size=4200)
    for block in model.decoder.block:  # so that a source can hold its own answer
        block.layer[1].EncDecAttention.o.weight *= 0.01
    model.save_pretrained(folder)
    add_word_tokenizer(folder, 4204)
    whole = CpuBackend()
    whole.screens, whole.most_forks = False, 0
    return [load_on(backend, folder, Q8_0) for backend in (whole, CpuBackend())]


def sources_of(count):
    draw = random.Random(0)
    return [draw.choices(range(2, 4200), k=20) for _ in range(count)]


def test_the_ids_stay_and_the_scores_move_a_little(models):
    for whole, screened in zip(*(model.generate(sources_of(8), **LENGTH) for model in models), strict=True):
        assert whole.ids == screened.ids
        assert whole.logprobs != screened.logprobs == pytest.approx(whole.logprobs, abs=0.02)


def test_a_stop_string_keeps_the_screened_head(models):
    (whole,), (screened,) = (model.generate(sources_of(1), **LENGTH) for model in models)
    (stopped,) = models[1].generate(sources_of(1), stop=screened.text.split()[-1], **LENGTH)
    assert (stopped.finish_reason, stopped.ids) == ("stop", screened.ids[: (count := len(stopped.ids))])
    assert stopped.logprobs == screened.logprobs[:count] != whole.logprobs[:count]


def test_screened_and_other_requests_share_a_batch(models):
    whole, screened = models
    calls = list(zip(sources_of(10), [x for options in UNSCREENED for x in ({}, options)], strict=True))
    wanted = [(whole if options else screened).generate([source], **LENGTH, **options) for source, options in calls]
    requests = [screened.submit(source, **LENGTH, **options) for source, options in calls]
    assert [request.result() for request in requests] == wanted


def test_drafts_change_no_bit_of_a_screened_answer(models, monkeypatch):
    screened, drafted, step = models[1], [], Drafter.step
    source = screened.generate([[5]], **LENGTH)[0].ids
    monkeypatch.setattr(Drafter, "step", lambda *_: 0)
    wanted = screened.generate([source], **LENGTH)
    monkeypatch.setattr(Drafter, "step", lambda *arguments: (drafted.append(step(*arguments)), drafted[-1])[1])
    assert screened.generate([source], **LENGTH) == wanted
    assert any(drafted)
