"""As much of the Hugging Face Hub as downloads need, served from folders on the loopback address."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from huggingface_hub import constants, hf_api

_ROUTE = re.compile(r"(/api/models)?/([^/]+/[^/]+)(?:/(?:revision|tree|resolve)/([^/]+)(?:/(.*))?)?")


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        if not (route := _ROUTE.fullmatch(path)):
            return self._answer(404)
        api, repo, revision, name = route.groups()
        self.server.tokens.add(self.headers.get("Authorization"))
        if repo not in self.server.repos:
            return self._answer(404, **{"X-Error-Code": "RepoNotFound"})
        branches = self.server.repos[repo]
        if branches == "gated":
            return self._answer(403, **{"X-Error-Code": "GatedRepo"})
        folder = (branches | {commit_of(branch): branch for branch in branches.values()}).get(
            revision or "main"
        )
        if folder is None:
            return self._answer(404, **{"X-Error-Code": "RevisionNotFound"})
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        commit = {"X-Repo-Commit": commit_of(folder)}
        if api and "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": f.stat().st_size, "oid": commit_of(f)}
                for n, f in files.items()
            ]
            return self._answer(200, json.dumps(tree).encode())
        if api:
            info = {"id": repo, "sha": commit_of(folder), "siblings": [{"rfilename": n} for n in files]}
            return self._answer(200, json.dumps(info).encode())
        if name not in files:
            return self._answer(404, **commit, **{"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.fetched.add(f"{repo}/{name}")
        return self._answer(200, files[name].read_bytes(), **commit, ETag=f'"{commit_of(files[name])}"')

    do_HEAD = do_GET

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """Fill the server's `repos` with {id: {branch: folder}}, or {id: "gated"}."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repos, server.fetched, server.tokens = {}, set(), set()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_" + "madeUpForTests" * 2)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
