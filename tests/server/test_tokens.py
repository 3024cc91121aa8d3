"""However a stream is divided, its tokens get the shares of the text that they get in a whole answer."""

import random

import pytest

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
