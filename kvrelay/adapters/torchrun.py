"""The processes of one torchrun job, which all run the same program. Rank 0 acts, and tells the others."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import socket
import struct
import time
from collections.abc import Callable
from typing import Any, TextIO

from kvrelay.api.errors import InvalidInputError, invalid, shown
from kvrelay_proto.errors import Reason, RelayError, StartupError

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_MEETING_SECONDS = 300.0
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
# Every rank makes its runners in the same order, so the count tells one meeting from the next.
_meetings = itertools.count()


def check_ranks(rank: object, local_rank: object, world_size: object) -> None:
    if not isinstance(world_size, int) or world_size < 1:
        raise invalid(
            f"world_size is {shown(world_size)}. It must be a whole number of at least 1.", "world_size"
        )
    if not isinstance(rank, int) or not 0 <= rank < world_size:
        raise invalid(f"rank is {shown(rank)}. It must be from 0 to {world_size - 1}.", "rank")
    if world_size > 1 and "MASTER_PORT" not in os.environ:
        raise invalid(
            f"world_size is {world_size}, but MASTER_PORT is not set. Start the program with `torchrun "
            f"--nproc-per-node {world_size}`, or run one process with tensor_parallel_size={world_size}.",
            "world_size",
        )
    here = os.environ.get("LOCAL_WORLD_SIZE", str(world_size))
    if local_rank != rank or (world_size > 1 and here != str(world_size)):
        raise invalid(
            f"rank {rank} of {world_size} has local_rank {shown(local_rank)} of {here}, but a model's ranks "
            "must all be on one host. Run torchrun with --nnodes 1, "
            "and pass on its RANK, LOCAL_RANK and WORLD_SIZE.",
            "local_rank",
        )


class TorchrunGroup:
    """They meet at a Unix socket without a file, which only their own user may join."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._peers: list[TextIO] = []
        if world_size == 1:
            return
        job = json.dumps([os.getuid(), next(_meetings), *map(os.environ.get, _JOB_VARIABLES)])
        address = f"\0kvrelay-job-{hashlib.sha256(job.encode()).hexdigest()[:32]}"
        try:
            ends = [_dial(address)] if rank else _accept(address, world_size - 1)
        except OSError as error:
            raise StartupError(
                f"the {world_size} ranks did not meet ({error}). Each must make the runner, and jobs that "
                "run at once need different values of MASTER_PORT."
            ) from None
        for end in ends:
            with end:  # the file keeps it open
                self._peers.append(end.makefile("rw", encoding="utf-8"))

    def on_rank_zero(self, call: object, action: Callable[[], Any]) -> Any:
        """Gives every rank the JSON that `action` returns, or its error. All must name the same `call`."""
        if not self._peers:
            return action()
        name = hashlib.sha256(repr(call).encode()).hexdigest()
        if self._rank:
            self._send(name)
            return _unwrap(*self._receive()[0])
        try:
            if any(theirs != name for theirs in self._receive()):
                raise invalid(
                    "the ranks made different calls. Give all of them the same inputs, in one order."
                )
            result = action()
        except Exception as error:
            reason = error.reason if isinstance(error, RelayError) else Reason.INTERNAL_ERROR
            self._send([None, type(error).__name__, reason.name, str(error)])
            raise
        self._send([result])
        return result

    def close(self) -> None:
        while self._peers:
            with contextlib.suppress(OSError):
                self._peers.pop().close()

    def _send(self, message: object) -> None:
        for peer in self._peers:
            with contextlib.suppress(OSError):  # the next read says that it has gone
                peer.write(json.dumps(message) + "\n")
                peer.flush()

    def _receive(self) -> list[Any]:
        try:
            return [json.loads(peer.readline()) for peer in self._peers]
        except (OSError, ValueError):
            raise RelayError(
                Reason.NOT_SERVING, "another rank has ended or shut its runner down. See its output."
            ) from None


def _unwrap(result: Any, kind: str = "", reason: str = "", message: str = "") -> Any:
    if kind == StartupError.__name__:
        raise StartupError(message)
    if kind:
        raise (InvalidInputError if kind == InvalidInputError.__name__ else RelayError)(
            Reason[reason], message
        )
    return result


def _accept(address: str, count: int) -> list[socket.socket]:
    ends: list[socket.socket] = []
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(count)
        listener.settimeout(_MEETING_SECONDS)
        while len(ends) < count:
            if _is_our_user(end := listener.accept()[0]):
                ends.append(end)
            else:
                end.close()
    return ends


def _dial(address: str) -> socket.socket:
    deadline = time.monotonic() + _MEETING_SECONDS
    while time.monotonic() < deadline:
        end = socket.socket(socket.AF_UNIX)
        if not end.connect_ex(address) and _is_our_user(end):
            return end
        end.close()
        time.sleep(0.05)
    raise TimeoutError("rank 0 did not come")


def _is_our_user(end: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.getuid())
