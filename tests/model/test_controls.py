"""Decoding controls: transformers' own against transformers, and Pentode's against what they promise."""

import json
import random
import subprocess
import sys
import threading

import pytest
import torch
from support.checkpoints import add_word_tokenizer, ending_t5

import pentode
from pentode.backends.cpu import CpuBackend
from pentode.runtime.engine.batch import Batch

SOURCES = [[5, 9, 33, 1], [40, 41, 7, 7, 7, 20, 63, 12, 1], [66, 1]]
SEARCHES = {"greedy": {}, "beams": {"num_beams": 3, "num_return_sequences": 2}}
SAMPLING = {"do_sample": True, "seed": 0, "temperature": 3.0, "top_k": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("t5")


@pytest.fixture(scope="module")
def reference(folder):
    model = ending_t5(folder)
    add_word_tokenizer(folder, 74)
    described = json.loads((folder / "tokenizer.json").read_text())
    described["post_processor"]["special_tokens"]["</s>"]["ids"] = [1]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return model


@pytest.fixture
def model(folder, reference, device):
    return pentode.load(folder, device=device, dtype="float32")


def random_controls(draw, usual):
    """They name the tokens that the model would otherwise write, so that each one matters."""

    def run(longest):
        ids = draw.choice(usual)
        return ids[(first := draw.randrange(len(ids))) : first + draw.randint(1, longest)]

    banned = [token for _ in range(3) for token in run(1) if token != 1]
    return {
        "eos_token_id": list({1, *run(1), *run(1)}),
        "forced_bos_token_id": draw.choice([x for x in range(2, 70) if x not in banned]),
        "forced_eos_token_id": 1,
        "suppress_tokens": banned or [0],
        "begin_suppress_tokens": [ids[0] for ids in usual],
        "bad_words_ids": [run(3) for _ in range(5)],
        "sequence_bias": [[run(3), draw.uniform(-6, 4)] for _ in range(6)],
        "encoder_repetition_penalty": draw.choice([0.5, 2.5]),
        "encoder_no_repeat_ngram_size": draw.choice([1, 2, 3]),
        "exponential_decay_length_penalty": (draw.randint(0, 5), 1.4),
        "renormalize_logits": True,
        "repetition_penalty": 1.5,
        "no_repeat_ngram_size": 2,
        "min_length": draw.randint(2, 9),
    }


def assert_as_theirs(model, reference, sources=SOURCES, prefix=(), **options):
    results = iter(model.generate(sources, prefix=prefix, **options))
    ends, function = options.get("eos_token_id", [1]), options.get("prefix_allowed_tokens_fn")
    for index, source in enumerate(sources):
        own = options | {"prefix_allowed_tokens_fn": function and (lambda _, ids, index=index: function(index, ids))}
        start, extras = torch.tensor([[0, *prefix]]), {"return_dict_in_generate": True, "output_scores": True}
        wanted = reference.generate(torch.tensor([source]), decoder_input_ids=start, **extras, **own)
        for place, ids in enumerate(wanted.sequences[:, 1:].tolist()):
            result = next(results)
            length = next((i + 1 for i, token in enumerate(ids) if token in ends and i >= len(prefix)), len(ids))
            assert result.ids == ids[:length], options
            logits = reference(torch.tensor([source]), labels=torch.tensor([result.ids])).logits[0]
            assert result.logprobs == pytest.approx(
                logits.log_softmax(-1)[range(length), result.ids].tolist(), abs=2e-4
            )
            score = float(wanted.sequences_scores[place]) if "num_beams" in options else sum(result.logprobs)
            assert result.score == pytest.approx(score, rel=1e-4, abs=1e-4)
    assert next(results, None) is None


@pytest.mark.parametrize("search", SEARCHES)
def test_each_control_gives_transformers_ids(model, reference, search):
    pytest.importorskip("transformers", "5.27", "5.17 gives the encoder's repetition penalty only to the first beam")
    options = SEARCHES[search] | {"max_length": 12}
    sources = [*SOURCES, [*range(2, 60), 1]]
    usual = [answer.ids for answer in model.generate(sources, **options)]
    controls, idle = random_controls(random.Random(1), usual) | {"encoder_no_repeat_ngram_size": 1}, []
    for name, value in controls.items():
        assert_as_theirs(model, reference, sources, **options, **{name: value})
        idle += [name] * ([answer.ids for answer in model.generate(sources, **options, **{name: value})] == usual)
    assert set(idle) <= {"renormalize_logits", "min_length"}


@pytest.mark.parametrize("search", SEARCHES)
def test_controls_in_combination_and_after_a_prefix(model, reference, search):
    pytest.importorskip("transformers", "5.27", "5.17 passes over a biased sequence that starts with the start token")
    draw, usual = random.Random(2), [answer.ids for answer in model.generate(SOURCES, max_new_tokens=9, num_beams=2)]
    for _ in range(12):
        options = {name: value for name, value in random_controls(draw, usual).items() if draw.random() < 0.6}
        options |= draw.choice([{"max_length": 14}, {"max_new_tokens": 11}]) | SEARCHES[search]
        assert_as_theirs(model, reference, SOURCES[:2], prefix=draw.choice([[], [8], [30, 4, 30]]), **options)


@pytest.mark.parametrize("beams", [1, 3])
def test_min_p_keeps_the_tokens_that_theirs_does(model, reference, beams):
    options = {"do_sample": True, "max_new_tokens": 1, "temperature": 2.0, "top_k": 0, "min_p": 0.3}
    scores = reference.generate(
        torch.tensor(SOURCES[:1]), return_dict_in_generate=True, output_scores=True, **options
    ).scores
    kept = set(scores[0][0].isfinite().nonzero()[:, 0].tolist())
    count = {"num_return_sequences": min(beams, len(kept)), "num_beams": beams}
    assert {answer.ids[0] for answer in model.generate(SOURCES[:1] * 300, seed=0, **count, **options)} <= kept
    assert {answer.ids[0] for answer in model.generate(SOURCES[:1] * 900, seed=0, **options)} == kept
    assert 1 < len(kept) < 50


def test_controls_are_a_checkpoints_defaults_and_a_gguf_keeps_them(model, reference, folder, tmp_path):
    usual = [answer.ids for answer in model.generate(SOURCES, max_new_tokens=9)]
    controls = random_controls(random.Random(3), usual) | {"max_length": 13, "num_beams": 2}
    wanted = model.generate(SOURCES, **controls)
    controls["sequence_bias"] = {tuple(ids): bias for ids, bias in controls["sequence_bias"]}
    (own := pentode.load(folder, device=model.device, dtype="float32", generation_config=controls)).save(
        tmp_path / "m.gguf"
    )
    for loaded in (own, pentode.load(tmp_path / "m.gguf", device=model.device, dtype="float32")):
        assert [answer.ids for answer in loaded.generate(SOURCES)] == [answer.ids for answer in wanted] != usual


def test_a_forced_end_is_a_cut_answer(model):
    (answer,) = model.generate(SOURCES[0], min_new_tokens=4, max_new_tokens=4, forced_eos_token_id=1)
    assert (answer.ids[-1], answer.finish_reason) == (1, "length")


def test_each_input_has_its_own_prefix_read_in_one_pass(model, monkeypatch):
    steps, step = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda *arguments: steps.append(step(*arguments)))
    prefixes, options = ["w8 w9 " * 200, None, model.tokenize("w30")], {"min_new_tokens": 3, "max_new_tokens": 3}
    answers = model.generate(SOURCES, prefix=prefixes, **options)
    assert [answer.ids[:-3] for answer in answers] == [[8, 9] * 200 + model.tokenize("w9 ")[1:-1], [], [30]]
    assert (answers[0].text[:8], len(steps) <= 3) == ("w8 w9 w8", True)
    for answer, logprobs in zip(answers, model.score(SOURCES, [answer.ids for answer in answers]), strict=True):
        assert answer.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)
    assert "".join(model.stream(SOURCES[2], prefix="w30", **options)) == answers[2].text


@pytest.mark.parametrize("search", [{}, SAMPLING], ids=["greedy", "sampling"])
def test_a_stop_string_ends_the_answer_where_it_first_appears(model, search):
    draw, options = random.Random(0), search | {"min_new_tokens": 12, "max_new_tokens": 12}
    for source in SOURCES:
        (whole,) = model.generate(source, **options)
        for _ in range(6):
            stops = [whole.text[(first := draw.randrange(len(whole.text))) : first + draw.randint(1, 9)], "never"]
            (answer,) = model.generate(source, stop=stops, **options)
            assert (answer.text, answer.finish_reason) == (whole.text.split(stops[0])[0], "stop")
            assert answer.ids == next(whole.ids[:n] for n in range(13) if stops[0] in model.detokenize(whole.ids[:n]))
            assert "".join(model.stream(source, stop=stops, **options)) == answer.text


def test_a_stop_string_ends_a_beam_as_an_end_token_would(model):
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 12, "min_new_tokens": 0}
    token = next(x for x in model.generate(SOURCES[0], **options)[0].ids[1:] if x >= 10)
    stopped = model.generate(SOURCES, stop=f"w{token}", **options)
    assert [x.ids for x in stopped] == [x.ids for x in model.generate(SOURCES, eos_token_id=[1, token], **options)]
    assert any(x.ids[-1] == token for x in stopped)
    assert all(f"w{token}" not in x.text for x in stopped)


def test_a_stop_string_in_the_prefix_does_not_count(model):
    (answer,) = model.generate(
        SOURCES[0], prefix="w50", stop="w50", suppress_tokens=[50], min_new_tokens=3, max_new_tokens=3
    )
    assert (len(answer.ids), answer.text[:3], answer.finish_reason) == (4, "w50", "length")


def trie_function(model, choices, skipped=0):
    sequences = [model.tokenize(choice) for choice in choices]
    return lambda _, ids: (
        [x[n] for x in sequences if x[: (n := len(ids) - 1 - skipped)] == ids[1 + skipped :].tolist() and x[n:]] or [0]
    )


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("prefix", [[], [8, 9]])
def test_choices_are_what_a_trie_gives_transformers(model, reference, search, prefix):
    draw = random.Random(0)
    choices = [" ".join(f"w{draw.randint(3, 12)}" for _ in range(draw.randint(1, 4))) for _ in range(60)]
    options = SEARCHES[search] | {"prefix": prefix, "max_new_tokens": 6, "length_penalty": 1.0}
    function = trie_function(model, choices, len(prefix))
    assert_as_theirs(model, reference, prefix_allowed_tokens_fn=function, **options)
    answers = model.generate(SOURCES, choices=choices, **options)
    assert [x.ids for x in answers] == [
        x.ids for x in model.generate(SOURCES, prefix_allowed_tokens_fn=function, **options)
    ]
    assert all(x.text.removeprefix("w8 w9 " * bool(prefix)) in choices and x.finish_reason == "stop" for x in answers)


def test_beams_list_every_choice_once_as_it_was_written(model):
    choices = ["w5", "w5 w6 w7 w8 w9", "w9 é"]
    answers = model.generate(SOURCES[0], choices=choices, num_beams=8, num_return_sequences=3, early_stopping=True)
    sums = [float(x.sum()) for x in model.score([SOURCES[0]], [model.tokenize(x) for x in choices])]
    assert [x.text for x in answers] == sorted(choices, key=lambda choice: -sums[choices.index(choice)])
    assert "".join(model.stream(SOURCES[0], choices=choices[2:])) == "w9 é"


def test_a_hundred_thousand_choices(model):
    choices = [f"w{3 + n % 60} w{3 + n // 60 % 60} w{3 + n // 3600}" for n in range(100_000)]
    answers = model.generate(SOURCES, choices=choices, num_return_sequences=20, **SAMPLING)
    assert len({x.text for x in answers}) > 30
    assert {x.text for x in answers} <= set(choices)
    assert all(x.ids == model.tokenize(x.text) for x in answers)


def test_a_slow_or_failing_function_holds_up_no_other_request(model):
    asked, released, options = threading.Event(), threading.Event(), {"min_new_tokens": 30, "max_new_tokens": 30}

    def function(index, ids):
        if len(ids) == 3:
            asked.set()
            assert released.wait(60)
            raise KeyError("mine")
        return torch.tensor([7])

    wanted = model.generate(SOURCES, **options)
    request = model.submit(SOURCES[0], prefix_allowed_tokens_fn=function)
    assert asked.wait(60)
    assert [x.ids for x in model.generate(SOURCES, **options)] == [x.ids for x in wanted]
    other = model.submit(SOURCES[0], **options)
    released.set()
    with pytest.raises(KeyError, match="mine"):
        request.result(60)
    assert other.result(60)[0].ids == wanted[0].ids


def test_sequences_that_wait_for_a_function_leave_most_of_the_batch_to_others(folder, reference, monkeypatch):
    monkeypatch.setattr(CpuBackend, "max_slots", 8)
    model, asked, released = pentode.load(folder, device="cpu"), threading.Event(), threading.Event()

    def function(index, ids):
        asked.set()
        assert released.wait(60)
        return [7]

    options = {"max_new_tokens": 2, "prefix_allowed_tokens_fn": function}
    requests = [model.submit(SOURCES[0], num_return_sequences=20, **SAMPLING, **options) for _ in range(12)]
    assert asked.wait(60)
    assert len(model.submit(SOURCES[1], max_new_tokens=3, num_return_sequences=9, **SAMPLING).result(20)) == 9
    released.set()
    assert [x.ids for request in requests for x in request.result(60)] == [[7, 7]] * 240


def test_a_function_that_never_returns_does_not_hold_up_exit(folder, reference):
    script = f"""if True:
        import threading, pentode
        asked = threading.Event()
        model = pentode.load({str(folder)!r}, device="cpu")
        model.submit([5, 1], prefix_allowed_tokens_fn=lambda *_: (asked.set(), threading.Event().wait()))
        assert asked.wait(60)"""
    assert subprocess.run([sys.executable, "-c", script], timeout=100).returncode == 0


def test_what_people_have_in_hand(model):
    repeated = model.generate(SOURCES[0], prefix=[9], max_new_tokens=2, prefix_allowed_tokens_fn=lambda _, x: [x[-1]])
    assert repeated[0].ids == [9, 9, 9]
    wanted = model.generate(SOURCES[0], max_new_tokens=3)[0].ids
    assert model.generate([*torch.tensor(SOURCES[0])], max_new_tokens=3)[0].ids == wanted
    assert model.submit({"input_ids": [SOURCES[0]]}, max_new_tokens=3).result(60)[0].ids == wanted
    assert model.generate([SOURCES[0]] * 2, prefix=[float("nan"), "w5"], max_new_tokens=3)[0].ids == wanted
    assert model.generate(SOURCES[0], prefix="w5", choices=[" w6"])[0].text == "w5 w6"


def test_the_function_may_call_the_model(model):
    def function(index, ids):
        return model.generate(SOURCES[index], prefix=ids[1:], max_new_tokens=1)[0].ids[-1:]

    got, wanted = (model.generate(SOURCES, max_new_tokens=4, prefix_allowed_tokens_fn=x) for x in (function, None))
    assert [x.ids for x in got] == [x.ids for x in wanted]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        *(
            ({name: [70]}, f"{name} holds id 70, outside")
            for name in ("eos_token_id", "suppress_tokens", "forced_bos_token_id")
        ),
        ({"bad_words_ids": [[5, -1]]}, "bad_words_ids holds id -1"),
        ({"bad_words_ids": [5]}, "a list of lists of ids"),
        ({"bad_words_ids": [[]]}, "from 1 to 1,024 ids"),
        ({"sequence_bias": {(70,): 1.0}}, "sequence_bias holds id 70"),
        ({"sequence_bias": {(5,): float("nan")}}, "each bias"),
        ({"prefix": [5, 99]}, "the prefix holds id 99"),
        ({"prefix": ["w5", "w6"]}, "one for each of the 1 inputs"),
        ({"prefix": [5] * 9, "max_length": 10}, r"9 tokens, and max_length \(10\) leaves no room"),
        ({"prefix": [5] * 16384}, "the limit is 16384"),
        ({"choices": []}, "from 1 to 100,000 texts"),
        ({"choices": "w5"}, "a list of strings"),
        ({"choices": ["w50 é", "w50 ü"]}, "cannot tell the choices 'w50 é' and 'w50 ü' apart"),
        ({"choices": ["w5", "东京"]}, "cannot write '东京'"),
        ({"choices": ["w5 " * 20_000]}, "the limit is 16384"),
        ({"use_cache": True}, "leave it out"),
        ({"choices": ["w5 w6"], "max_new_tokens": 2}, "a choice has 3 tokens"),
        ({"choices": ["w5"], "num_beams": 2, "num_return_sequences": 2}, "exceeds the number of choices"),
        ({"choices": ["w5"], "suppress_tokens": [5]}, "ban every token"),
        ({"stop": ""}, "not empty"),
        ({"suppress_tokens": range(70)}, "ban every token"),
        ({"suppress_tokens": range(70), "num_beams": 2, **SAMPLING, "top_p": 0.5}, "ban every token"),
        ({"suppress_tokens": range(4, 70), "no_repeat_ngram_size": 1, "min_new_tokens": 9}, "ban every token"),
        ({"suppress_tokens": [5], "forced_bos_token_id": 5}, "forces the token 5"),
        ({"prefix_allowed_tokens_fn": lambda *_: []}, "ban every token"),
        ({"prefix_allowed_tokens_fn": lambda *_: [70]}, "prefix_allowed_tokens_fn holds id 70"),
        ({"prefix_allowed_tokens_fn": lambda *_: None}, "must be a token's id"),
        ({"max_length": 5, "min_length": 9}, r"min_length \(9\) exceeds max_length \(5\)"),
        ({"num_beam": 2}, "no option num_beam: did you mean num_beams"),
        ({"beam_size": 2}, "did you mean num_beams"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_controls_get_one_error_and_spoil_no_other_request(model, options, said):
    usual = {"min_new_tokens": 20, "max_new_tokens": 20}
    other = model.submit(SOURCES[1], **usual)
    with pytest.raises(pentode.PentodeError, match=said):
        model.generate(SOURCES[:1], **options)
    assert other.result(60)[0].ids == model.generate(SOURCES[1:2], **usual)[0].ids
