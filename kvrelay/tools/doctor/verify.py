"""Runs a small split generation on the chosen device, backend, transport and layouts."""

from __future__ import annotations

import contextlib
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from kvrelay.api.admin_client import AdminClient
from kvrelay.launch.child import Child
from kvrelay.launch.embedded import EmbeddedCluster
from kvrelay.launch.process import Progress
from kvrelay.tools.doctor import random_model, verdict
from kvrelay.tools.doctor.findings import Finding
from kvrelay.tools.doctor.reference import Logprobs
from kvrelay.tools.doctor.several_hosts import HostPlace, HostRanks
from kvrelay.tools.doctor.watched_child import WatchedChild
from kvrelay_common.rpc import CHANNEL_OPTIONS, relay_errors
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_proto.errors import RelayError, StartupError
from kvrelay_proto.v1 import inference_pb2, inference_pb2_grpc

# Several chunks, one token past a whole block, whole blocks, and part of one.
PROMPTS = [
    random.Random(length).choices(range(random_model.BYTE_TOKENS), k=length) for length in (300, 129, 128, 9)
]
_CLUSTER = {
    "prompt_nodes": 1,
    "decode_nodes": 1,
    "split": "always",
    "kv_blocks": 64,
    "max_model_len": random_model.MAX_TOKENS,
    "max_num_seqs": len(PROMPTS),
    "max_num_batched_tokens": 256,
    "max_restarts": 0,
}
_PATIENCE_SECONDS = 120.0


def verify(settings: ClusterSettings, progress: Progress, place: HostPlace) -> Iterator[Finding]:
    try:
        yield from _verify(settings, progress, place)
    except (StartupError, RelayError) as error:
        yield Finding(verdict.GROUP, "run", False, str(error))


def _verify(settings: ClusterSettings, progress: Progress, place: HostPlace) -> Iterator[Finding]:
    native, layouts = (
        settings.backend == "native",
        [settings.layout_of(role) for role in ("prompt", "decode")],
    )
    # Enough for the router to use every replica.
    prompts = [
        _varied(prompt, turn) for turn in range(max(each.data for each in layouts)) for prompt in PROMPTS
    ]
    with tempfile.TemporaryDirectory(prefix="kvrelay-doctor-") as folder:
        random_model.write_model(Path(folder), layouts)
        settings = read_settings(**settings.model_dump(exclude_unset=True) | _CLUSTER | {"model": folder})
        if place.node_rank:
            with HostRanks.start(Path(folder), settings, place, "", progress) as ranks:
                ranks.wait()
            yield Finding(verdict.GROUP, "run", True, "This host's ranks ran. Host 0 judges the answers.")
            return
        with _cluster(settings, place, progress) as (cluster, nodes):
            progress("doctor", "generating")
            results = generate(cluster.grpc_address, with_logprobs=native, prompts=prompts)
        progress("doctor", "computing the reference")
        expected = _reference(folder, prompts, results)

    places = ", ".join(f"{node['id']} on {_devices(node)}" for node in nodes)
    yield Finding(verdict.GROUP, "run", True, f"{settings.backend} back end: {places}")
    if any(each.ranks > each.tensor or each.expert_parallel for each in layouts):
        served = {
            name for each in results for name in (each.route.prompt_node, each.route.decode_node) if name
        }
        detail = f"{layouts[0]}, into {layouts[1]}. {len(served)} of the {len(nodes)} replicas had requests"
        yield Finding(verdict.GROUP, "layouts", True, detail)
    yield verdict.judge_handoff(results)
    # TensorRT-LLM has one transport, under a name of its own.
    yield verdict.judge_transport(results, settings.kv_transport if native else "auto")
    on_cpu = all(node["device"] == "cpu" for node in nodes)
    # The model is saved in float16, which accelerators keep.
    dtype = settings.dtype if settings.dtype != "auto" else "float32" if on_cpu else "float16"
    yield verdict.judge_choices(results, expected, dtype)


@contextlib.contextmanager
def _cluster(
    settings: ClusterSettings, place: HostPlace, progress: Progress
) -> Iterator[tuple[EmbeddedCluster, list[dict[str, Any]]]]:
    """Gives the status of each replica too, once all are ready."""
    with EmbeddedCluster(settings, progress, nodes=settings.nnodes == 1) as cluster:
        admin = AdminClient(cluster.url, cluster.access)
        if settings.nnodes == 1:
            yield cluster, admin.status()["nodes"]
            return
        replicas = sum(settings.layout_of(role).data for role in ("prompt", "decode"))
        with HostRanks.start(Path(settings.model), settings, place, cluster.grpc_address, progress) as ranks:
            ranks.wait(lambda: sum(node["state"] == "ready" for node in admin.status()["nodes"]) == replicas)
            yield cluster, admin.status()["nodes"]
            ranks.drain()


def _varied(prompt: list[int], turn: int) -> list[int]:
    """No two turns share a prefix, which would be found in a cache and not handed off."""
    return [(token + turn) % random_model.BYTE_TOKENS for token in prompt]


def _devices(node: dict[str, Any]) -> str:
    return "+".join(rank["device"] for rank in node["ranks"] or [node])


def _reference(
    folder: str, prompts: list[list[int]], results: list[inference_pb2.GenerateResult]
) -> list[Logprobs]:
    outputs = [list(result.choices[0].token_ids) for result in results]
    orders = {"folder": folder, "prompts": prompts, "outputs": outputs}
    quiet_and_on_the_cpu = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    child = Child("kvrelay.tools.doctor.reference", orders, quiet_and_on_the_cpu)
    with contextlib.closing(WatchedChild(child, _PATIENCE_SECONDS)) as reference:
        if "exited" in (report := reference.next_report()):
            raise StartupError(f"transformers could not compute the reference: {report['exited']}.")
    return report["logprobs"]


def generate(
    grpc_address: str, with_logprobs: bool, prompts: list[list[int]] = PROMPTS
) -> list[inference_pb2.GenerateResult]:
    """Sends the prompts together, so that they share steps."""
    sampling = inference_pb2.Sampling(
        max_tokens=verdict.NEW_TOKENS, temperature=0, ignore_eos=True, logprobs=0 if with_logprobs else None
    )
    requests = [inference_pb2.GenerateRequest(prompt_token_ids=each, sampling=sampling) for each in prompts]
    with grpc.insecure_channel(grpc_address, options=CHANNEL_OPTIONS) as channel, relay_errors():
        stub = inference_pb2_grpc.InferenceStub(channel)
        calls = [stub.GenerateUnary.future(request, timeout=_PATIENCE_SECONDS) for request in requests]
        return [call.result() for call in calls]
