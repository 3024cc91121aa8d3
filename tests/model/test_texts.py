"""Inputs in the forms that people have them, and texts that are cut or split."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from support.checkpoints import add_word_tokenizer, copy_of_tiny

import pentode
from pentode.runtime.splitting import split

TEXTS = ["w5 w9 w33", "w40 w41 w7 w7 w7 w20", "w66"]
SHORT = {"min_new_tokens": 3, "max_new_tokens": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_word_tokenizer(copy_of_tiny(tmp_path_factory.mktemp("texts")))


@pytest.fixture(scope="module")
def model(folder):
    return pentode.load(folder, device="cpu")


def test_inputs_in_any_container(model, folder):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"],
    )
    wanted, ids = model.generate(TEXTS, **SHORT), [*map(model.tokenize, TEXTS)]
    for kind in ("pt", "np", None):
        assert model.generate(**tokenizer(TEXTS, padding=True, return_tensors=kind), **SHORT) == wanted
        assert model.generate(**tokenizer(TEXTS[0], return_tensors=kind), **SHORT) == wanted[:1]
    for inputs in (
        *(
            pd.Series(TEXTS, index=[7, 3, 5]),
            np.array(TEXTS),
            (text for text in TEXTS),
            dict.fromkeys(TEXTS).keys().__iter__(),
        ),
        *(pd.Series(map(np.array, ids)), map(torch.tensor, ids), tokenizer(TEXTS, padding=True)),
    ):
        assert model.generate(inputs, **SHORT) == wanted
    for one in (ids[0], np.array(ids[0]), torch.tensor(ids[0]), tuple(ids[0])):
        assert model.generate(one, **SHORT) == wanted[:1]
        assert torch.equal(model.score(one, one)[0], model.score(TEXTS[0], TEXTS[0])[0])
    assert torch.equal(model.embed(pd.Series(TEXTS)), model.embed(TEXTS))


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        (pd.DataFrame({"text": TEXTS}), "not DataFrame"),
        (pd.Series(["w5", None]), "input 1 must be a string"),
        (5, "not int"),
    ],
)
def test_what_is_no_list_of_inputs(model, inputs, said):
    with pytest.raises(pentode.PentodeError, match=said):
        model.generate(inputs)


def test_max_input_tokens_keeps_the_end_token_and_counts_what_it_cut(model, caplog):
    cut = ["w5 w9 w33", "w40 w41 w7", "w66"]
    for inputs in (TEXTS, [*map(model.tokenize, TEXTS)]):
        answers = model.generate(inputs, max_input_tokens=4, **SHORT)
        assert [(x.ids, x.score) for x in answers] == [(x.ids, x.score) for x in model.generate(cut, **SHORT)]
        assert [x.truncated for x in answers] == [False, True, False]
        assert torch.equal(model.embed(inputs, max_input_tokens=4), model.embed(cut))
        assert torch.equal(model.score(inputs, "w4", max_input_tokens=4)[1], model.score(cut[1], "w4")[0])
    assert caplog.messages == ["1 of 3 inputs were cut to max_input_tokens (4)"] * 6
    (answer,) = model.submit("w5 " * 10**6, max_input_tokens=3, template="w7 {}", **SHORT).result()
    assert (answer.truncated, answer.score) == (True, model.generate("w7 w5", **SHORT)[0].score)


def test_a_split_loses_no_character():
    draw, pieces = (
        random.Random(0),
        ["Dr. Who came.", "Why?", " ", "  ", "\n", "\r\n", "\n\n", "\t", "你好。", "😀", '"No."', "é", "\u2028"],
    )
    for _ in range(300):
        text = "".join(draw.choices(pieces, k=draw.randint(0, 12)))
        for unit in ("sentences", "lines"):
            parts, breaks = split(text, unit)
            assert "".join(map(str.__add__, breaks, [*parts, ""])) == text
            assert all(part == part.strip() and len(part.splitlines()) == 1 for part in parts)
            assert not "".join(breaks).strip()


@pytest.mark.parametrize("unit", ["sentences", "lines"])
def test_invisible_characters_alone_are_no_part(unit):
    assert split("\ufeff\nOne.\n\u200b \nTwo.", unit) == (["One.", "Two."], ["\ufeff\n", "\n\u200b \n", ""])


def test_sentences_and_their_joins():
    how = split("  Dr. Smith came at 5.30 p.m. today. Why?\n\n你好。世界。\n", "sentences")
    assert how.parts == ["Dr. Smith came at 5.30 p.m. today.", "Why?", "你好。", "世界。"]
    assert how.joined(["A.", "B?", "C.", "D."]) == "  A. B?\n\nC. D.\n"
    assert how.joined(how.parts).endswith("你好。世界。\n")


def test_each_part_has_the_template_and_the_limits(model):
    options = SHORT | {"template": "w10 {} w11", "max_input_tokens": 6, "num_beams": 2, "num_return_sequences": 2}
    document = f" {TEXTS[0]}\n\n\t{TEXTS[1]} \r\n{TEXTS[2]}\n"
    parts, answers = model.generate(TEXTS, **options), model.generate([document, " \n"], split="lines", **options)
    for answer, (a, b, c) in zip(answers, (parts[::2], parts[1::2]), strict=False):
        assert answer.text == f" {a.text}\n\n\t{b.text} \r\n{c.text}\n"
        assert (answer.ids, answer.logprobs) == (a.ids + b.ids + c.ids, a.logprobs + b.logprobs + c.logprobs)
        assert (answer.score, answer.truncated, answer.finish_reason) == (a.score + b.score + c.score, True, "length")
    assert [(x.text, x.ids, x.finish_reason) for x in answers[2:]] == [(" \n", [], "stop")] * 2
    assert model.submit(document, split="lines", **options).result() == answers[:2]
    for text in (document, ""):
        assert (
            "".join(model.stream(text, split="lines", **SHORT)) == model.generate(text, split="lines", **SHORT)[0].text
        )


def test_equal_parts_draw_apart(model):
    (answer,) = model.generate("w5\n" * 6, split="lines", do_sample=True, temperature=9.0, seed=0, **SHORT)
    assert len(set(answer.text.splitlines())) > 3


def test_a_progress_bar_counts_the_inputs(model, capsys):
    for call in (model.generate, model.embed, lambda x, **more: model.classify(x, ["w4"], **more)):
        call(TEXTS)
        assert capsys.readouterr().err == ""
        call(TEXTS, progress=True)
        assert "3/3" in capsys.readouterr().err


@pytest.mark.hub
def test_t5_small_translates_a_whole_document():
    model = pentode.load("google-t5/t5-small", device="cpu")
    sentences = ["The house is wonderful.", "Dr. Smith lives there.", "Do you like it?"]
    document = f"{sentences[0]} {sentences[1]}\n\n{sentences[2]}\n"
    (answer,) = model.generate(document, split="sentences", template="translate English to German: {}")
    a, b, c = (x.text for x in model.generate([f"translate English to German: {x}" for x in sentences]))
    assert (answer.text, a) == (f"{a} {b}\n\n{c}\n", "Das Haus ist wunderbar.")
    prompt = f"translate English to German: {sentences[0]}"
    assert model.generate(prompt, prefix="Dieses", stop="wunder")[0].text == "Dieses Haus ist "
    assert model.generate(prompt, prefix="{Das", max_new_tokens=1)[0].text.startswith("{Das")
    with pytest.raises(pentode.PentodeError, match="'0' starts with a token that is only a space"):
        model.rank("a house", sentences, labels=["1", "0"])
