"""Who may ask, how much, and what bad input gets."""

import socket

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.configuration import set_hypothesis_home_dir
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance
from support.checkpoints import save_encoder
from support.serving import KEY, read, save_tiny, serving

import pentode

PROMPT = {"prompt": "the cat"}
POSTED = ["/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/rerank", "/v2/rerank"]
POSTED += [f"/hf/{task}" for task in ("translation", "summarization", "text-generation", "feature-extraction")]


def message_of(reply):
    error = reply.body["error"]
    return error if isinstance(error, str) else error["message"]


def test_a_key_guards_all_but_health(server):
    for sent in None, "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", KEY, "Bearer é":
        for path in *POSTED, "/metrics", "/v1/models", "/openapi.json", "/health/", "/other":
            reply = server.ask(path, PROMPT if path in POSTED else None, {"authorization": sent})
            assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert server.ask("/health", headers={"authorization": None}).body == {"status": "ok"}
    assert server.ask("/v1/models", headers={"authorization": f"bearer {KEY}", "host": "any.example"}).status == 200


def test_a_web_page_cannot_use_a_keyless_server(folder):
    with serving(folder, allowed_hosts=("Models.Example",)) as server:
        for host in "localhost", f"127.0.0.1:{server.port}", "[::1]:80", "models.example:8000":
            assert server.ask("/v1/completions", PROMPT, {"host": host}).status == 200
        for host in "page.example", "localhost.page.example", "127.0.0.1.page.example", "[", "":
            assert server.ask("/v1/completions", PROMPT, {"host": host}).status == 403
            assert server.ask("/metrics", headers={"host": host}).status == 403
        for kind in None, "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded":
            assert server.ask("/v1/completions", PROMPT, {"content-type": kind}).status == 415
        assert server.ask("/v1/completions", PROMPT, {"content-type": "Application/JSON; charset=utf-8"}).status == 200
        (preflight := server.begin("/health")).getresponse().read()
        preflight.request("OPTIONS", "/v1/completions", headers={"origin": "https://page.example"})
        reply = read(preflight)
        assert (reply.status, reply.headers["allow"], reply.headers["access-control-allow-origin"]) == (
            405,
            "POST",
            None,
        )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "other machines could use"),
        (["--host", ""], "other machines could use"),
        (["--api-key", ""], "not empty"),
        (["--max-work", "0"], "--max-work must be at least 1"),
        (["--port", "70000"], "cannot listen"),
    ],
)
def test_unsafe_or_impossible_flags_are_refused_before_loading(run, flags, words):
    status, _, said = run("serve", "/no/such/folder", *flags)
    assert (status, words in said) == (2, True), said


def test_a_port_that_is_taken_is_refused_before_loading(run, server):
    assert "cannot listen on 127.0.0.1" in run("serve", "/no/such/folder", "--port", server.port)[2]


def test_limits_are_checked_before_the_engine_has_any_work(folder, monkeypatch):
    limits = {
        "max_body_bytes": 3000,
        "max_inputs": 4,
        "max_prompt_tokens": 20,
        "max_request_tokens": 50,
        "max_work": 99,
    }
    spaces, twice = " " * 2000, {"num_return_sequences": 2, "temperature": 1}
    echoing = twice | {"return_full_text": True}
    with serving(folder, **limits) as server:
        assert server.ask("/v1/completions", {"prompt": [[5] * 20] * 2, "n": 2, "num_beams": 2}).status == 200
        monkeypatch.delattr(server.service.frontend.loop, "_inbox")  # so that any work would be a 500
        for path, body, status, words in [
            ("/v1/completions", {"prompt": "a" * 3000}, 413, "--max-body-bytes"),
            ("/v1/completions", iter([b" " * 2000] * 2), 413, "--max-body-bytes"),
            ("/v1/completions", {"prompt": ["a"] * 5}, 400, "--max-inputs"),
            ("/v1/completions", {"prompt": "a", "n": 5, "temperature": 1}, 400, "--max-inputs"),
            ("/v1/completions", {"prompt": "a\n" * 5, "split": "lines"}, 400, "--max-inputs"),
            ("/v1/completions", {"prompt": [5] * 21}, 400, "--max-prompt-tokens"),
            ("/v1/completions", {"prompt": [[5] * 20] * 3}, 400, "--max-request-tokens"),
            ("/v1/completions", {"prompt": ["a", "b"], "num_beams": 5, "max_tokens": 10}, 400, "--max-work"),
            ("/v1/completions", {"prompt": "a", "prefix": [5] * 90}, 400, "--max-work"),
            ("/v1/completions", {"prompt": "a" * 900, "template": "{}" * 900}, 400, "with the template"),
            ("/v1/completions", {"prompt": ["a"] * 4, "template": "a" * 15 + "{}"}, 400, "copies of its template"),
            ("/v2/rerank", {"query": "a" * 15, "documents": ["a"] * 4}, 400, "copies of its template"),
            ("/v1/completions", {"prompt": "a" + spaces, "split": "lines", **twice}, 400, "would copy"),
            ("/v1/completions", {"prompt": "a", "choices": ["a" + spaces], **twice}, 400, "would copy"),
            ("/v1/completions", {"prompt": "a", "prefix": "#" * 2000, **twice}, 400, "would copy"),
            ("/hf/text-generation", {"inputs": "a" + spaces, "parameters": echoing}, 422, "would copy"),
            ("/v1/embeddings", {"input": [[5, 6, 7]]}, 400, "not from this model's tokenizer"),
            ("/v1/embeddings", {"input": ["a"] * 5}, 400, "--max-inputs"),
            ("/hf/feature-extraction", {"inputs": "a" * 30}, 422, "--max-prompt-tokens"),
            ("/v2/rerank", {"query": "a", "documents": ["a"] * 5}, 400, "--max-inputs"),
            ("/v2/rerank", {"query": "a", "documents": ["a" * 30]}, 400, "--max-prompt-tokens"),
            ("/v2/rerank", {"query": "a" * 2000, "documents": ["a"] * 4}, 400, "with the template"),
        ]:
            reply = server.ask(path, body)
            assert (reply.status, words in message_of(reply)) == (status, True), reply


@pytest.mark.parametrize("path", POSTED)
def test_a_damaged_body_is_a_mistake_in_the_clients_own_shape(server, path):
    deep = b'{"prompt": "a", "prefix": ' + b"[" * 10**5 + b"]" * 10**5 + b"}"
    texts = b'{"prompt": "\\ud800", "input": "\\ud800", "inputs": "\\ud800"}', b'{"\\ud800": 1}', b'{"inputs": "\xff"}'
    for body in b"", b"{", b"[]", b"null", b"{}", deep, b'{"seed": ' + b"9" * 10**5 + b"}", *texts:
        reply = server.ask(path, body)
        keys = {"error", "error_type"} if "/hf/" in path else {"error", "message"} if "rerank" in path else {"error"}
        assert (reply.status, reply.body.keys()) == (422 if "/hf/" in path else 400, keys), reply


def test_endless_headers_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port)) as own:
        own.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: " + b"a" * 2**16)
        assert own.recv(12) == b"HTTP/1.1 400"


def test_an_offer_of_http_2_is_ignored(server):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}
    assert server.ask("/v1/completions", PROMPT, offer).status == 200


def test_an_encoder_alone_makes_vectors_and_refuses_the_rest(tmp_path):
    import transformers

    save_encoder(tmp_path, transformers.T5EncoderModel.from_pretrained(save_tiny(tmp_path)).encoder)
    with serving(tmp_path) as server:
        (got,) = server.ask("/v1/embeddings", {"input": "the"}).body["data"]
        assert got["embedding"] == pytest.approx(pentode.load(tmp_path, dtype="float32").embed("the")[0].tolist())
        reply = server.ask("/v1/completions", PROMPT)
        assert (reply.status, "only an encoder" in message_of(reply)) == (400, True)


@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
def test_generated_requests_get_documented_replies(folder, is_exhaustive, tmp_path, mode):
    set_hypothesis_home_dir(tmp_path)
    checks = [not_a_server_error, content_type_conformance, response_schema_conformance]
    sizes = {"max_examples": 300 if is_exhaustive else 8, "phases": [Phase.generate], "deadline": None}
    with serving(folder, KEY, max_work=512) as server:
        document = schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=server.headers)
        for path in POSTED:

            @settings(**sizes, derandomize=True, database=None, suppress_health_check=[*HealthCheck])
            @given(document[path]["POST"].as_strategy(mode))
            def check(case):
                case.call_and_validate(headers={"authorization": f"Bearer {KEY}"}, checks=checks)

            check()
