"""Clusters of real processes, and a thin gRPC client that tests can trust more than the product's own."""

import time

import grpc

from kvrelay.api.admin_client import AdminClient
from kvrelay.launch.embedded import EmbeddedCluster
from kvrelay_common.model_files import resolve_model
from kvrelay_common.rpc import CHANNEL_OPTIONS
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.v1 import admin_pb2_grpc, inference_pb2, inference_pb2_grpc

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# 16 tokens, 2 layers, keys and values, and 2 heads of 16, in float32.
TINY_BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 4


def wait_until(condition, what, seconds=60):
    """Returns the condition's first true value. The limit only ends a hang; it times nothing."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"gave up waiting until {what}"
        # A long wait is for a process to start, which needs the cores that asking for a status takes.
        time.sleep(0.02 if waited < 1 else 0.15)
    return value


def greedy_request(prompt, max_tokens, **fields):
    """`fields` may belong to the request or to its sampling."""
    of_request = inference_pb2.GenerateRequest.DESCRIPTOR.fields_by_name
    sampling = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    sampling |= {name: value for name, value in fields.items() if name not in of_request}
    return inference_pb2.GenerateRequest(
        **{"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt},
        **{name: value for name, value in fields.items() if name in of_request},
        sampling=sampling,
    )


class ClusterHandle:
    """Talks to a coordinator, whoever started it."""

    def __init__(self, url, grpc_address):
        self.url, self.grpc_address = url, grpc_address
        self.channel = grpc.insecure_channel(grpc_address, options=CHANNEL_OPTIONS)
        self.inference = inference_pb2_grpc.InferenceStub(self.channel)
        self.admin = admin_pb2_grpc.AdminStub(self.channel)

    def status(self):
        return AdminClient(self.url).status()

    def nodes(self):
        return {node["id"]: node for node in self.status()["nodes"]}

    def greedy(self, prompt, max_tokens, **fields):
        return self.inference.GenerateUnary(greedy_request(prompt, max_tokens, **fields))

    def together(self, requests):
        calls = [self.inference.GenerateUnary.future(request) for request in requests]
        return [call.result() for call in calls]

    def wait_idle(self):
        """Waits until no request is live and no block is in use, and returns the nodes."""

        def idle():
            status = self.status()
            for node in status["nodes"]:
                blocks = node["blocks"]
                assert (
                    blocks["free"] + blocks["cached"] + blocks["pinned"] + blocks["in_use"] == blocks["total"]
                )
            busy = any(
                node["blocks"]["in_use"] or node["running"] or node["waiting"] for node in status["nodes"]
            )
            return not busy and not status["requests"] and {node["id"]: node for node in status["nodes"]}

        return wait_until(idle, "every block is given back")


class Cluster(ClusterHandle):
    def __init__(self, model, nodes=True, **settings):
        settings = {"device": "cpu", "prompt_nodes": 1, "decode_nodes": 1, "split": "always", **settings}
        # Tiny models repeat themselves, and tests count their steps and chunks, or stop them in mid-stream.
        settings.setdefault("speculative_config", {"method": "none"})
        self.model = str(model)
        self.folder = resolve_model(self.model, load_format=settings.get("load_format", "auto"))
        self.embedded = EmbeddedCluster(read_settings(model=self.model, **settings), nodes=nodes)
        super().__init__(self.embedded.url, self.embedded.grpc_address)

    def close(self):
        self.channel.close()
        self.embedded.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
