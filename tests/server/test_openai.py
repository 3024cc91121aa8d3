"""OpenAI's own client gets what Python gives."""

from itertools import pairwise

import openai
import pytest
import torch
from support.serving import KEY, NAME

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of all completions

TEXTS = ["the cat", "Is it true?", "été, 猫.", "a b c d e"]
SAMPLED = {"do_sample": True, "temperature": 1.5, "seed": 3}
# The client's arguments, its extra fields, and Python's options if they are not just the extra fields.
CASES = {
    "defaults": ({}, {}, {}),
    "greedy": ({"temperature": 0, "max_tokens": 5}, {}, {"max_new_tokens": 5}),
    "samples": (
        {"temperature": 1.5, "seed": 3, "n": 3, "top_p": 0.9},
        {},
        SAMPLED | {"num_return_sequences": 3, "top_p": 0.9},
    ),
    "stop": (
        {"temperature": 1.5, "seed": 3, "stop": [*"aeiouAEIOU", "ru"]},
        {},
        SAMPLED | {"stop": [*"aeiouAEIOU", "ru"]},
    ),
    "bias": ({"logit_bias": {"62": 100}, "max_tokens": 3}, {}, {"sequence_bias": [[[62], 100]], "max_new_tokens": 3}),
    "no end": ({"max_tokens": 40}, {"ignore_eos": True}, {"min_new_tokens": 40, "max_new_tokens": 40}),
    "beams": ({"n": 2}, {"num_beams": 3}, {"num_beams": 3, "num_return_sequences": 2}),
    "choices": ({}, {"choices": ["true", "false", "the end"]}, None),
    "split": ({}, {"split": "sentences", "template": "the {}"}, None),
    "prefix": ({}, {"prefix": "the x", "skip_special_tokens": False, "max_input_tokens": 3}, None),
}


@pytest.fixture
def client(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as own:
        yield own


@pytest.fixture
def streaming(client):
    """Its own types say that every chunk of a completion has a finish reason."""
    return openai.OpenAI(base_url=client.base_url, api_key=KEY, max_retries=0)


def case(name):
    arguments, extra, options = CASES[name]
    return arguments | {"model": NAME, "extra_body": extra}, extra if options is None else options


def test_the_tiny_model_ends_at_many_lengths(model):
    answers = model.generate(TEXTS, **SAMPLED)
    assert len({answer.text for answer in answers}) == len(TEXTS)
    assert len({len(answer.ids) for answer in answers}) > 1


@pytest.mark.parametrize("name", CASES)
def test_completions(client, model, name):
    arguments, options = case(name)
    got, wanted = client.completions.create(prompt=TEXTS, logprobs=0, **arguments), model.generate(TEXTS, **options)
    assert [(x.index, x.text, x.finish_reason) for x in got.choices] == [
        (index, x.text, x.finish_reason) for index, x in enumerate(wanted)
    ]
    for choice, answer in zip(got.choices, wanted, strict=True):
        assert choice.logprobs.token_logprobs == pytest.approx(answer.logprobs, abs=1e-4)
        offsets = [*choice.logprobs.text_offset, len(choice.text)]
        shares = [choice.text[start:end] for start, end in pairwise(offsets)]
        assert "".join(shares) == choice.text
        assert all(share in ("", token) for share, token in zip(shares, choice.logprobs.tokens, strict=True))
    assert got.usage.completion_tokens == sum(len(answer.ids) for answer in wanted)
    assert name in ("split", "prefix") or got.usage.prompt_tokens == sum(len(model.tokenize(text)) for text in TEXTS)


@pytest.mark.parametrize("name", CASES)
def test_streamed_completions(client, streaming, name):
    arguments = case(name)[0] | {"prompt": TEXTS, "logprobs": 0}
    whole = client.completions.create(**arguments)
    *chunks, last = streaming.completions.create(stream=True, stream_options={"include_usage": True}, **arguments)
    for wanted in whole.choices:
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == wanted.index]
        assert "".join(choice.text for choice in own) == wanted.text
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [wanted.finish_reason]
        assert [token for choice in own for token in choice.logprobs.tokens] == wanted.logprobs.tokens
        logprobs = [x for choice in own for x in choice.logprobs.token_logprobs]
        assert logprobs == pytest.approx(wanted.logprobs.token_logprobs, abs=1e-4)
    assert (last.choices, last.usage) == ([], whole.usage)


def test_prompts_as_ids(client, model):
    ids = [model.tokenize(text) for text in TEXTS]
    for prompt in ids, ids[1]:
        got = client.completions.create(model=NAME, prompt=prompt)
        assert [choice.text for choice in got.choices] == [answer.text for answer in model.generate(prompt)]


@pytest.mark.parametrize("name", ["defaults", "samples", "beams"])
def test_chats(client, model, name):
    arguments, options = case(name)
    parts = [{"type": "text", "text": text} for text in TEXTS[1:3]]
    messages = [{"role": "system", "content": TEXTS[0]}, {"role": "user", "content": parts}]
    wanted = model.generate("\n".join(TEXTS[:3]), **options)
    whole = client.chat.completions.create(messages=messages, **arguments)
    with client.chat.completions.stream(messages=messages, logprobs=True, **arguments) as stream:
        joined = stream.until_done().current_completion_snapshot
    for got in whole, joined:
        choices = [(x.message.role, x.message.content, x.finish_reason) for x in got.choices]
        assert choices == [("assistant", x.text, x.finish_reason) for x in wanted]


def test_the_likeliest_tokens(client, model):
    messages, (answer,) = [{"role": "user", "content": TEXTS[0]}], model.generate(TEXTS[0], **SAMPLED)
    best = model.logits(model.tokenize(TEXTS[0]), answer.ids).log_softmax(1).topk(3).values.cpu()
    arguments = {"model": NAME, "temperature": 1.5, "seed": 3}
    (chat,) = client.chat.completions.create(messages=messages, logprobs=True, top_logprobs=3, **arguments).choices
    got = torch.tensor([[rival.logprob for rival in token.top_logprobs] for token in chat.logprobs.content])
    torch.testing.assert_close(got, best, atol=1e-4, rtol=0)
    (plain,) = client.completions.create(prompt=TEXTS[0], logprobs=3, **arguments).choices
    assert [max(x.values()) for x in plain.logprobs.top_logprobs] == pytest.approx(best[:, 0].tolist(), abs=1e-4)
    assert all(token in x for token, x in zip(plain.logprobs.tokens, plain.logprobs.top_logprobs, strict=True))


@pytest.mark.parametrize("format", [openai.omit, "float"], ids=["base64", "float"])
@pytest.mark.parametrize("options", [{}, {"pooling": "max", "normalize": True, "max_input_tokens": 3}])
def test_embeddings(streaming, model, format, options):
    got = streaming.embeddings.create(
        model=NAME, input=TEXTS, encoding_format=format, dimensions=64, extra_body=options
    )
    torch.testing.assert_close(torch.tensor([x.embedding for x in got.data]), model.embed(TEXTS, **options).cpu())
    assert options or got.usage.total_tokens == sum(len(model.tokenize(text)) for text in TEXTS)


def test_there_is_one_model(client):
    assert [card.id for card in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]
    for other in ("/etc/passwd", "google/flan-t5-base"):
        with pytest.raises(openai.NotFoundError, match="the only model here is"):
            client.completions.create(model=other, prompt="a")


def test_a_field_that_cannot_be_honoured_is_refused_by_name(client):
    neutral = {"echo": False, "suffix": "", "presence_penalty": 0, "best_of": 1, "stop": None, "user": "someone"}
    assert client.completions.create(model=NAME, prompt="a", extra_body={"new": None}, **neutral).choices
    for name, value in {"echo": True, "suffix": "x", "presence_penalty": 0.5, "best_of": 2, "adapter": "/tmp"}.items():
        with pytest.raises(openai.BadRequestError, match=name) as refusal:
            client.completions.create(model=NAME, prompt="a", extra_body={name: value})
        assert refusal.value.param == name


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"max_tokens": 0}, "max_tokens", "max_tokens must be from 1"),
        ({"max_tokens": "5"}, "max_tokens", "valid integer"),
        ({"max_tokens": 5, "max_new_tokens": 6}, "max_tokens", "disagree"),
        ({"n": 2, "temperature": 0}, "n", r"n \(2\) exceeds num_beams"),
        ({"temperature": -1}, "temperature", "must be from 0"),
        ({"prompt": [[1, "a"]]}, "prompt", "prompt.0.1"),
        ({"prompt": [999]}, None, "outside the vocabulary"),
        ({"prompt": []}, None, "no inputs"),
        ({"sequence_bias": [[[5], 10**400]]}, None, "too large"),
        ({"template": "{file}"}, None, "takes only"),
        ({"logprobs": 2, "max_tokens": 2000}, None, "up to 1,024 tokens"),
    ],
)
def test_a_mistake_is_named(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        client.completions.create(model=NAME, prompt="a", extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_an_error_in_a_stream_is_raised(streaming):
    with pytest.raises(openai.APIError, match="ban every token"):
        [
            *streaming.completions.create(
                model=NAME, prompt="a", stream=True, extra_body={"suppress_tokens": [*range(67)]}
            )
        ]
