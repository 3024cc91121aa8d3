"""Translation models, and a byte-level BPE, behind the server."""

import openai
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from support.family_tokenizers import languages_of, write_checkpoint
from support.serving import NAME, serving

import pentode

TEXT = "the house is Wonderful"


def test_languages_in_each_protocol(tmp_path):
    write_checkpoint(tmp_path, "mbart25")
    model, languages = pentode.load(tmp_path, dtype="float32"), languages_of("mbart25")
    (wanted,) = model.generate(TEXT, **languages)
    with serving(tmp_path) as server:
        translate = InferenceClient(f"{server.url}/hf/translation", api_key="none").translation
        assert translate(TEXT, src_lang="de_DE", tgt_lang="fr_XX").translation_text == wanted.text
        with pytest.raises(HfHubHTTPError, match=r"tgt_lang 'fr' .* did you mean fr_XX"):
            translate(TEXT, src_lang="de_DE", tgt_lang="fr")
        with pytest.raises(HfHubHTTPError, match="tgt_lang is missing"):
            translate(TEXT)
        long = translate("the " * 200, src_lang="de_DE", tgt_lang="fr_XX", truncation="longest_first")
        assert long.translation_text == model.generate("the " * 200, max_input_tokens=96, **languages)[0].text

        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        greedy = languages | {"num_beams": 1}
        (choice,) = client.completions.create(model=NAME, prompt=TEXT, logprobs=2, extra_body=greedy).choices
        (wanted,) = model.generate(TEXT, **greedy)
        assert choice.text == wanted.text
        # The likeliest tokens come from another pass, which must start with the same language.
        second = model.logits(
            model.tokenize(TEXT, **languages), [wanted.ids[0], 2, model.tokenize("", source_lang="fr_XX")[-1]]
        )
        rival = second[0].log_softmax(0).topk(2).values[1].item()
        assert [*choice.logprobs.top_logprobs[0].values()][1] == pytest.approx(rival, abs=1e-4)

        for given in (TEXT, model.tokenize(TEXT, **languages)):
            (row,) = client.embeddings.create(model=NAME, input=given, extra_body=languages).data
            torch.testing.assert_close(torch.tensor(row.embedding), model.embed(TEXT, **languages)[0].cpu())
        assert server.ask("/v1/embeddings", {"input": TEXT}).body["error"]["param"] == "source_lang"


def test_tokens_that_are_parts_of_characters(tmp_path):
    _, tokenizer = write_checkpoint(tmp_path, "bart")
    text = " the 🙂猫 naïve"
    body = {"prefix": text, "num_beams": 1, "max_length": 40, "seed": 0, "temperature": 3}
    with serving(tmp_path) as server:
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create
        request = {"model": NAME, "messages": [{"role": "user", "content": TEXT}], "logprobs": True, "extra_body": body}
        (whole,), chunks = create(**request).choices, [chunk.choices[0] for chunk in create(**request, stream=True)]
    assert whole.message.content.startswith(text)
    assert "".join(chunk.delta.content for chunk in chunks) == whole.message.content
    tokens = whole.logprobs.content
    assert [token.bytes for chunk in chunks for token in chunk.logprobs.content] == [token.bytes for token in tokens]
    assert (
        bytes(byte for token in tokens[1 : len(tokenizer(text).input_ids) - 1] for byte in token.bytes) == text.encode()
    )
    (answer,) = pentode.load(tmp_path, dtype="float32").generate(TEXT, do_sample=True, **body)
    assert whole.message.content == answer.text
