"""The node's end of the mask workers: it starts their processes and exchanges messages with them."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from kvrelay_common.auth import child_environment
from kvrelay_common.grammar_tokenizer import tokenizer_json
from node_runtime.grammar import mask_worker
from node_runtime.grammar.mask_worker import ADVANCE, CLOSE, COMPILED, EXITED, MASKS, OPEN, PREVIEW
from node_runtime.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

# Compiles run at a low priority. This many of them weigh less than two of the node's threads.
MAX_COMPILES = 16


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What the workers need of a model."""

    tokenizer: str  # as JSON, or empty if it cannot be read
    size: int
    end_token: int | None

    @classmethod
    def read(cls, folder: Path, size: int, end_token: int | None) -> Vocabulary:
        """A node whose tokenizer cannot be read refuses grammars, and serves all else."""
        try:
            return cls(tokenizer_json(folder), size, end_token)
        except Exception as error:  # tokenizers raises plain Exception
            log.warning("structured output is unavailable, because the tokenizer cannot be read: %s", error)
            return cls("", size, end_token)


@dataclass(eq=False, slots=True)
class GrammarRow:
    """One sequence's state in its grammar. It outlasts a preemption, so that needs no replay."""

    sequence: Sequence
    number: int
    worker: WorkerClient | None = None
    # The number of generated tokens that the newest mask follows, and that mask. The device thread reads it.
    latest: tuple[int, bytes] = (-1, b"")
    # The same number for its newest preview, that one's drafts, and the mask after each.
    preview: tuple[int, list[int], list[bytes]] = (-1, [], [])
    was_late: bool = False
    restarts: int = 0


RowResult = tuple[GrammarRow, int, Any, list[int]]


class WorkerClient(asyncio.Protocol):
    """One worker process, which serves one grammar. Tasks are queued until `flush`.

    `on_message` gets the client and each of the worker's messages. For MASKS, its only field is a list of
    (row, position, result, forced), without the rows that have left the worker meanwhile.
    """

    def __init__(
        self, server: ForkServer, grammar: str, team: str, is_dedicated: bool, on_message: Callable[..., None]
    ) -> None:
        self.grammar = grammar
        self.team = team
        self.is_dedicated = is_dedicated
        self.is_compiled = False
        self.rows: dict[int, GrammarRow] = {}  # by number
        self.recent_seconds = 0.0  # the CPU time of its recent lists of tasks
        self._on_message = on_message
        self._tasks: list[list[Any]] = []
        limits = mask_worker.DEDICATED_LIMITS if is_dedicated else mask_worker.SHARED_LIMITS
        self._unsent = [msgpack.packb([grammar, limits])]
        self._awaited: deque[list[int]] = deque()  # for each list in flight, the positions of its masks
        self._unpacker = msgpack.Unpacker()
        self._transport: asyncio.Transport | None = None
        self._is_closed = False
        self._compile_ended = asyncio.Event()
        self._starting = asyncio.create_task(self._start(server))

    @property
    def load(self) -> int:
        """Its rows, counting the choices that have yet to fork."""
        return sum(row.sequence.slots_wanted for row in self.rows.values())

    @property
    def is_busy(self) -> bool:
        return any(self._awaited)

    def rows_of(self, request: object) -> list[GrammarRow]:
        return [row for row in self.rows.values() if row.sequence.request is request]

    def add(self, row: GrammarRow) -> None:
        """The worker replays the tokens that the sequence has already generated."""
        sequence, spec = row.sequence, row.sequence.sampling
        assert spec
        self.rows[row.number], row.worker = row, self
        generated = sequence.tokens[sequence.prompt_length :].tolist()
        self._tasks.append(
            [OPEN, row.number, id(sequence.request), generated, list(spec.stop_token_ids), spec.min_tokens]
        )

    def advance(self, row: GrammarRow, token_id: int) -> None:
        """A step's tokens for one row share a task, since only the last needs a mask."""
        if self._tasks and self._tasks[-1][:2] == [ADVANCE, row.number]:
            self._tasks[-1].append(token_id)
        else:
            self._tasks.append([ADVANCE, row.number, token_id])

    def preview(self, row: GrammarRow, drafts: list[int]) -> None:
        self._tasks.append([PREVIEW, row.number, *drafts])

    def remove(self, row: GrammarRow) -> None:
        del self.rows[row.number]
        row.worker = None
        self._tasks.append([CLOSE, row.number])

    def flush(self) -> None:
        if not self._tasks:
            return
        rows = (self.rows.get(number) for kind, number, *_ in self._tasks if kind != CLOSE)
        self._awaited.append([row.sequence.generated if row else -1 for row in rows])
        packed, self._tasks = msgpack.packb(self._tasks), []
        if not self._transport:
            self._unsent.append(packed)
        elif not self._transport.is_closing():
            self._transport.write(packed)

    def close(self) -> None:
        """Kills the worker, whatever it is computing."""
        self._is_closed = True
        self._starting.cancel()
        if self._transport:
            self._transport.abort()

    async def _start(self, server: ForkServer) -> None:
        async with server.compile_slots:
            try:
                link = await server.fork()
                await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=link)
            except OSError as error:
                log.warning("a grammar worker cannot start: %s", error)
                self.connection_lost(error)
                return
            await self._compile_ended.wait()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(b"".join(self._unsent))
        self._unsent = []

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for kind, *fields in self._unpacker:
            if self._is_closed:
                return
            if kind == COMPILED:
                self.is_compiled = True
                self._compile_ended.set()
            elif kind == MASKS:
                fields = [self._match_results(*fields)]
            self._on_message(self, kind, *fields)

    def _match_results(self, seconds: float, results: list[list[Any]]) -> list[RowResult]:
        if positions := self._awaited.popleft():
            self.recent_seconds = max(seconds, self.recent_seconds / 2)
        return [
            (self.rows[number], position, result, forced)
            for (number, result, forced), position in zip(results, positions, strict=True)
            if number in self.rows
        ]

    def connection_lost(self, error: Exception | None) -> None:
        if not self._is_closed:
            self._on_message(self, EXITED, 0)


class ForkServer:
    """The process that forks workers. It starts when it is first needed, and again if it has died."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._forking = asyncio.Lock()
        self.compile_slots = asyncio.Semaphore(MAX_COMPILES)

    def start(self) -> socket.socket:
        if self._control and self._process and self._process.poll() is None:
            return self._control
        self.close()
        vocabulary, (control, theirs) = self._vocabulary, socket.socketpair()
        end_token = -1 if vocabulary.end_token is None else vocabulary.end_token
        arguments = theirs.fileno(), -(-vocabulary.size // 32) * 4, end_token
        environment = child_environment() | {"TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        with theirs, tempfile.TemporaryFile() as tokenizer:
            tokenizer.write(vocabulary.tokenizer.encode())
            tokenizer.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", mask_worker.__name__, *map(str, arguments)],
                env=environment,
                stdin=tokenizer,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        control.setblocking(False)
        self._control = control
        return control

    async def fork(self) -> socket.socket:
        """The node's end of a new worker's socket. Closing it kills the worker."""
        async with self._forking:
            while True:
                ours, theirs = socket.socketpair()
                with theirs:
                    try:
                        socket.send_fds(self.start(), [b"."], [theirs.fileno()])
                        return ours
                    except OSError as error:
                        ours.close()
                        if not isinstance(error, BlockingIOError):
                            raise
                await asyncio.sleep(0.01)  # the server is still reading the tokenizer

    def close(self) -> None:
        if self._control:
            self._control.close()
            self._control = None
        if self._process:
            threading.Thread(target=self._process.wait, name="kvrelay-reap", daemon=True).start()
            self._process = None
