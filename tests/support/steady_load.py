"""Clients that keep a cluster busy while it changes, each on one connection for as long as that lasts."""

import contextlib
import http.client
import json
import threading
import urllib.parse

import grpc

from kvrelay_common.rpc import CHANNEL_OPTIONS
from kvrelay_proto.v1 import inference_pb2_grpc
from tests.support.clusters import greedy_request, wait_until

_PAUSE_SECONDS = 0.1


class SteadyLoad:
    """No client ever tries again. `texts` has what each one got, and any failure fails the test."""

    def __init__(self, cluster, prompt, tokens, key=None):
        self.key = key
        self.texts = {"whole": [], "streamed": [], "grpc": []}
        self._prompt, self._tokens = prompt, tokens
        self._address = urllib.parse.urlsplit(cluster.url).netloc
        self._grpc_address = cluster.grpc_address
        self._done, self._failures = threading.Event(), []
        self._threads = [threading.Thread(target=self._keep_asking, args=[kind]) for kind in self.texts]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.next_texts()
        return self

    def __exit__(self, *exception):
        self._done.set()
        for thread in self._threads:
            thread.join()
        assert not self._failures

    def next_texts(self):
        """The texts of a request from each client that begins after this call."""
        counts = {kind: len(texts) + 1 for kind, texts in self.texts.items()}
        wait_until(
            lambda: self._failures or all(len(self.texts[kind]) > count for kind, count in counts.items()),
            "each client has had an answer",
        )
        assert not self._failures
        return {self.texts[kind][count] for kind, count in counts.items()}

    def _keep_asking(self, kind):
        with contextlib.ExitStack() as stack:
            if kind == "grpc":
                channel = stack.enter_context(grpc.insecure_channel(self._grpc_address, CHANNEL_OPTIONS))
            else:
                connection = http.client.HTTPConnection(self._address, timeout=200)
                stack.callback(connection.close)
            while not self._done.wait(_PAUSE_SECONDS):
                try:
                    text = self._over_grpc(channel) if kind == "grpc" else self._over_http(connection, kind)
                except Exception as error:
                    self._failures.append((kind, error))
                    return
                self.texts[kind].append(text)

    def _headers(self):
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    def _over_grpc(self, channel):
        replies = inference_pb2_grpc.InferenceStub(channel).Generate(
            greedy_request(self._prompt, self._tokens),
            metadata=tuple(self._headers().items()),
            wait_for_ready=True,  # the system resets a connection that is made just as its listener closes
            timeout=200,
        )
        return "".join(reply.text for reply in replies)

    def _over_http(self, connection, kind):
        body = {"prompt": self._prompt, "max_tokens": self._tokens, "temperature": 0, "ignore_eos": True}
        headers = {"content-type": "application/json", **self._headers()}
        connection.request(
            "POST", "/v1/completions", json.dumps(body | {"stream": kind == "streamed"}), headers
        )
        reply = connection.getresponse()
        content = reply.read()
        assert reply.status == 200, content
        if kind == "whole":
            return json.loads(content)["choices"][0]["text"]
        *events, last = (
            line.removeprefix(b"data: ") for line in content.split(b"\n") if line.startswith(b"data: ")
        )
        assert last == b"[DONE]"
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)
