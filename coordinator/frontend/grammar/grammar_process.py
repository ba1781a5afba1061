"""The child process that compiles users' grammars, which can take llguidance minutes or overflow its stack.

Its standard input is a Channel's socket. It receives the tokenizer, then one task at a time, which
it runs in a fork, so that ending a task does not lose the tokenizer. None cancels the task in hand. It
replies to each task with a dict, and exits when the connection closes.
"""

from __future__ import annotations

import contextlib
import gc
import os
import re
import resource
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from coordinator.frontend.chat.reply_format import ReplyFormat
from coordinator.frontend.grammar.channel import JsonChannel, channel_pair, readable
from coordinator.frontend.grammar.checks import find_violation
from coordinator.frontend.grammar.writer import GrammarWriter
from kvrelay_common.grammar_tokenizer import grammar_tokenizer
from kvrelay_proto.errors import RelayError

Outcome = dict[str, Any]

# A fraction of a node's, so that a grammar that compiles here cannot overflow the stack there.
_STACK_BYTES = 2 * 2**20
_STACK_OVERFLOW_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)
# llguidance names a place in the rewritten schema, which the user has never seen.
_REWRITTEN_PATH = re.compile(r"\s*while processing json-schema:\S*")
_TOO_DEEP = {"error": "its rules or references are chained too deeply. Simplify it."}


def _perform(vocabulary: LLTokenizer, tag_ids: dict[str, int], task: dict[str, Any]) -> Outcome:
    kind, value, reply = task["kind"], task["value"], ReplyFormat.from_json(task["reply"])
    writer = GrammarWriter(vocabulary, tag_ids)
    try:
        if "output" in task:
            schema = {"json_schema": value, "json_object": {"type": "object"}}.get(kind)
            return {"violation": find_violation(schema, reply, task["output"], task["was_free"])}
        grammar = writer.write(kind, value, reply)
    except RecursionError:
        return _TOO_DEEP
    except Exception as error:  # the GBNF converter raises plain Exception
        return {"error": str(error)}
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if not matcher.is_error():
        matcher.compute_bitmask()  # finds a grammar that no text fits
    if matcher.is_error():
        return {"error": _REWRITTEN_PATH.sub("", matcher.get_error())}
    return {"grammar": grammar, "needs_check": writer.needs_check}


def _in_fork(coordinator: JsonChannel, seconds: float, work: Callable[[], Outcome]) -> Outcome:
    reader, writer = channel_pair()
    if (pid := os.fork()) == 0:
        try:
            coordinator.close()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # ends the fork after this much CPU time
            thread = threading.Thread(target=lambda: writer.send(work()))
            thread.start()
            thread.join()
        finally:
            os._exit(1)
    writer.close()
    with reader.socket:
        try:
            if reader not in readable([reader, coordinator]):
                return {"cancelled": True}
            with contextlib.suppress(EOFError, OSError):
                return reader.recv()
        finally:
            os.kill(pid, signal.SIGKILL)  # a fork that is already exiting keeps its own status
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if -status == signal.SIGPROF:
        return {"timed_out": True}
    return _TOO_DEEP if -status in _STACK_OVERFLOW_SIGNALS else {"exit_status": status}


def _serve(coordinator: JsonChannel) -> None:
    tokenizer, end_token, tag_ids = coordinator.recv()
    try:
        vocabulary = grammar_tokenizer(tokenizer, end_token, slices=[])
    except RelayError as error:
        while True:
            if coordinator.recv() is not None:
                coordinator.send({"error": error.message})
    gc.freeze()  # or each fork's first collection would copy the heap
    while True:
        if (message := coordinator.recv()) is not None:
            seconds, task = message
            coordinator.send(_in_fork(coordinator, seconds, partial(_perform, vocabulary, tag_ids, task)))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(JsonChannel(socket.socket(fileno=0)))
