"""However a stream is divided, its tokens get the shares of the text that they get in a whole answer."""

import random

import pytest
from support.family_tokenizers import write_tokenizer

from pentode.runtime.files.tokenizer import open_tokenizer
from pentode.server.tokens import Aligner, Spellings


@pytest.mark.parametrize("holds_back", [0, 1, 4])
def test_tokens_do_not_depend_on_when_their_text_settles(model, holds_back):
    tokenizer, draw = model._frontend.reader.tokenizer, random.Random(0)
    spellings = Spellings.of(model._frontend)
    for _ in range(300):
        ids = [*draw.choices([0, 2, 3, 3, 3, 4, 5, 56, 60, 62, 64, 65], k=draw.randint(1, 10)), 1]
        text, logprobs, streamed, aligner = tokenizer.decode(ids), [0.0] * len(ids), [], Aligner(spellings, True)
        for count in range(1, len(ids)):
            settled = tokenizer.decode_partial(ids[:count])
            streamed += aligner.take(ids[:count], logprobs, settled[: max(len(settled) - holds_back, 0)], False)
        streamed += aligner.take(ids, logprobs, text, True)
        assert streamed == Aligner(spellings, True).take(ids, logprobs, text, True), ids
        assert "".join(token.text for token in streamed) == text


def test_bytes_that_are_no_character_do_not_shift_the_tokens_after_them(tmp_path):
    tokenizer, draw = open_tokenizer(write_tokenizer(tmp_path, "bart")), random.Random(0)
    spellings = Spellings(*(tokenizer.spellings(300, skips) for skips in (False, True)))
    word, *parts = (spellings.full.index(x) for x in (b" the", b"\xe7", b"\x8c", b"\xab", b"\xff"))
    for _ in range(300):
        ids = [*draw.choices([word, *parts], k=draw.randint(1, 8)), word, 2]
        text, logprobs, streamed, aligner = tokenizer.decode(ids), [0.0] * len(ids), [], Aligner(spellings, True)
        for count in range(1, len(ids)):
            streamed += aligner.take(ids[:count], logprobs, tokenizer.decode_partial(ids[:count]), False)
        assert len(streamed) == len(ids) - 1, ids
        assert streamed == Aligner(spellings, True).take(ids, logprobs, text, True)[:-1]
        assert "".join(token.text for token in streamed) == text
        assert {token.text for token in streamed if token.id == word} == {" the"}
