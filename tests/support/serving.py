"""Real servers on loopback: in a thread of this process, or as `pentode serve`."""

import http.client
import json
import re
import string
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from prometheus_client.parser import text_string_to_metric_families

from pentode.jobs.loading import Loading
from pentode.server.run import bound, server_of
from pentode.server.service import Service
from pentode.server.settings import Limits, Settings
from support.checkpoints import random_t5
from support.processes import environment

NAME, KEY = "tiny", "sk-dummy"
ENDLESS = {"prompt": "a", "max_tokens": 16000, "ignore_eos": True}


def save_tiny(folder):
    """It writes letters, spaces and a few words, and ends at many lengths."""
    import transformers

    words = [f"▁{word}" for word in ("true", "false", "the", "été", "猫")]
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *".,:?", *words]
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=2).save_pretrained(folder)
    model = random_t5(folder, vocab_size=len(pieces) + 2, feed_forward_proj="gated-gelu")
    model.shared.weight[:] *= 0.25
    model.decoder.final_layer_norm.weight[:] = 4 * torch.randn(64)
    model.generation_config.update(max_new_tokens=12, exponential_decay_length_penalty=(6, 1.6))
    model.save_pretrained(folder)
    return folder


class Reply(NamedTuple):
    status: int
    body: Any
    headers: Any


class Address:
    def __init__(self, port, key=None, service=None, connections=None):
        self.port, self.url, self.service, self.connections = port, f"http://127.0.0.1:{port}", service, connections
        self.headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})

    def begin(self, path, body=None, headers=None):
        """A connection on which a request has been sent. A header of None is left out."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        sent = {name: value for name, value in (self.headers | (headers or {})).items() if value is not None}
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, data, sent)
        return connection

    def ask(self, path, body=None, headers=None):
        return read(self.begin(path, body, headers))

    def metric(self, name, **labels):
        samples = (x for family in text_string_to_metric_families(self.ask("/metrics").body) for x in family.samples)
        return sum(x.value for x in samples if x.name == f"pentode_{name}" and labels.items() <= x.labels.items())


def read(connection):
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    is_json = response.headers["content-type"] == "application/json"
    return Reply(response.status, json.loads(text) if is_json else text, response.headers)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(folder, api_key=None, allowed_hosts=(), **limits):
    loading = Loading(str(folder), dtype="float32")
    settings = Settings(NAME, api_key=api_key, allowed_hosts=allowed_hosts, limits=Limits(**limits))
    server = server_of(service := Service(loading.load(loading.open()), settings))
    server.config.timeout_lame_duck, server.config.timeout_graceful_shutdown = 0, 1
    with bound("127.0.0.1", 0) as listener:
        listener.listen()
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield Address(listener.getsockname()[1], api_key, service, server.server_state.connections)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def process(folder, *flags, key=None):
    """Yields it and its address, once it is listening. All that it prints goes to one pipe."""
    command = [sys.executable, "-m", "pentode", "serve", folder, "--name", NAME, "--port", "0", *map(str, flags)]
    variables = environment("cpu") | ({"PENTODE_API_KEY": key} if key else {})
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as own:
        try:
            said = ""
            while not (found := re.search(r"serving tiny at http://127\.0\.0\.1:(\d+)", said)):
                said += (line := own.stdout.readline())
                assert line, said
            yield own, Address(int(found[1]), key)
        finally:
            own.kill()
