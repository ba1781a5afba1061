"""Gets a request's grammar, compiled once and apart from the streams."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from coordinator import limits
from coordinator.bad_input import bad_request, check_count
from coordinator.text.model_text import ModelText
from coordinator.text.reply_format import MARKERS, ReplyFormat
from coordinator.text.strict_json import parse_json
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2

_REMEMBERED_GRAMMARS = 64
# More than one, so that a slow grammar does not hold up the others.
_COMPILERS = 2
_STACK_OVERFLOW_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)


class Grammars:
    def __init__(self, text: ModelText) -> None:
        self._can_end = bool(text.eos_token_ids)
        ids = {
            "end": next(iter(text.eos_token_ids), None),
            "tags": {tag: text.token_id(tag) for tag in MARKERS},
        }
        # Serialised now, because that holds the GIL for too long to do beside live streams.
        greeting = f"{text.tokenizer_json()}\n{json.dumps(ids)}\n".encode()
        # Last in, first out: a second process starts only when two grammars arrive together.
        self._idle: queue.LifoQueue[_Compiler] = queue.LifoQueue()
        for _ in range(_COMPILERS):
            self._idle.put(_Compiler(greeting))
        self._threads = ThreadPoolExecutor(_COMPILERS, "kvrelay-grammar")
        self._valid: OrderedDict[tuple[bytes, str], str] = OrderedDict()

    async def for_request(self, constraint: inference_pb2.Constraint, reply: ReplyFormat) -> str:
        """The serialised grammar, or "" if the answer is free."""
        if not (_kind(constraint) or reply.call_required or any(tool.strict for tool in reply.tools)):
            return ""
        if not self._can_end:
            raise bad_request("structured output needs an end-of-text token, which this model lacks.")
        check_count("the schema or grammar", constraint.ByteSize(), limits.MAX_GRAMMAR_BYTES, "bytes")
        reply_json = _reply_json(reply)
        check_count("tools", len(reply_json), limits.MAX_GRAMMAR_BYTES, "bytes of schemas")
        key = constraint.SerializeToString(), reply_json
        grammar = self._valid.get(key)
        if grammar is None:
            loop = asyncio.get_running_loop()
            outcome = await loop.run_in_executor(self._threads, self._compile, constraint, reply_json)
            if "error" in outcome:
                what = "tools" if reply.call_required else _kind(constraint) or "tools"
                raise bad_request(f"the {what} cannot be used: {_shortened(outcome['error'].strip())}")
            grammar = outcome["grammar"]
        self._valid[key] = grammar
        self._valid.move_to_end(key)
        if len(self._valid) > _REMEMBERED_GRAMMARS:
            self._valid.popitem(last=False)
        return grammar

    def _compile(self, constraint: inference_pb2.Constraint, reply_json: str) -> dict[str, str]:
        kind = _kind(constraint)
        value: Any = kind and getattr(constraint, kind)
        if kind == "json_schema":
            value = parse_json(value, "the schema")
        elif kind == "choice":
            value = list(value.values)
        task = {
            "kind": kind,
            "value": value,
            "reply": json.loads(reply_json),
            "seconds": limits.MAX_GRAMMAR_SECONDS,
        }
        compiler = self._idle.get()
        try:
            return compiler.run(json.dumps(task))
        finally:
            self._idle.put(compiler)


class _Compiler:
    """One grammar_process, started when it is first needed and again after it dies."""

    def __init__(self, greeting: bytes) -> None:
        self._greeting = greeting
        self._process: subprocess.Popen[bytes] | None = None
        self._stop: Callable[[], object] = lambda: None

    def run(self, task: str) -> dict[str, str]:
        greeting = b""
        if self._process is None or self._process.poll() is not None:
            self._process, greeting = self._start(), self._greeting
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"%b%b\n" % (greeting, task.encode()))
            process.stdin.flush()
        if (answer := process.stdout.readline()).endswith(b"\n"):
            return json.loads(answer)
        status = process.wait()
        if -status == signal.SIGPROF:
            return {"error": f"compiling it takes more than {limits.MAX_GRAMMAR_SECONDS} s. Simplify it."}
        if -status in _STACK_OVERFLOW_SIGNALS:
            return {"error": "its rules or references are chained too deeply. Simplify it."}
        raise RelayError(
            Reason.INTERNAL_ERROR, f"the grammar compiler exited with status {status}. Try again."
        )

    def _start(self) -> subprocess.Popen[bytes]:
        self._stop()
        process = subprocess.Popen(
            [sys.executable, "-m", "coordinator.generation.grammar_process"],
            env={**os.environ, "PYTHONSAFEPATH": "1"},  # keeps the working directory off the import path
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C is for the coordinator, whose exit then closes the pipe.
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, _stop, process)
        return process


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _kind(constraint: inference_pb2.Constraint) -> str | None:
    kind = constraint.WhichOneof("kind")
    return None if kind == "json_object" and not constraint.json_object else kind


def _reply_json(reply: ReplyFormat) -> str:
    tools = [(tool.name, tool.parameters, tool.strict) for tool in reply.tools]
    fields = (reply.thinking.value, reply.call_style.value, tools, reply.call_required, reply.parallel_calls)
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def _shortened(message: str) -> str:
    """llguidance quotes the grammar in the middle of its messages, and gives the cause at either end."""
    return message if len(message) <= 500 else f"{message[:250]} ... {message[-250:]}"
