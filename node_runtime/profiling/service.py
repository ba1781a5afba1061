"""The NodeProfiling service, which starts and stops a node's profile and writes its trace."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from kvrelay_common.auth import child_environment
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2, profiling_pb2
from node_runtime.profiling.marks import Marks
from node_runtime.profiling.options import (
    Options,
    configured_folder,
    locked_scratch,
    make_scratch_folder,
    read_options,
    remove_abandoned_scratch,
)

if TYPE_CHECKING:
    from node_runtime.profiling.recording import Recording

# Python calls and GPU copies are recorded even while no step runs, so slices also end on a timer.
_MAX_SLICE_SECONDS = 10.0


class NodeProfiler:
    def __init__(
        self, info: node_pb2.NodeInfo, marks: Marks, device_thread: Executor, folder: str | None
    ) -> None:
        self._info = info
        self._marks = marks
        self._device_thread = device_thread
        self._folder = configured_folder(folder)
        # One task runs a profile from its start to its trace, even if the callers disconnect.
        self._profile: asyncio.Task[profiling_pb2.NodeTrace] | None = None
        self._stop: asyncio.Future[profiling_pb2.StopRecordingRequest] | None = None

    async def start_recording(self, given: profiling_pb2.ProfileOptions) -> profiling_pb2.StartRecordingReply:
        options = read_options(given)
        if self._profile and not self._profile.done():
            writing = self._stop and self._stop.done()
            raise RelayError(
                Reason.DUPLICATE_REQUEST,
                "the last trace is still being written. Try again when stop_profile has returned."
                if writing
                else "a profile is being taken already. Call stop_profile first.",
            )
        scratch = make_scratch_folder(self._folder)
        loop = asyncio.get_running_loop()
        began, self._stop = loop.create_future(), loop.create_future()
        profile = self._profile = asyncio.create_task(self._take(options, scratch, began, self._stop))
        await asyncio.wait([began, profile], return_when=asyncio.FIRST_COMPLETED)
        if profile.done():
            profile.result()
        return profiling_pb2.StartRecordingReply()

    async def stop_recording(self, request: profiling_pb2.StopRecordingRequest) -> profiling_pb2.NodeTrace:
        if not self._profile or self._profile.done() or not self._stop or self._stop.done():
            raise RelayError(Reason.BAD_REQUEST, "no profile is being taken. Call start_profile first.")
        self._stop.set_result(request)
        return await asyncio.shield(self._profile)

    async def close(self) -> None:
        """Drops a profile that nobody has stopped."""
        if self._profile:
            self._profile.cancel()
            await asyncio.wait([self._profile])

    async def _take(
        self,
        options: Options,
        scratch: Path,
        began: asyncio.Future[None],
        stop: asyncio.Future[profiling_pb2.StopRecordingRequest],
    ) -> profiling_pb2.NodeTrace:
        lock = ExitStack()
        try:
            lock.enter_context(locked_scratch(scratch))
            await asyncio.to_thread(remove_abandoned_scratch, scratch.parent)
            # Imported here, so that a node whose runner does not use torch never loads it.
            from node_runtime.profiling.recording import Recording, set_up_profiler

            set_up_profiler(self._info.device)
            kind = Recording
            if self._info.device.startswith("npu"):
                from node_runtime.profiling.npu_recording import NpuRecording

                kind = NpuRecording
            recording = kind(options, self._info.device, scratch)
            try:
                await self._between_steps(recording.begin)
                _check(recording)
                self._marks.listener = recording
                began.set_result(None)
                while not (await asyncio.wait([stop], timeout=_MAX_SLICE_SECONDS))[0]:
                    await self._between_steps(recording.cut)
            finally:
                self._marks.listener = None
                await self._between_steps(recording.end)
            if stop.result().discard:
                return profiling_pb2.NodeTrace(node=self._info.id)
            _check(recording)
            return await asyncio.to_thread(self._write, recording)
        finally:
            lock.close()
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)

    async def _between_steps(self, action: Callable[[], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._device_thread, action)

    def _write(self, recording: Recording) -> profiling_pb2.NodeTrace:
        """Runs a separate process, because parsing the slices would take the GIL from the steps."""
        node = self._info.id or f"{socket.gethostname()}_{os.getpid()}"
        # TensorBoard reads the worker and the time from the name. A node's id may hold anything.
        worker = re.sub(r"[^A-Za-z0-9_-]", "_", node)[:100]
        path = recording.scratch.parent / f"{worker}.{time.time_ns()}.pt.trace.json.gz"
        arguments = {
            "node": node,
            "device": self._info.device,
            "pid": os.getpid(),
            "path": str(path),
            "scratch": str(recording.scratch),
            "slices": list(map(str, recording.slices)),
            "options": dataclasses.asdict(recording.options),
            "thread_names": dict(recording.thread_names),
        }
        writer = subprocess.run(
            [sys.executable, "-m", "node_runtime.profiling.trace_file"],
            input="\n".join(map(json.dumps, (arguments, *recording.own_events))),
            capture_output=True,
            text=True,
            env=child_environment(),
        )
        if writer.returncode:
            cause = writer.stderr.strip().rpartition("\n")[2] or f"status {writer.returncode}"
            raise RelayError(Reason.INTERNAL_ERROR, f"the trace could not be written to {path}: {cause}")
        phases = json.loads(writer.stdout.splitlines()[-1])
        return profiling_pb2.NodeTrace(
            node=node, path=str(path), truncated=recording.truncated, phases=phases
        )


def _check(recording: Recording) -> None:
    if recording.failure:
        raise RelayError(Reason.INTERNAL_ERROR, f"torch's profiler failed: {recording.failure}")
