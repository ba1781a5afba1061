"""Moves a prefill's real KV between two instances, outside kvrelay's protocol, over loopback."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass

from safetensors.torch import load, save


@dataclass
class Held:
    kv: dict
    tokens: list[int]
    since: float
    sent: bool = False


class Transceiver:
    def __init__(self):
        self.held = {}  # by request id
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.opaque_state = b"\xff" + self._listener.getsockname()[1].to_bytes(2, "big")
        threading.Thread(target=self._serve, daemon=True).start()

    def hold(self, request_id, layers, tokens):
        kv = {
            f"{index} {kind}": tensor.contiguous().clone()
            for index, layer in enumerate(layers)
            for kind, tensor in (("keys", layer.keys), ("values", layer.values))
        }
        self.held[request_id] = Held(kv, tokens, time.monotonic())

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            with contextlib.suppress(OSError, ValueError), connection, connection.makefile("rb") as lines:
                request_id, tokens = json.loads(lines.readline())
                held = self.held.get(request_id)
                if held and not held.sent and held.tokens == tokens:
                    held.sent = True
                    connection.sendall(save(held.kv))


def fetch(params, tokens):
    """Each layer's keys and values. A prefill can be fetched once, and only with its own prompt."""
    port = int.from_bytes(params.opaque_state[1:], "big")
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(json.dumps([params.ctx_request_id, tokens]).encode() + b"\n")
        with connection.makefile("rb") as reply:
            payload = reply.read()
    if not payload:
        raise OSError("the context instance holds no such request")
    kv = load(payload)
    return [(kv[f"{index} keys"], kv[f"{index} values"]) for index in range(len(kv) // 2)]
