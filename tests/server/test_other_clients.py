"""Cohere's client and Hugging Face's get what Python gives."""

import math
import re

import cohere
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError, ValidationError
from support.docs import blocks
from support.serving import KEY, NAME

QUERY, DOCUMENTS = "the cat?", ["a cat, a hat", "été", "Is it true or false?", "the the"]


def scores(results):
    return [(result.index, pytest.approx(result.relevance_score, abs=1e-5)) for result in results]


def wanted(model, documents=DOCUMENTS, **options):
    return [(index, math.exp(score)) for index, score in model.rank(QUERY, documents, **options)]


def test_rerank(server, model):
    first, second = (kind(api_key=KEY, base_url=server.url) for kind in (cohere.Client, cohere.ClientV2))
    assert scores(second.rerank(model=NAME, query=QUERY, documents=DOCUMENTS).results) == wanted(model)
    objects = [{"title": "the", "body": text} for text in DOCUMENTS]
    got = first.rerank(query=QUERY, documents=objects, rank_fields=["title", "body"], top_n=2, return_documents=True)
    texts = [f"the\n{text}" for text in DOCUMENTS]
    assert scores(got.results) == wanted(model, texts, top_k=2)
    assert [x.document.text for x in got.results] == [texts[x.index] for x in got.results]
    with pytest.raises(cohere.BadRequestError) as refusal:
        first.rerank(query=QUERY, documents=objects)
    assert "document 0 needs a string" in refusal.value.body["message"]


def test_rerank_cuts_only_the_documents(server, model):
    client, documents = cohere.ClientV2(api_key=KEY, base_url=server.url), ["the true false the", "false the the"]
    got = client.rerank(model=NAME, query=QUERY, documents=documents, max_tokens_per_doc=2)
    assert scores(got.results) == wanted(model, ["the true", "false the"])


def test_rerank_as_vllm_has_it(server, model):
    options = {"template": "{query} {document}", "labels": ["false", "the"]}
    body = {"model": NAME, "query": QUERY, "documents": DOCUMENTS, "top_n": 0, "truncate_prompt_tokens": 9} | options
    reply = server.ask("/v1/rerank", body).body
    got = [(x["index"], pytest.approx(x["relevance_score"], abs=1e-5)) for x in reply["results"]]
    assert got == wanted(model, max_input_tokens=9, **options)
    assert {x["document"]["text"] for x in reply["results"]} == {*DOCUMENTS}
    assert reply["usage"]["total_tokens"] == sum(min(len(model.tokenize(f"{QUERY} {x}")), 9) for x in DOCUMENTS)


@pytest.fixture
def client_for(server):
    return lambda task: InferenceClient(f"{server.url}/hf/{task}", api_key=KEY)


@pytest.mark.parametrize(("task", "key"), [("translation", "translation_text"), ("summarization", "summary_text")])
def test_pipelines(client_for, model, task, key):
    call, options = getattr(client_for(task), task), {"num_beams": 2, "max_length": 6, "template": "the {}"}
    assert call(QUERY)[key] == model.generate(QUERY)[0].text
    assert call(QUERY, generate_parameters=options)[key] == model.generate(QUERY, **options)[0].text
    with pytest.raises(HfHubHTTPError, match="limit is 4,096"):
        call(long := "the " * 5000)
    assert call(long, truncation="longest_first")[key] == model.generate(long, max_input_tokens=4096)[0].text


def test_languages_are_refused_by_name(client_for):
    with pytest.raises(HfHubHTTPError, match="src_lang is for a model with language codes"):
        client_for("translation").translation(QUERY, src_lang="en", tgt_lang="de")


@pytest.mark.parametrize(
    "options", [{}, {"max_new_tokens": 3}, {"stop": [*"aeiouAEIOU"]}], ids=["end", "length", "stop"]
)
def test_text_generation(client_for, model, options):
    client, options = client_for("text-generation"), options | {"temperature": 1.5, "seed": 1}
    (answer,) = model.generate(QUERY, do_sample=True, **options)
    assert client.text_generation(QUERY, **options) == answer.text
    assert "".join(client.text_generation(QUERY, stream=True, **options)) == answer.text
    whole = client.text_generation(QUERY, details=True, **options)
    events = [*client.text_generation(QUERY, details=True, stream=True, **options)]
    for tokens in whole.details.tokens, [event.token for event in events]:
        assert [(x.id, x.logprob) for x in tokens] == [
            *zip(answer.ids, [pytest.approx(x, abs=1e-4) for x in answer.logprobs], strict=True)
        ]
    reason = "length" if answer.finish_reason == "length" else "eos_token" if answer.ids[-1] == 1 else "stop_sequence"
    for last in whole, events[-1]:
        assert (last.generated_text, last.details.finish_reason) == (answer.text, reason)
    with pytest.raises(ValidationError, match="cannot honour adapter_id"):
        client.text_generation(QUERY, adapter_id="someone/lora")


def test_feature_extraction(client_for, model):
    got = client_for("feature-extraction").feature_extraction(DOCUMENTS, normalize=True, truncate=True)
    torch.testing.assert_close(torch.from_numpy(got), model.embed(DOCUMENTS, normalize=True).cpu())


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_manuals_examples(server, model, capsys):
    code = "".join(blocks("docs/serving.md", "py")).replace("http://127.0.0.1:8000", server.url).replace("unused", KEY)
    exec(
        re.sub(r'model="[^"]*"', f'model="{NAME}"', code),
        dict.fromkeys(("document", "article"), QUERY) | {"documents": DOCUMENTS},
    )
    assert capsys.readouterr().out == f"{model.generate('translate English to German: Good morning.')[0].text}\n"


def test_hugging_faces_chat_needs_no_model_name(server, model):
    reply = InferenceClient(base_url=server.url, api_key=KEY).chat_completion([{"role": "user", "content": "the cat"}])
    assert reply.choices[0].message.content == model.generate("the cat")[0].text


def test_do_sample_outranks_a_temperature_at_the_other_level(server, model):
    parameters = {"do_sample": False, "generate_parameters": {"temperature": 50.0}}
    reply = server.ask("/hf/translation", {"inputs": "the cat", "parameters": parameters})
    assert reply.body == [{"translation_text": model.generate("the cat")[0].text}]


def test_vllms_spellings(server, model):
    assert server.ask("/rerank", {"query": "a", "documents": ["b"]}).body["results"][0]["index"] == 0
    reply = server.ask("/v1/completions", {"prompt": "a", "top_k": -1, "temperature": 1, "seed": 0})
    assert reply.body["choices"][0]["text"] == model.generate("a", top_k=0, do_sample=True, seed=0)[0].text


def test_text_that_the_vocabulary_lacks_belongs_to_the_unknown_token(server):
    parameters = {"details": True, "prefix": "日本 the"}
    (reply,) = server.ask("/hf/text-generation", {"inputs": "a", "parameters": parameters}).body
    tokens = reply["details"]["tokens"]
    assert "".join(token["text"] for token in tokens if not token["special"]) == reply["generated_text"]
    assert next(token["text"].strip() for token in tokens if token["id"] == 2) == "日本"


def test_an_error_quotes_a_template_as_it_was(server):
    reply = server.ask("/v1/completions", {"prompt": "a", "template": "num_return_sequences {"})
    assert "'num_return_sequences {'" in reply.body["error"]["message"]
