"""Plain HTTP calls, for what the official client hides or refuses to send."""

from __future__ import annotations

import http.client
import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def error(self) -> dict[str, Any]:
        return self.json["error"]

    @property
    def events(self) -> list[Any]:
        *events, done, rest = self.body.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


def send(url: str, path: str, body: Any = None, headers: dict | None = None) -> http.client.HTTPConnection:
    """A GET if there is no body. A dictionary goes as JSON, and bytes or their iterator as they are."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    data = json.dumps(body) if isinstance(body, dict) else body
    method = "GET" if body is None else "POST"
    connection.request(method, path, data, {"Content-Type": "application/json", **(headers or {})})
    return connection


def call(url: str, path: str, body: Any = None, headers: dict | None = None) -> Reply:
    connection = send(url, path, body, headers)
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()
