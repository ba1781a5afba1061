"""JSON messages over a socket pair. A process that parses users' grammars must not be able to send code."""

from __future__ import annotations

import json
import selectors
import socket
from typing import Any

_LENGTH_BYTES = 8


class JsonChannel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: Any) -> None:
        self.send_bytes(json.dumps(message).encode())

    def send_bytes(self, data: bytes) -> None:
        self.socket.sendall(len(data).to_bytes(_LENGTH_BYTES, "little") + data)

    def recv(self) -> Any:
        return json.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "little")))

    def close(self) -> None:
        self.socket.close()

    def _read(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if not (part := self.socket.recv(min(count - len(data), 2**20))):
                raise EOFError
            data += part
        return data


def channel_pair() -> tuple[JsonChannel, JsonChannel]:
    one, other = socket.socketpair()
    return JsonChannel(one), JsonChannel(other)


def readable(channels: list[JsonChannel], timeout: float | None = None) -> list[JsonChannel]:
    with selectors.PollSelector() as selector:
        for channel in channels:
            selector.register(channel.socket, selectors.EVENT_READ, channel)
        return [key.data for key, _ in selector.select(timeout)]
