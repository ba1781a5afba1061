"""A node process with the real scheduler and services, and a runner that computes nothing.

A request's seed names its stream. When it is told to stop, the node reports when it sampled each token.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from decode_node.service import DECODE_ROLE
from kvrelay.launch.child import Parent
from kvrelay.launch.process import configure_logging, run_until_signal, settle_in
from kvrelay.tools.bench.coordinator.script import token_at
from kvrelay_common.rpc import join_address
from kvrelay_proto.layout import LAYOUT_VERSION, block_bytes
from kvrelay_proto.v1.node_pb2 import KvLayout, MemoryUse
from node_runtime.backends.native import native_backend
from node_runtime.kv_cache.groups import layout_plan
from node_runtime.kv_transfer.transports import allocate_region
from node_runtime.scheduler.output import ModelRunnerOutput, SchedulerOutput
from node_runtime.server.app import host_node
from node_runtime.settings import HostSettings
from prompt_node.service import PROMPT_ROLE

_BLOCK_SIZE = 16


@dataclass(frozen=True, slots=True)
class _Finished:
    step: ModelRunnerOutput

    def result(self) -> ModelRunnerOutput:
        return self.step


class MockRunner:
    pipeline_depth = 1
    layers_run = 0
    device_name = "cpu"

    def __init__(self, script: list[int], vocab_size: int, streams: int, length: int, rate: float) -> None:
        self.layout = KvLayout(
            version=LAYOUT_VERSION,
            model_fingerprint="mock",
            layers=1,
            kv_heads=1,
            head_dim=2,
            dtype="float32",
            block_size=_BLOCK_SIZE,
            width=1,
            head_count=1,
        )
        self.vocab_size = vocab_size
        self.probe_token = 0
        self.max_model_len = length
        self.max_num_seqs = streams
        self.max_num_batched_tokens = streams * length
        self.cache_groups = layout_plan(self.layout).groups
        self.num_blocks = self.array_blocks = streams * (length // _BLOCK_SIZE + 2)
        self.region = allocate_region(self.num_blocks * block_bytes(self.layout), torch.device("cpu"))
        self.sampled_at: dict[int, list[float]] = defaultdict(list)  # by stream
        self._script = script
        self._interval = 1 / rate
        self._due = 0.0
        self._slots: dict[int, tuple[int, int]] = {}  # the stream, and its prompt's length

    def launch(self, plan: SchedulerOutput) -> _Finished:
        for load in plan.loads:
            self._slots[load.slot] = load.sampling.seed, load.prompt_length
        streams, tokens, is_decoding = [], [], False
        for row, slot in zip(plan.sample_rows, plan.sample_slots, strict=True):
            stream, prompt_length = self._slots[slot]
            position = plan.starts[row] + plan.counts[row] - prompt_length
            is_decoding |= position > 1
            streams.append(stream)
            tokens.append(token_at(self._script, stream, position))
        if is_decoding:  # the short requests that time a first token do not wait
            self._keep_pace()
        now = time.perf_counter()
        for stream in streams:
            self.sampled_at[stream].append(now)
        return _Finished(ModelRunnerOutput(tokens))

    def memory_use(self) -> MemoryUse:
        return MemoryUse()

    def _keep_pace(self) -> None:
        """A late step is made up for by the next, but a pause is not followed by a burst."""
        now = time.perf_counter()
        self._due = max(self._due + self._interval, now - self._interval)
        time.sleep(max(0.0, self._due - now))


async def _serve(parent: Parent, orders: dict[str, Any]) -> None:
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    parent.when_gone(lambda: loop.call_soon_threadsafe(stopped.set))
    runner = MockRunner(**orders["runner"])
    host = HostSettings(role=orders["role"], join=(orders["coordinator"],))
    backend = native_backend(lambda: runner)
    async with host_node(Path(orders["folder"]), backend, host, (PROMPT_ROLE, DECODE_ROLE)) as hosted:
        settle_in()
        parent.report(address=join_address(hosted.node.info.host, hosted.node.info.port))
        await stopped.wait()
        parent.report(sampled_at=runner.sampled_at)
        os._exit(0)  # an orderly stop would have gRPC log a farewell in every peer


def main() -> None:
    parent = Parent()
    configure_logging("mock node", "error")
    run_until_signal(_serve(parent, parent.orders), lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
