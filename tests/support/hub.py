"""A Hugging Face hub on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_LISTING = re.compile(r"/api/models/(?P<repository>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class MockHub:
    def __init__(self):
        self.commits = {}  # by repository and revision: the commit's hash and its files
        self.requests = []
        self.interfere = lambda path: None  # may return a status to answer with, and none of the hub's headers

    def push(self, repository, folder, revision="main"):
        files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in sorted(folder.rglob("*")) if x.is_file()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repository, revision] = self.commits[repository, commit] = commit, files
        return commit

    def fetched(self):
        return [found["name"] for method, path in self.requests if method == "GET" and (found := _FILE.fullmatch(path))]

    def answer(self, method, path):
        self.requests.append((method, path))
        if status := self.interfere(path):
            return status, {}, b""
        if not (found := _LISTING.fullmatch(path) or _FILE.fullmatch(path)):
            return 404, {}, b""
        repository, revision = found["repository"], unquote(found["revision"] or "main")
        if (repository, revision) not in self.commits:
            exists = any(repository == name for name, _ in self.commits)
            return 404, {"X-Error-Code": "RevisionNotFound" if exists else "RepoNotFound"}, b""
        commit, files = self.commits[repository, revision]
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        if found.re is _LISTING:
            siblings = [
                {"rfilename": name, "lfs": {"size": 1, "sha256": x, "pointerSize": 1}} for name, x in digests.items()
            ]
            return 200, {}, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode()
        if (name := unquote(found["name"])) not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}, files[name]


@contextmanager
def serving(monkeypatch, cache):
    """The hub's client then talks to nothing else."""
    from huggingface_hub import constants, hf_api

    hub = MockHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, urlsplit(self.path).path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)  # between its retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        server.shutdown()
