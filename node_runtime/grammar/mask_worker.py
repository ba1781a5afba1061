"""The processes that compute grammars' token masks, with llguidance.

They are processes because llguidance holds the GIL while it consumes a token, which takes an ambiguous
grammar hundreds of milliseconds, and because a thread cannot be stopped. A fork server reads the tokenizer
once, and forks a worker for each socket that the node sends it. A worker serves one grammar, in msgpack:

    node:    [grammar, limits], then lists of [OPEN, row, request, tokens, stop tokens, min_tokens],
             [ADVANCE, row, token, ...], [PREVIEW, row, draft, ...] and [CLOSE, row]
    worker:  [COMPILED] or [INVALID, cause], then for each list [MASKS, CPU seconds, [[row, result, forced]]]
    server:  [EXITED, signal or 0], once the worker has gone

A result is a mask, None if that equals the row's last mask, OVER_BUDGET, or the text of an error.
That of a preview is [drafts, the mask after each]. `forced` has the tokens that the grammar forces next.
Every limit is in CPU time, so a busy machine fails no grammar.
"""

from __future__ import annotations

import contextlib
import logging
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack

from kvrelay_common.grammar_tokenizer import grammar_tokenizer
from kvrelay_proto.errors import RelayError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

OPEN, ADVANCE, PREVIEW, CLOSE = range(4)
COMPILED, INVALID, MASKS, EXITED = range(4)
OVER_BUDGET = 0


class MaskLimits(NamedTuple):
    """What a worker allows each request, in CPU seconds."""

    token_seconds: float
    burst_seconds: float  # how far it may fall behind that rate
    grace_seconds: float  # how far one call may overrun that before the worker is killed
    # Whether replayed tokens earn `token_seconds` too. In a shared worker, a long replay delays the others.
    credits_replay: bool


# A request that exceeds these moves to a dedicated worker.
SHARED_LIMITS = MaskLimits(0.002, 0.1, 0.2, credits_replay=False)
# A request that exceeds these fails.
DEDICATED_LIMITS = MaskLimits(0.05, 2.0, 1.0, credits_replay=True)
# Several times the coordinator's limit, so that what passed there passes on a slower host.
COMPILE_SECONDS = 20.0

# For compiles and slow grammars, so that the node's steps come first.
_NICENESS = 10
_COMPILE_STACK_BYTES = 8 << 20
# Classes of tokens. Where a grammar allows a whole class, llguidance skips that part of the vocabulary.
# Its own classes are the last four, which suit JSON strings. Under a narrower pattern with a bound, such as
# [a-z ]{4000}, they would leave it to walk the whole vocabulary for every token.
_SLICES = [
    *(f"{letters}{{1,16}}" for letters in ("[a-z ]", "[a-zA-Z ]")),
    r"[\x20\x0A\x0D\x09]+",
    *(r'[^"\\\x00-\x1F\x7F]' + count for count in ("{1,10}", "{1,30}", "+")),
]
_MAX_CAUSE_LENGTH = 300
_READ_BYTES = 1 << 16

_Result = bytearray | str | int | tuple[list[int], list[bytearray]] | None


@dataclass(slots=True)
class _Budget:
    """A token bucket of CPU seconds."""

    limits: MaskLimits
    debt: float = 0.0

    @property
    def remaining(self) -> float:
        return self.limits.burst_seconds - self.debt

    def spend(self, seconds: float, tokens: int = 1) -> None:
        self.debt = max(0.0, self.debt + seconds - tokens * self.limits.token_seconds)


@dataclass(slots=True)
class _Row:
    matcher: LLMatcher
    request: int
    budget: _Budget
    stop_token_ids: list[int]
    min_tokens: int
    generated: int = 0
    mask: bytearray | None = None
    forced: list[int] = field(default_factory=list)


class _Worker:
    def __init__(self, tokenizer: LLTokenizer, mask_bytes: int, start: LLMatcher, limits: MaskLimits) -> None:
        self._end_token = tokenizer.eos_token
        self._mask_bytes = mask_bytes
        self._start = start
        self._rows: dict[int, _Row] = {}
        self._limits = limits
        # A dedicated worker lowers its priority once it is too slow for a shared one.
        self._normal_priority = _Budget(SHARED_LIMITS) if limits != SHARED_LIMITS else None

    def run(self, tasks: list[list[Any]]) -> Iterator[tuple[int, _Result, list[int]]]:
        for kind, number, *arguments in tasks:
            if kind == CLOSE:
                del self._rows[number]
            elif kind == ADVANCE:
                row = self._rows[number]
                yield number, self._advance(row, arguments), row.forced
            elif kind == PREVIEW:
                yield number, (arguments, self._preview(self._rows[number], arguments)), []
            else:
                request, tokens, stop_token_ids, min_tokens = arguments
                budgets = (row.budget for row in self._rows.values() if row.request == request)
                budget = next(budgets, None) or _Budget(self._limits)
                row = _Row(self._start.deep_copy(), request, budget, stop_token_ids, min_tokens)
                self._rows[number] = row
                yield number, self._advance(row, tokens), row.forced

    def _advance(self, row: _Row, tokens: list[int]) -> _Result:
        matcher, budget, mask = row.matcher, row.budget, None
        for count in range(1, max(len(tokens), 1) + 1):
            if budget.remaining < 0:
                return OVER_BUDGET
            signal.setitimer(signal.ITIMER_PROF, budget.remaining + self._limits.grace_seconds)
            began = time.thread_time()
            if tokens:
                matcher.consume_token(tokens[count - 1])
                row.generated += 1
            if count >= len(tokens):
                mask = self._mask(row)
                row.forced = matcher.compute_ff_tokens() if mask.count(0) == len(mask) - 1 else []
            seconds = time.thread_time() - began
            budget.spend(seconds, tokens=int(mask is not None or self._limits.credits_replay))
            self._lower_priority_if_slow(seconds)
            if matcher.is_error():
                return (
                    f"the grammar cannot go on after {row.generated} tokens: {_cause(matcher)}. "
                    "Simplify it, for example by removing nested repetition."
                )
        if mask == row.mask:
            return None
        row.mask = mask
        return mask

    def _preview(self, row: _Row, drafts: list[int]) -> list[bytearray]:
        """It works on a copy, because not every grammar can roll back, and a draft must fail no request."""
        ahead, masks, budget = replace(row, matcher=row.matcher.deep_copy()), list[bytearray](), row.budget
        for token in drafts:
            if budget.debt > self._limits.burst_seconds / 2:
                break
            signal.setitimer(signal.ITIMER_PROF, budget.remaining + self._limits.grace_seconds)
            began = time.thread_time()
            if not ahead.matcher.try_consume_tokens([token]):
                break
            ahead.generated += 1
            mask = self._mask(ahead)
            budget.spend(time.thread_time() - began)
            if ahead.matcher.is_error():
                break
            masks.append(mask)
        return masks

    def _lower_priority_if_slow(self, token_seconds: float) -> None:
        if budget := self._normal_priority:
            budget.spend(token_seconds)
            if budget.remaining < 0:
                self._normal_priority = None
                os.nice(_NICENESS)

    def _mask(self, row: _Row) -> bytearray:
        # The model's vocabulary may be larger or smaller than the tokenizer's.
        mask = bytearray(row.matcher.compute_bitmask()[: self._mask_bytes].ljust(self._mask_bytes, b"\0"))
        if row.matcher.is_accepting():
            # The request, not the tokenizer, says which tokens end the text.
            _set_bits(mask, [self._end_token], False)
            _set_bits(mask, row.stop_token_ids, True)
        if row.generated < row.min_tokens:
            without_stops = mask.copy()
            _set_bits(without_stops, row.stop_token_ids, False)
            if without_stops.count(0) < len(mask):
                return without_stops
        return mask


def _set_bits(mask: bytearray, tokens: list[int], value: bool) -> None:
    for token in tokens:
        byte, bit = divmod(token, 8)
        if byte < len(mask):
            mask[byte] = mask[byte] & ~(1 << bit) | value << bit


def _cause(matcher: LLMatcher) -> str:
    """The error's first line. The rest quotes the grammar or gives a backtrace."""
    return matcher.get_error().strip().partition("\n")[0][:_MAX_CAUSE_LENGTH].rstrip(".:")


def _messages(link: socket.socket) -> Iterator[Any]:
    unpacker = msgpack.Unpacker()
    while received := link.recv(_READ_BYTES):
        unpacker.feed(received)
        yield from unpacker


def _refuse(link: socket.socket, cause: str) -> None:
    link.sendall(msgpack.packb([INVALID, cause]))
    while link.recv(_READ_BYTES):  # an exit could fail the node's next write before it has read the cause
        pass


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles in a thread of low priority, because a thread cannot raise its own priority again."""
    from llguidance import LLMatcher, LLParserLimits

    def run() -> LLMatcher:
        if sys.platform == "linux":  # elsewhere it would apply to the whole process
            os.nice(_NICENESS)
        start = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        start.compute_bitmask()  # some faults show only in the first mask, which is also the slowest
        return start

    threading.stack_size(_COMPILE_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _work(link: socket.socket, tokenizer: LLTokenizer | RelayError, mask_bytes: int) -> None:
    with contextlib.suppress(OSError):  # short of memory, Linux then kills a worker and not the node
        Path("/proc/self/oom_score_adj").write_text("1000")
    messages = _messages(link)
    if (first := next(messages, None)) is None:
        return
    grammar, limits = first
    if isinstance(tokenizer, RelayError):
        _refuse(link, tokenizer.message)
        return
    signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)  # SIGPROF ends the process
    start = _compile(tokenizer, grammar)
    if start.is_error():
        _refuse(link, f"the grammar is invalid: {_cause(start)}.")
        return
    link.sendall(msgpack.packb([COMPILED]))
    worker = _Worker(tokenizer, mask_bytes, start, MaskLimits(*limits))
    for tasks in messages:
        began = time.thread_time()
        results = list(worker.run(tasks))
        signal.setitimer(signal.ITIMER_PROF, 0)
        link.sendall(msgpack.packb([MASKS, time.thread_time() - began, results]))


class _ForkServer:
    """It keeps a copy of each worker's socket, and kills the worker when the node closes the other end."""

    def __init__(self, control: socket.socket, tokenizer: LLTokenizer | RelayError, mask_bytes: int) -> None:
        self._control = control
        self._tokenizer = tokenizer
        self._mask_bytes = mask_bytes
        self._links: dict[int, socket.socket] = {}  # by process id
        self._poller = select.poll()
        self._signals, self._signalled = socket.socketpair()

    def serve(self) -> None:
        self._signalled.setblocking(False)
        signal.set_wakeup_fd(self._signalled.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poller.register(self._control, select.POLLIN)
        self._poller.register(self._signals, select.POLLIN)
        try:
            while self._handle(self._poller.poll()[0][0]):
                pass
        finally:
            signal.set_wakeup_fd(-1)
            for pid in self._links:
                os.kill(pid, signal.SIGKILL)

    def _handle(self, descriptor: int) -> bool:
        """False once the node has gone."""
        if descriptor == self._control.fileno():
            message, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
            for each in descriptors:
                self._fork(socket.socket(fileno=each))
            return bool(message)
        if descriptor == self._signals.fileno():
            self._signals.recv(_READ_BYTES)
            self._reap()
        else:
            self._poller.unregister(descriptor)
            pid = next(pid for pid, link in self._links.items() if link.fileno() == descriptor)
            os.kill(pid, signal.SIGKILL)
        return True

    def _fork(self, link: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            logging.warning("a grammar worker cannot start: %s", error)
            link.close()
            return
        if pid:
            self._links[pid] = link
            self._poller.register(link, select.POLLHUP)
            return
        try:
            signal.set_wakeup_fd(-1)
            for inherited in (self._control, self._signals, self._signalled, *self._links.values()):
                inherited.close()
            with contextlib.suppress(ConnectionError):
                _work(link, self._tokenizer, self._mask_bytes)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _reap(self) -> None:
        while self._links and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            with self._links.pop(pid) as link:
                with contextlib.suppress(KeyError):
                    self._poller.unregister(link)
                number = os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
                with contextlib.suppress(OSError):
                    link.send(msgpack.packb([EXITED, number]), socket.MSG_DONTWAIT)


def main() -> None:
    """The input is the tokenizer, as JSON."""
    control, mask_bytes, end_token = map(int, sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the node, whose exit closes the socket
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tokenizer: LLTokenizer | RelayError
    try:
        serialised = sys.stdin.buffer.read().decode()
        tokenizer = grammar_tokenizer(serialised, end_token if end_token >= 0 else None, _SLICES)
    except RelayError as error:
        logging.warning("%s %s", error, error.__cause__ or "")
        tokenizer = error
    _ForkServer(socket.socket(fileno=control), tokenizer, mask_bytes).serve()


if __name__ == "__main__":
    main()
