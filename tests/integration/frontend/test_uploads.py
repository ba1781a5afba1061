"""Request bodies have a combined bound, from their first byte."""

import contextlib
import http.client
import json
from urllib.parse import urlsplit

from coordinator import limits
from tests.support.http_calls import COMPLETIONS, call
from tests.support.scripted import eventually


def half_sent(server):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    connection.request("POST", COMPLETIONS, b" " * 8000, {"Content-Length": "16000"})
    return contextlib.closing(connection)


def test_unfinished_uploads_hold_back_only_large_bodies(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", 10_000)
    monkeypatch.setattr(limits, "SMALL_BODY_BYTES", 8000)

    def status(padding):
        return call(server.url, COMPLETIONS, {"prompt": "a", "user": "u" * padding}).status

    with half_sent(server), half_sent(server):
        eventually(lambda: status(9000) == 429)
        assert status(10) == 200
    eventually(lambda: status(9000) == 200)


def test_a_stalled_upload_is_ended(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STALLED_BODY_SECONDS", 0.05)
    with half_sent(server) as connection:
        response = connection.getresponse()
        assert response.status == 408
        assert "request body" in json.load(response)["error"]["message"]
