"""Gets each constrained sequence its next token mask from worker processes, off the step's path.

A step that is launched ahead computes its forward pass while the workers take in the last step's tokens,
and waits for their masks only as long as that costs the other rows nothing. A row whose mask is late draws
no token. It, and any row whose masks are known to be slow, sits steps out until its mask has come.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack

from kvrelay_common.auth import child_environment
from kvrelay_common.grammar_tokenizer import tokenizer_json
from kvrelay_proto.errors import Reason, RelayError
from node_runtime.grammar import mask_worker
from node_runtime.grammar.mask_worker import ADVANCE, CLOSE, COMPILED, EXITED, INVALID, MASKS, OPEN
from node_runtime.scheduler.batch import NewToken, ScheduledBatch
from node_runtime.scheduler.output import MASK_LATE, ModelRunnerOutput
from node_runtime.scheduler.sequence import Sequence, State

log = logging.getLogger(__name__)

# Requests with the same grammar share a worker up to this many rows. One request's rows always do.
_ROWS_A_WORKER = 4
_IDLE_WORKERS = 16  # which keep their grammars compiled
_COMPILES_A_GRAMMAR = 4
# Masks may take this share of a step. The rest is for launching the next one.
_SHARE_OF_STEP = 0.7
_SHORTEST_WINDOW_SECONDS = 0.001
# A step in which every row has a grammar waits longer, since it has nothing else to deliver.
_PATIENT_WINDOWS, _SHORTEST_PATIENCE_SECONDS = 3, 0.005
_RECENT_STEPS = 8
_RESTARTS = 2
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)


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
class _Row:
    """One sequence's place in its grammar. It outlasts a preemption, which then needs no replay."""

    sequence: Sequence
    number: int
    worker: _Worker | None = None
    # For the device thread: the number of generated tokens that the newest mask follows, and that mask.
    latest: tuple[int, bytes] = (-1, b"")
    was_late: bool = False
    restarts: int = 0


class StepMasks:
    """The masks of one step's draws. The device thread calls it, once the forward pass is queued."""

    def __init__(self, wanted: dict[int, tuple[_Row, int]], is_patient: bool) -> None:
        self.is_patient = is_patient
        self.late_samples: list[int] = []
        self._wanted = wanted  # by draw, each with its position in the answer
        self._awaited = list(wanted.values())
        self._released = threading.Event()

    def __call__(self) -> dict[int, bytes]:
        self._released.wait()
        masks = {}
        for draw, (row, position) in self._wanted.items():
            latest, mask = row.latest
            if latest == position:
                masks[draw] = mask
            else:
                self.late_samples.append(draw)
        return masks

    def release(self) -> None:
        self._released.set()

    def release_if_complete(self) -> None:
        while self._awaited:
            row, position = self._awaited[-1]
            if row.latest[0] != position and row.worker and not row.was_late:
                return
            self._awaited.pop()
        self.release()


class MaskPool:
    """Everything here runs on the event loop. `wake` asks for a step, and `fail` ends a request."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        slots: int,
        wake: Callable[[], None],
        fail: Callable[[Sequence, RelayError], None],
    ) -> None:
        self.server = ForkServer(vocabulary)
        self._most_rows = 2 * slots  # the batch, and as many that are next in the queue
        self._wake = wake
        self._fail = fail
        self._loop = asyncio.get_running_loop()
        self._rows: dict[Sequence, _Row] = {}
        self._numbers = itertools.count()
        self._workers: dict[str, list[_Worker]] = {}  # by grammar
        self._idle: dict[_Worker, None] = {}  # an ordered set, oldest first
        self._steps: deque[StepMasks | None] = deque()  # those in flight
        self._step_seconds: deque[float] = deque([0.0], _RECENT_STEPS)
        self._deadline: asyncio.TimerHandle | None = None

    def close(self) -> None:
        for masks in filter(None, self._steps):
            masks.release()
        for worker in [each for workers in self._workers.values() for each in workers]:
            self._retire(worker)
        self.server.close()

    # Sequences

    def start(self, sequences: Iterable[Sequence]) -> None:
        """Asks for their first masks. A queued one may be put off, and the scheduler then names it again."""
        compiling: set[str] = set()
        for sequence in sequences:
            if sequence in self._rows or sequence.ended or not sequence.sampling:
                continue
            grammar, may_wait = sequence.sampling.grammar, sequence.state is State.WAITING
            if may_wait and (len(self._rows) >= self._most_rows or grammar in compiling):
                continue
            if worker := self._worker_for(sequence, may_wait):
                self._open(sequence, worker)
            else:
                compiling.add(grammar)
        self._flush()

    def forget(self, sequence: Sequence) -> None:
        row = self._rows.pop(sequence, None)
        if not row or not (worker := row.worker):
            return
        worker.remove(row)
        if not worker.rows:
            if worker.is_busy or not worker.may_be_shared:
                self._retire(worker)  # which stops whatever it was computing
            else:
                worker.flush()
                self._idle[worker] = None
                if len(self._idle) > _IDLE_WORKERS:
                    self._retire(next(iter(self._idle)))
        self._release_complete_step()

    # Steps

    def on_planned(self, batch: ScheduledBatch) -> None:
        wanted, plan = {}, batch.plan
        for draw, index in enumerate(plan.sample_rows if self._rows else ()):
            # Answers that fork here draw their first tokens under their parent's mask.
            if row := self._rows.get(sequence := batch.rows[index]):
                wanted[draw] = row, plan.starts[index] + plan.counts[index] - sequence.prompt_length
        plan.masks = masks = (
            StepMasks(wanted, len(wanted) == len(batch.sampled_sequences)) if wanted else None
        )
        self._steps.append(masks)
        if masks:
            masks.release_if_complete()
            if len(self._steps) == 1:
                self._set_deadline(masks)

    def mark_late_samples(self, batch: ScheduledBatch, result: ModelRunnerOutput) -> None:
        """Call it before the scheduler takes in the result."""
        if masks := self._steps[0]:
            for draw in masks.late_samples:
                result.tokens[draw] = MASK_LATE
                if row := self._rows.get(batch.sampled_sequences[draw]):
                    row.was_late = True

    def on_landed(self, tokens: list[NewToken], seconds: float) -> None:
        self._step_seconds.append(seconds)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        if self._steps.popleft():
            self._advance(tokens)
        if self._steps and (following := self._steps[0]):
            following.release_if_complete()
            self._set_deadline(following)

    def _advance(self, tokens: list[NewToken]) -> None:
        window = self._window
        for token in tokens:
            sequence = token.sequence
            if sequence.masked is None or sequence.ended:
                continue
            if row := self._rows.get(sequence):
                assert row.worker
                row.was_late, sequence.masks_keep_up = False, row.worker.seconds < window
                row.worker.tasks.append([ADVANCE, row.number, token.token_id])
            elif worker := self._worker_for(sequence, may_wait=False):  # it has just forked
                self._open(sequence, worker)
        self._flush()

    @property
    def _window(self) -> float:
        short_step = sorted(self._step_seconds)[len(self._step_seconds) // 4]
        return max(_SHARE_OF_STEP * short_step, _SHORTEST_WINDOW_SECONDS)

    def _set_deadline(self, masks: StepMasks) -> None:
        """Call it when the step has the device."""
        window = self._window
        if masks.is_patient:
            window = max(_PATIENT_WINDOWS * window, _SHORTEST_PATIENCE_SECONDS)
        self._deadline = self._loop.call_later(window, masks.release)

    def _release_complete_step(self) -> None:
        for masks in filter(None, self._steps):
            masks.release_if_complete()

    # Workers

    def _worker_for(self, sequence: Sequence, may_wait: bool, alone: bool = False) -> _Worker | None:
        assert sequence.sampling
        grammar = sequence.sampling.grammar
        workers = self._workers.setdefault(grammar, [])
        for worker in workers:
            if any(row.sequence.request is sequence.request for row in worker.rows.values()):
                return worker
        for worker in () if alone else workers:
            fits = not worker.rows or worker.load + sequence.slots_wanted <= _ROWS_A_WORKER
            if fits and worker.may_be_shared:
                self._idle.pop(worker, None)
                return worker
        if may_wait and sum(not each.is_compiled for each in workers) >= _COMPILES_A_GRAMMAR:
            return None
        workers.append(worker := _Worker(self.server, grammar, self._on_message, may_be_shared=not alone))
        return worker

    def _open(self, sequence: Sequence, worker: _Worker, restarts: int = 0) -> None:
        """The worker replays the tokens that the sequence has already."""
        assert sequence.sampling
        row = self._rows.setdefault(sequence, _Row(sequence, next(self._numbers)))
        row.restarts, sequence.masks_keep_up = restarts, False
        generated, spec = sequence.tokens[sequence.prompt_length :].tolist(), sequence.sampling
        worker.add(row)
        worker.tasks.append(
            [OPEN, row.number, id(sequence.request), generated, list(spec.stop_token_ids), spec.min_tokens]
        )

    def _flush(self) -> None:
        for workers in self._workers.values():
            for worker in workers:
                worker.flush()

    def _retire(self, worker: _Worker) -> list[_Row]:
        """Returns the rows that it had."""
        worker.close()
        self._idle.pop(worker, None)
        self._workers[worker.grammar].remove(worker)
        if not self._workers[worker.grammar]:
            del self._workers[worker.grammar]
        rows = list(worker.rows.values())
        for row in rows:
            worker.remove(row)
        return rows

    def _on_message(self, worker: _Worker, kind: int, *fields: Any) -> None:
        if kind == MASKS:
            self._take_masks(worker, *fields)
        elif kind == COMPILED:
            worker.is_compiled = True
            self._wake()
        elif kind == INVALID:
            self._fail_rows(self._retire(worker), Reason.BAD_REQUEST, fields[0])
        else:
            self._on_exit(worker, *fields)
        self._release_complete_step()

    def _take_masks(self, worker: _Worker, seconds: float, is_slow: bool, results: list[list[Any]]) -> None:
        worker.may_be_shared &= not is_slow
        positions = worker.note_answer(seconds)
        for (number, result), position in zip(results, positions, strict=True):
            if not (row := worker.rows.get(number)):
                continue
            if isinstance(result, str):
                self._fail_rows([row], Reason.BAD_REQUEST, result)
                continue
            row.latest = position, result or row.latest[1]
            row.sequence.masked = position
            if not row.sequence.masks_keep_up:
                self._wake()

    def _on_exit(self, worker: _Worker, signal_number: int) -> None:
        """Each request goes on in a worker of its own, unless it is clear that its grammar was the cause."""
        rows = self._retire(worker)
        is_clear = not worker.is_compiled or len({id(row.sequence.request) for row in rows}) == 1
        if is_clear and signal_number == signal.SIGPROF:
            slow_compile = f"compiling the grammar takes over {mask_worker.COMPILE_SECONDS:g} s. Simplify it."
            self._fail_rows(
                rows, Reason.BAD_REQUEST, mask_worker.OVER_BUDGET if worker.is_compiled else slow_compile
            )
        elif is_clear and signal_number in _CRASHES:
            self._fail_rows(rows, Reason.BAD_REQUEST, "the grammar is nested too deeply. Simplify it.")
        for row in rows:
            if row.sequence.ended:
                continue
            if row.restarts >= _RESTARTS:
                message = "the node's grammar workers keep exiting. Check its log and its free memory."
                self._fail_rows([row], Reason.INTERNAL_ERROR, message)
            elif successor := self._worker_for(row.sequence, may_wait=False, alone=True):
                self._open(row.sequence, successor, row.restarts + 1)
        self._flush()

    def _fail_rows(self, rows: list[_Row], reason: Reason, message: str) -> None:
        for row in rows:
            self._fail(row.sequence, RelayError(reason, message, "grammar"))


@dataclass(eq=False)
class _Worker(asyncio.Protocol):
    """The node's end of one worker process."""

    server: ForkServer
    grammar: str
    on_message: Callable[..., None]
    may_be_shared: bool
    rows: dict[int, _Row] = field(default_factory=dict)  # by number
    tasks: list[list[Any]] = field(default_factory=list)  # not sent yet
    is_compiled: bool = False
    seconds: float = 0.0  # the CPU time that its recent lists of tasks took

    def __post_init__(self) -> None:
        self._unsent = [msgpack.packb(self.grammar)]
        self._asked: deque[list[int]] = deque()  # for each list in flight, the positions of its masks
        self._unpacker = msgpack.Unpacker()
        self._transport: asyncio.Transport | None = None
        self._is_closed = False
        self._connecting = asyncio.create_task(self._connect())

    @property
    def load(self) -> int:
        return sum(row.sequence.slots_wanted for row in self.rows.values())

    def add(self, row: _Row) -> None:
        self.rows[row.number], row.worker = row, self

    def remove(self, row: _Row) -> None:
        del self.rows[row.number]
        row.worker = None
        self.tasks.append([CLOSE, row.number])

    def flush(self) -> None:
        if not self.tasks:
            return
        wanted = (self.rows.get(number) for kind, number, *_ in self.tasks if kind != CLOSE)
        self._asked.append([row.sequence.generated if row else -1 for row in wanted])
        packed, self.tasks = msgpack.packb(self.tasks), []
        if not self._transport:
            self._unsent.append(packed)
        elif not self._transport.is_closing():
            self._transport.write(packed)

    @property
    def is_busy(self) -> bool:
        return any(self._asked)

    def note_answer(self, seconds: float) -> list[int]:
        positions = self._asked.popleft()
        if positions:
            self.seconds = max(seconds, self.seconds / 2)
        return positions

    def close(self) -> None:
        self._is_closed = True
        if self._transport:
            self._transport.abort()
        else:
            self._connecting.cancel()

    async def _connect(self) -> None:
        try:
            link = await self.server.fork()
            await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=link)
        except OSError as error:
            log.warning("a grammar worker cannot start: %s", error)
            self.connection_lost(error)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(b"".join(self._unsent))
        self._unsent = []

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for message in self._unpacker:
            if not self._is_closed:
                self.on_message(self, *message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._is_closed:
            self.on_message(self, EXITED, 0)


class ForkServer:
    """The process that forks workers. It starts when it is first needed, and again if it has died."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._turn = asyncio.Lock()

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
        async with self._turn:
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
