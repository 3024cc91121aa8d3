"""Load, clients that leave or stall, a broken engine, and restarts."""

import json
import random
import re
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import IncompleteRead

import pytest
from support.docs import blocks
from support.serving import ENDLESS, KEY, Address, process, read, serving, wait_until

from pentode.runtime.engine.scheduler import Scheduler
from pentode.server import guard, http_protocol, responses

PROMPT = {"prompt": "the cat"}


@contextmanager
def held(server, monkeypatch):
    """The engine takes a step only for each release of the semaphore."""
    engine, steps = server.service.frontend.loop._engine, threading.Semaphore(0)
    step = engine.step
    with monkeypatch.context() as patch:
        patch.setattr(engine, "step", lambda: steps.acquire() and step())
        try:
            yield steps
        finally:
            steps.release(10**6)


def test_concurrent_clients_get_their_own_answers(server, model):
    draw = random.Random(0)
    cases = [
        (
            "".join(draw.choices("abc .", k=draw.randint(1, 40))),
            {"seed": seed, "do_sample": True, "num_beams": 1 + seed % 2},
        )
        for seed in range(48)
    ]

    def ask(case):
        return server.ask("/v1/completions", {"prompt": case[0], **case[1]}).body["choices"][0]["text"]

    with ThreadPoolExecutor(16) as pool:
        assert [*pool.map(ask, cases)] == [model.generate(text, **options)[0].text for text, options in cases]


def test_a_full_queue_answers_429_and_the_metrics_show_it(folder, monkeypatch):
    with serving(folder, max_requests=2) as server:
        with held(server, monkeypatch) as steps:
            first = server.begin("/v1/completions", PROMPT)
            wait_until(lambda: server.metric("prompt_tokens_total"))
            steps.release()
            wait_until(lambda: server.metric("requests_running") == 1)
            second = server.begin("/v1/completions", PROMPT)
            wait_until(lambda: server.metric("requests_waiting") == 1)
            reply = server.ask("/hf/translation", {"inputs": "a"})
            assert (reply.status, reply.headers["retry-after"], reply.body["error_type"]) == (429, "1", "overloaded")
            assert server.ask("/health").status == 200
        usages = [read(connection).body["usage"] for connection in (first, second)]
        assert server.metric("prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
        assert server.metric("generated_tokens_total") == sum(usage["completion_tokens"] for usage in usages)
        assert [server.metric("requests_total", status=status) for status in ("200", "429")] == [2, 1]
        assert (
            server.metric("time_to_first_token_seconds_count") == server.metric("request_duration_seconds_count") == 2
        )
        assert 0 < server.metric("time_to_first_token_seconds_sum") < server.metric("request_duration_seconds_sum")
        assert server.metric("requests_running") == server.metric("requests_waiting") == 0


def test_text_is_sent_as_it_is_written(server, monkeypatch):
    with held(server, monkeypatch) as steps:
        connection = server.begin("/v1/completions", ENDLESS | {"stream": True, "logit_bias": {"62": 100}})
        response, ended = connection.getresponse(), threading.Event()

        def step():
            while not ended.wait(0.01):
                steps.release()

        threading.Thread(target=step).start()
        try:
            (choice,) = json.loads(response.readline().removeprefix(b"data: "))["choices"]
        finally:
            ended.set()
        assert (choice["text"][:3], choice["finish_reason"]) == ("the", None)
        connection.close()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", ENDLESS),
        ("/v1/completions", ENDLESS | {"stream": True}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v2/rerank", {"query": "a", "documents": ["b"]}),
    ],
    ids=["whole", "stream", "embeddings", "rerank"],
)
def test_a_client_that_leaves_has_its_work_cancelled(folder, monkeypatch, caplog, path, body):
    with serving(folder) as server, held(server, monkeypatch):
        connection, engine = server.begin(path, body), server.service.frontend.loop._engine
        wait_until(lambda: engine.requests)
        (request,) = engine.requests
        connection.close()
        wait_until(lambda: server.metric("requests_total", status="499") == 1)
        assert request.future.cancelled()
        assert server.service.streamed_sequences == server.metric("requests_waiting") == 0
    assert not caplog.records


def test_a_client_that_stalls_holds_up_nobody_and_is_dropped(folder, monkeypatch):
    with serving(folder) as server:
        large = {"prompt": ["a"] * 1024, "max_tokens": 64, "ignore_eos": True, "logprobs": 0, "stream": True}
        monkeypatch.setattr(responses, "_event", lambda data: b" " * 2**14)  # more than the sockets hold
        monkeypatch.setattr(http_protocol, "READER_SECONDS", 0.2)
        unread = server.begin("/v1/completions", large)
        assert server.ask("/v1/completions", PROMPT).status == 200
        wait_until(lambda: server.metric("requests_total", status="499") == 1)
        unread.close()
        monkeypatch.setattr(guard, "BODY_SECONDS", 0.1)
        assert server.ask("/v1/completions", b"{", {"content-length": "2"}).status == 408


def test_a_whole_reply_that_is_never_read_is_dropped(folder, monkeypatch):
    monkeypatch.setattr(http_protocol, "READER_SECONDS", 0.1)
    monkeypatch.setattr(responses, "to_json", lambda body: b" " * 2**25)  # more than the sockets hold
    with serving(folder) as server:
        unread = server.begin("/hf/translation", {"inputs": "a"})
        wait_until(lambda: server.metric("requests_total"))
        wait_until(lambda: not server.connections)
        with pytest.raises((IncompleteRead, ConnectionResetError)):
            read(unread)


def test_a_pipelined_request_is_dropped_and_hides_no_disconnection(server, monkeypatch):
    def pipelined():
        (connection := server.begin("/v1/completions", PROMPT)).send(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        return connection

    left = server.metric("requests_total", status="499")
    with held(server, monkeypatch):
        leaving, staying = pipelined(), pipelined()
        wait_until(lambda: server.metric("requests_waiting") == 2)
        leaving.close()
        wait_until(lambda: server.metric("requests_total", status="499") == left + 1)
    assert ((reply := read(staying)).status, reply.headers["connection"]) == (200, "close")


def test_health_fails_while_the_engine_does(folder, monkeypatch, caplog):
    def broken(scheduler, lane):
        raise RuntimeError("the device fell off the bus")

    with serving(folder) as server:
        with monkeypatch.context() as patch:
            patch.setattr(Scheduler, "run_pass", broken)
            reply = server.ask("/v1/completions", {"prompt": "a secret"})
            assert (reply.status, reply.body["error"]["type"]) == (500, "server_error")
            wait_until(lambda: server.ask("/health").status == 503)
        assert "fell off the bus" in caplog.text
        assert "secret" not in caplog.text
        wait_until(lambda: server.ask("/health").status == 200)
        server.service.frontend.loop.stop()
        assert server.ask("/health").status == server.ask("/v1/completions", PROMPT).status == 503
        assert server.ask("/v1/embeddings", {"input": "a"}).status == 503


def test_sigterm_finishes_what_was_accepted_and_the_log_has_no_secrets(folder):
    with process(folder, key=KEY) as (own, server):
        assert server.ask("/v1/models", headers={"authorization": None}).status == 401
        assert server.ask(f"/v1/completions?key={KEY}", {"prompt": "a secret", "template": "a secret {"}).status == 400
        body = {"prompt": "a secret", "max_tokens": 6000, "ignore_eos": True}
        whole, streamed = (server.begin("/v1/completions", body | {"stream": x}) for x in (False, True))
        wait_until(lambda: server.metric("requests_total", status="200") + server.metric("requests_running") == 2)
        own.send_signal(signal.SIGTERM)
        assert read(whole).body["usage"]["completion_tokens"] == 6000
        assert read(streamed).body.endswith("data: [DONE]\n\n")
        assert own.wait(120) == 0
        assert re.fullmatch(r"(pentode: finishing the open requests .*\n)?", own.stdout.read())


def test_a_second_ctrl_c_answers_503(folder):
    with process(folder) as (own, server):
        connection = server.begin("/v1/completions", ENDLESS | {"num_beams": 8})
        wait_until(lambda: server.metric("requests_running"))
        own.send_signal(signal.SIGINT)
        assert "finishing the open requests" in own.stdout.readline()
        own.send_signal(signal.SIGINT)
        assert (read(connection).status, own.wait(120), own.stdout.read()) == (503, 0, "")


@contextmanager
def nginx(folder, ports):
    """With the manual's configuration."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (site,) = blocks("docs/serving.md", "nginx")
    for old, new in zip((8000, 8001, 8002), (port, *ports), strict=True):
        site = re.sub(rf":{old}\b", f":{new}", site)
    paths = "".join(f"{x}_temp_path {folder}/{x};" for x in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; user root root; pid {folder}/pid; events {{}} http {{ access_log off; {paths} {site} }}"
    )
    with subprocess.Popen(["nginx", "-p", folder, "-e", folder / "errors", "-c", folder / "nginx.conf"]) as own:
        try:
            wait_until(lambda: (folder / "pid").exists() or own.poll() is not None)
            assert own.poll() is None
            yield Address(port, KEY)
        finally:
            own.terminate()


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_restarting_a_replica_behind_nginx_loses_no_request(folder, model, tmp_path):
    wanted, replies, ended = model.generate("the cat")[0].text, [], threading.Event()

    def client(proxy, streams):
        while not ended.wait(0.02):
            reply = proxy.ask("/v1/completions", PROMPT | {"stream": streams})
            events = re.findall(r"data: (\{.*)", reply.body) if streams else [json.dumps(reply.body)]
            replies.append((reply.status, "".join(json.loads(event)["choices"][0]["text"] for event in events)))

    with ExitStack() as stack:
        (old, first), (_, second) = (stack.enter_context(process(folder, key=KEY)) for _ in range(2))
        proxy, pool = stack.enter_context(nginx(tmp_path, [first.port, second.port])), ThreadPoolExecutor(6)
        clients = [pool.submit(client, proxy, number % 2 == 1) for number in range(6)]
        try:
            wait_until(lambda: all(replica.metric("requests_total") > 10 for replica in (first, second)))
            old.send_signal(signal.SIGTERM)
            assert old.wait(120) == 0
            _, again = stack.enter_context(process(folder, "--port", first.port, key=KEY))
            wait_until(lambda: again.metric("requests_total") > 10)
        finally:
            ended.set()
        [future.result() for future in clients]
    assert set(replies) == {(200, wanted)}
