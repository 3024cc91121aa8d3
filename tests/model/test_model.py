"""The Model's methods, as a user meets them."""

import pickle
import random

import numpy as np
import pytest
import torch
from support.checkpoints import TINY, add_word_tokenizer, copy_of_tiny
from support.rig import assert_close

import pentode

SAMPLING = {"do_sample": True, "temperature": 3.0, "max_new_tokens": 12}


@pytest.fixture
def model(tmp_path, device):
    return pentode.load(add_word_tokenizer(copy_of_tiny(tmp_path)), device=device, dtype="float32")


def ids_of(results):
    return [result.ids for result in results]


def test_every_form_of_input_gives_the_same_answer(model):
    wanted = model.generate("w7 w8", max_new_tokens=5)
    assert wanted[0].text == model.detokenize(wanted[0].ids) != ""
    for inputs in (["w7 w8"], ("w7 w8",), [[7, 8, 2]], torch.tensor([[7, 8, 2]]), [np.array([7, 8, 2])]):
        assert model.generate(inputs, max_new_tokens=5) == wanted


def test_padding_at_either_end_is_dropped(model):
    """Its pad id is 1."""
    padded, plain = (
        torch.tensor([[7, 2, 1, 1], [1, 1, 7, 2], [1, 7, 8, 1], [7, 1, 8, 2]]),
        [[7, 2], [7, 2], [7, 8], [7, 1, 8, 2]],
    )
    assert model.generate(padded, max_new_tokens=5) == model.generate(plain, max_new_tokens=5)
    assert model.generate([[7, 8, 2]], max_new_tokens=5) != model.generate(plain[3:], max_new_tokens=5)
    assert [*model.stream([1, 7, 2, 1], max_new_tokens=5)] == [*model.stream([7, 2], max_new_tokens=5)] != []
    labels = [[7, 2, -100, -100], [-100, 1, 7, 2], [1, 7, 8, 1], [7, 1, 8, 2]]
    assert torch.equal(torch.cat(model.score(padded, labels)), torch.cat(model.score(plain, plain)))
    assert model.encode(padded).shape[1] == len(model.logits(padded[0], padded[0])) == 4
    assert not torch.equal(model.encode(padded[:1])[0, :2], model.encode(plain[:1])[0])


def test_an_end_token_that_is_also_the_pad_stays(tmp_path):
    model = pentode.load(copy_of_tiny(tmp_path), device="cpu", generation_config={"pad_token_id": 2})
    wanted = model.logits([7, 2], [9, 2]).log_softmax(-1)[[0, 1], [9, 2]]
    assert torch.equal(model.score([[2, 7, 2, 2]], [[9, 2, 2, -100]])[0], wanted)


def test_special_tokens_can_be_kept(model):
    assert model.detokenize([5, 2], skip_special_tokens=False) == "w5</s>"
    kept = {
        "skip_special_tokens": False,
        "do_sample": True,
        "temperature": 1e3,
        "top_k": 0,
        "seed": 0,
        "max_new_tokens": 600,
    }
    (result,) = model.generate("w5", **kept)
    assert "".join(model.stream("w5", **kept)) == result.text
    assert result.text.endswith("</s>")


def test_text_that_the_vocabulary_lacks_is_reported_once(model, caplog):
    model.generate(" ".join(["w5"] * 20 + ["?"]), max_new_tokens=1)
    assert not caplog.text
    model.generate(["w5 w6 今天天气很好", "你好"], max_new_tokens=1)
    assert caplog.text.count("cannot read") == 1
    assert "今天" not in caplog.text


def test_large_logits_are_an_ordinary_tensor(model):
    logits = model.logits([7, 2], [5] * 16384)
    first = logits[0].clone()
    assert torch.equal(logits.resize_(20000, 96)[0], first)


def test_no_inputs(model):
    assert model.generate([]) == model.score([], []) == []
    assert model.encode([]).shape == (0, 0, 32)


def test_text_is_never_cut_short(model):
    assert model.tokenize("w5 " * 40 + "w6") == [5] * 40 + [6, 2]


def test_spare_ids_have_no_text(model):
    assert model.detokenize([5, 95, 2, 6]) == "w5 w6"


def test_many_inputs_come_back_in_order(model):
    draw = random.Random(0)
    sources = [[draw.randrange(2, 96) for _ in range(draw.randint(1, 90))] for _ in range(300)]
    together = model.generate(sources, max_new_tokens=6)
    encoded, scored = model.encode(sources), model.score(sources, ids_of(together))
    for index in range(0, 300, 23):
        (alone,) = model.generate([sources[index]], max_new_tokens=6)
        assert together[index].ids == alone.ids
        assert float(scored[index].sum()) == pytest.approx(alone.score, abs=1e-3)
        assert_close(encoded[index, : len(sources[index])], model.encode([sources[index]])[0], 1e-5)


def test_a_seed_repeats_and_ignores_the_neighbours(model):
    first = model.generate(["w3", "w4 w5"], seed=7, num_return_sequences=3, **SAMPLING)
    assert len({tuple(ids) for ids in ids_of(first)}) == 6
    again = model.generate(["w3", "w9 w9 w9 w9", "w1"], seed=7, num_return_sequences=3, **SAMPLING)
    assert ids_of(again[:3]) == ids_of(first[:3])
    assert ids_of(model.generate("w3", seed=8, **SAMPLING)) != ids_of(first[:1])


def test_without_a_seed_pytorchs_generator_decides(model):
    torch.manual_seed(1)
    first, second = (model.generate("w3", **SAMPLING) for _ in range(2))
    torch.manual_seed(1)
    assert model.generate("w3", **SAMPLING) == first != second


@pytest.mark.parametrize(
    "options", [{"max_new_tokens": 30, "min_new_tokens": 30}, {"seed": 1, "min_new_tokens": 9, **SAMPLING}], ids=str
)
def test_a_stream_joins_to_the_answer(model, options):
    pieces = list(model.stream("w7 w8", **options))
    assert len(pieces) > 1
    assert "".join(pieces) == model.generate("w7 w8", **options)[0].text


def test_streams_may_interleave_and_be_abandoned(model):
    options = {"max_new_tokens": 30, "min_new_tokens": 30}
    wanted = model.generate("w7", **options)[0].text
    kept, abandoned = model.stream("w7", **options), model.stream("w60", **options)
    start = next(kept)
    next(abandoned)
    abandoned.close()
    model.generate("w33", **options)
    assert start + "".join(kept) == wanted


def test_a_long_input(model):
    source = [random.Random(index).randrange(96) for index in range(8192)]
    (result,) = model.generate([source], max_new_tokens=4, min_new_tokens=4)
    assert result.score == pytest.approx(float(model.score([source], [result.ids])[0].sum()), abs=1e-3)


def test_torch_settings_change_nothing(model):
    wanted = model.generate("w7", seed=0, num_beams=2, **SAMPLING)
    with torch.inference_mode():
        assert model.generate("w7", seed=0, num_beams=3, **SAMPLING) != wanted
    assert model.generate("w7", seed=0, num_beams=3, **SAMPLING) != wanted  # in buffers made under inference mode
    torch.set_default_dtype(torch.float64)
    try:
        assert model.generate("w7", seed=0, num_beams=2, **SAMPLING) == wanted
        assert model.logits([7, 2], [5]).dtype == torch.float32
        assert model.embed("w7", pooling="mean").dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("call", "error", "said"),
    [
        (lambda m: m.generate([[5, 96]]), ValueError, "input 0 holds id 96, outside the vocabulary"),
        (lambda m: m.encode([[5], [-1]]), ValueError, "input 1 holds id -1"),
        (lambda m: m.logits([5], [2**40]), ValueError, "target_ids holds id"),
        (lambda m: m.score([[5]], [[5, -100, 2]]), ValueError, "target 0 holds id -100"),
        (lambda m: m.score([[5]], [[-100, 1]]), ValueError, "target 0 holds only padding"),
        (lambda m: m.generate([[5, 2]], attention_mask=[[0, 0]]), ValueError, "hides all of input 0"),
        (lambda m: m.detokenize([96]), ValueError, "outside the vocabulary"),
        (lambda m: m.generate([[]]), ValueError, "is empty"),
        (lambda m: m.generate([[5] * 16385]), ValueError, "16385 tokens and the limit is 16384"),
        (lambda m: m.generate("w5 " * 10**7), ValueError, "characters and the limit is"),
        (lambda m: m.generate("\udcff"), ValueError, "not valid Unicode"),
        (lambda m: m.generate({"w5", "w6"}), TypeError, "a list of id lists, not set"),
        (lambda m: m.generate(None), TypeError, "takes its inputs once"),
        (lambda m: m.generate([b"w5"]), TypeError, "not bytes"),
        (lambda m: m.generate([[5.0]]), TypeError, "ids must be integers"),
        (lambda m: m.tokenize(["w5"]), TypeError, "one string"),
        (lambda m: m.score(["w5", "w6"], ["w7"] * 3), ValueError, "one target for each input"),
        (lambda m: m.encode([[5, 2]], [[1]]), ValueError, "a value for each of its tokens"),
        (lambda m: m.encode([[5, 2]], [[1, 2]]), ValueError, "only 1"),
        (lambda m: m.stream("w5", num_beams=2), ValueError, "one beam"),
        (lambda m: m.stream("w5", beams=2), TypeError, "no option beams"),
        (pickle.dumps, TypeError, "cannot be pickled"),
        (lambda m: m.stream([96]), ValueError, "outside the vocabulary"),
    ],
)
def test_bad_input(tmp_path, call, error, said):
    model = pentode.load(add_word_tokenizer(copy_of_tiny(tmp_path)), device="cpu")
    with pytest.raises(error, match=said) as caught:
        call(model)
    assert isinstance(caught.value, pentode.PentodeError)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 10**9},
        {"max_new_tokens": 2.5},
        {"min_new_tokens": 300},
        {"num_beams": 0},
        {"num_beams": 49},
        {"num_beams": True},
        {"num_return_sequences": 2},
        {"num_return_sequences": 3, "num_beams": 2, "do_sample": True},
        {"temperature": 0.0, "do_sample": True},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": -1},
        {"repetition_penalty": 0},
        {"no_repeat_ngram_size": -1},
        {"length_penalty": float("inf")},
        {"early_stopping": "sometimes"},
        {"do_sample": "no"},
        {"seed": "lucky"},
    ],
    ids=str,
)
def test_impossible_options_are_named(options):
    with pytest.raises(pentode.PentodeError, match=next(iter(options))):
        pentode.load(TINY, device="cpu").generate([[5, 2]], **options)


def test_text_needs_a_tokenizer(tmp_path):
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        pentode.load(TINY, device="cpu").generate("w5")
    borrowed = add_word_tokenizer(tmp_path) / "tokenizer.json"
    assert pentode.load(TINY, device="cpu", tokenizer=borrowed).tokenize("w5") == [5, 2]
