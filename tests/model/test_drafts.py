"""Drafts from the source save steps, and change no bit of an answer."""

import random

import pytest
import torch
from support.checkpoints import add_word_tokenizer, random_t5

from pentode.backends.cpu import CpuBackend
from pentode.formats import Q4_0
from pentode.runtime.engine.batch import Batch
from pentode.runtime.engine.kv_cache import KVCache
from pentode.runtime.load import load_on

LONG = {"min_new_tokens": 24, "max_new_tokens": 24, "repetition_penalty": 3.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The source sways the scores but seldom the tokens, so it can hold its own answer."""
    model = random_t5(folder := tmp_path_factory.mktemp("model"), vocab_size=96, eos_token_id=2, pad_token_id=1)
    for block in model.decoder.block:
        block.layer[1].EncDecAttention.o.weight *= 1e-3
    model.save_pretrained(add_word_tokenizer(folder))
    return folder


@pytest.fixture(scope="module")
def models(folder):
    return without_and_with_drafts(folder)


def without_and_with_drafts(folder, quant=None):
    plain = CpuBackend()
    plain.most_forks = 0
    return [load_on(backend, folder, quant) for backend in (plain, CpuBackend())]


@pytest.fixture
def steps(monkeypatch):
    steps, step = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda *arguments: steps.append(step(*arguments)))
    return steps


def edited(ids, draw):
    """With about one token in eight dropped, doubled or replaced."""
    return [
        x for token in ids for x in draw.choices([[token], [], [token] * 2, [draw.randrange(3, 90)]], [21, 1, 1, 1])[0]
    ]


def words(ids):
    return " ".join(f"w{token}" for token in ids)


def controls(ids):
    """Each takes effect partway through these ids, and so in the middle of a draft."""
    ids = [token for token in ids if 3 <= token < 92]
    return {
        "none": {},
        "a short limit": {"min_new_tokens": 0, "max_new_tokens": 9, "forced_eos_token_id": 2},
        "an end token": {"min_new_tokens": 0, "eos_token_id": ids[10]},
        "a late end token": {"min_new_tokens": 12, "eos_token_id": [ids[6], ids[15]]},
        "decay": {"min_new_tokens": 0, "exponential_decay_length_penalty": (9, 1.5)},
        "n-grams": {"repetition_penalty": 1.0, "no_repeat_ngram_size": 2},
        "biases": {
            "bad_words_ids": [ids[5:8]],
            "sequence_bias": [[[*ids[2:4], 50], 1.0]],
            "suppress_tokens": ids[9:10],
        },
        "first tokens": {"forced_bos_token_id": 7, "begin_suppress_tokens": ids[:2]},
        "source penalty": {"encoder_repetition_penalty": 1.01},
        "prefix": {"prefix": ids[:5]},
        "stop": {"stop": words(ids[8:12])},
        "choices": {"min_new_tokens": 0, "choices": [words([*ids[:9], n, *ids[9:14]]) for n in range(3, 9)]},
    }


@pytest.mark.parametrize("name", controls(range(24)))
def test_every_control_works_in_fewer_steps(models, steps, name):
    plain, drafting = models
    options = LONG | controls(plain.generate([[5]], **LONG)[0].ids)[name]
    ids, draw = plain.generate([[5]], **options)[0].ids, random.Random(0)
    sources, counts, answers = [[*ids, 9, 9], *([*edited(ids, draw), 2] for _ in range(3))], [], []
    for model in plain, drafting:
        steps.clear()
        answers.append([model.generate([source], **options) for source in sources])
        counts.append(len(steps))
    assert answers[0] == answers[1]
    assert counts[1] < 0.8 * counts[0]


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "seed": 0, "temperature": 0.01},
        {"num_beams": 2},
        {"encoder_no_repeat_ngram_size": 9},
        {"prefix_allowed_tokens_fn": lambda *_: range(96)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_some_options_turn_drafts_off(models, steps, options):
    source = models[0].generate([[5]], **LONG)[0].ids
    steps.clear()
    assert models[1].generate([source], **LONG, **options) == (
        answers := models[0].generate([source], **LONG, **options)
    )
    assert len(steps) >= 2 * len(answers[0].ids)


@pytest.mark.parametrize("quant", [None, Q4_0], ids=["float32", "q4_0"])
def test_requests_that_come_and_go_beside_drafts(folder, quant, monkeypatch):
    plain, drafting = without_and_with_drafts(folder, quant)
    draw, moves, rearrange = random.Random(1), [], KVCache.rearrange
    monkeypatch.setattr(KVCache, "rearrange", lambda *arguments: (moves.append(1), rearrange(*arguments))[1])
    ids = plain.generate([[5]], **LONG | {"max_new_tokens": 60, "min_new_tokens": 60})[0].ids
    calls = []
    for _ in range(40):
        length, sampling = draw.choice([3, 20, 60, 300]), draw.choice([{}, {}, {}, {"do_sample": True, "seed": 1}])
        options = LONG | sampling | {"max_new_tokens": length, "min_new_tokens": min(length, 60)}
        calls.append((edited(ids * draw.choice([1, 4]), draw), options))
    wanted = [plain.generate([source], **options) for source, options in calls]
    requests, moves[:] = [], []
    for source, options in calls:
        requests.append(drafting.submit(source, **options))
        requests[max(len(requests) - draw.randint(2, 5), 0)].result()
    assert [request.result() for request in requests] == wanted
    assert moves


def test_a_stream_gets_every_drafted_token(models):
    (wanted,) = models[0].generate([source := models[0].generate([[5]], **LONG)[0].ids], **LONG)
    assert "".join(models[1].stream(torch.tensor(source), **LONG)) == wanted.text
