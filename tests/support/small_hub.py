"""A stand-in for the Hugging Face hub on loopback, with one private model."""

import hashlib
import http.server
import json
import threading
import urllib.parse

MODEL = "tests/tiny"
# The same files, but only the text ones can be fetched.
GATED_MODEL = "tests/gated"
TOKEN = "hf_secret0of0the0small0hub"


class SmallHub(http.server.ThreadingHTTPServer):
    """Its `main` moves to a new commit each time that it is looked up."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commits = []
        self.requests = []  # method and path
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        hub.requests.append((self.command, path))
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/") + [""] * 2
        model = f"{owner}/{name}"
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or model not in (MODEL, GATED_MODEL):
            self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif rest[0] == "tree":
            files = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in hub.files.items()
            ]
            self._answer(200, json.dumps(files).encode())
        elif rest[0] != "resolve":
            commit = rest[1]
            if len(commit) != 40:
                hub.commits.append(commit := f"{len(hub.commits) + 1:040x}")
            siblings = [{"rfilename": name} for name in hub.files]
            self._answer(200, json.dumps({"id": model, "sha": commit, "siblings": siblings}).encode())
        elif model == GATED_MODEL and rest[2].endswith(".safetensors"):
            self._answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            content = hub.files[rest[2]]
            self._answer(200, content, {"X-Repo-Commit": rest[1], "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def _answer(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
