"""Writes what `kvrelay generate` produced: text to stdout, and routes and errors to stderr."""

from __future__ import annotations

import dataclasses
import io
import json
import sys
from typing import Any

from rich.text import Text

from kvrelay.api.client import Stream
from kvrelay.api.results import CompletionOutput, RequestOutput, Route, Usage
from kvrelay.cli.prompt_files import Entry
from kvrelay.launch.display import console, show_error
from kvrelay_proto.errors import RelayError


class OutputDisplay:
    def __init__(self, as_json: bool, source: str) -> None:
        self.failures = 0
        self._as_json = as_json
        self._source = source
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def show_stream(self, entry: Entry, stream: Stream, continues_prompt: bool) -> None:
        # Only a person needs the prompt again. A pipe gets only the generated text.
        lead = entry.prompt if continues_prompt and sys.stdout.isatty() else ""
        for place, chunk in enumerate(stream):
            if place == 0:
                console.print(Text.assemble("\n", (lead, "bold")), end="")
            print(chunk.text, end="", flush=True)
        print(flush=True)
        assert chunk.route and chunk.usage
        _show_route(chunk.route, chunk.usage, chunk.finish_reason, choices=1)

    def show(self, entry: Entry, result: RequestOutput | RelayError) -> None:
        if isinstance(result, RelayError):
            self.failures += 1
            where = f"{self._source}, line {entry.line}" if entry.line else f"prompt {_heading(entry)!r}"
            show_error(f"{where}: {result}")
        if self._as_json:
            is_utf8 = sys.stdout.encoding.lower().replace("-", "") == "utf8"
            print(json.dumps(_record(entry, result), ensure_ascii=not is_utf8), flush=True)
        elif isinstance(result, RequestOutput):
            for choice in result.outputs:
                print(f">>> {_heading(entry)}\n{choice.text}\n", flush=True)
            if not entry.line and result.route and result.usage:
                _show_route(result.route, result.usage, result.outputs[0].finish_reason, len(result.outputs))


def _heading(entry: Entry) -> str:
    text = entry.prompt if isinstance(entry.prompt, str) else json.dumps(entry.prompt, ensure_ascii=False)
    line = " ".join(text.split())
    return line if len(line) <= 100 else line[:97] + "..."


def _record(entry: Entry, result: RequestOutput | RelayError) -> dict[str, Any]:
    prompt = entry.prompt
    if isinstance(prompt, dict):
        prompt = prompt.get("messages", prompt.get("prompt_token_ids"))
    record: dict[str, Any] = {"prompt": prompt}
    if isinstance(result, RelayError):
        record |= {"text": None, "token_ids": None, "finish_reason": "error", "route": None}
        record["error"] = result.message
    else:
        assert result.route and result.usage
        record |= _choice_record(result.outputs[0])
        record |= {"route": dataclasses.asdict(result.route), "usage": dataclasses.asdict(result.usage)}
        if len(result.outputs) > 1:
            record["outputs"] = [_choice_record(choice) for choice in result.outputs]
    return record | {name: value for name in ("line", "id") if (value := getattr(entry, name)) is not None}


def _choice_record(choice: CompletionOutput) -> dict[str, Any]:
    record = {name: getattr(choice, name) for name in ("text", "token_ids", "finish_reason")}
    for name in ("logprobs", "prompt_logprobs"):
        if positions := getattr(choice, name):
            record[name] = [{token: entry.logprob for token, entry in each.items()} for each in positions]
    return record


def _show_route(route: Route, usage: Usage, finish_reason: str | None, choices: int) -> None:
    prefill = f"{_count(usage.prompt_tokens, 'token')} on {route.prompt_node or route.decode_node}"
    if 0 < (head := route.prompt_node_tokens) < usage.prompt_tokens:
        tail = f"{usage.prompt_tokens - head:,} on {route.decode_node}"
        prefill = f"{_count(head, 'token')} on {route.prompt_node} and {tail}"
    if usage.cached_tokens:
        prefill += f", {usage.cached_tokens:,} of them cached"
    if route.transport:
        transfer = f"{_size(route.kv_bytes)} of KV over {route.transport}"
    else:
        transfer = f"no KV moved: {route.reason if route.decode_node else 'the first token ended the answer'}"
    decode = f"{_count(usage.completion_tokens, 'token')} on {route.decode_node or route.prompt_node}"
    # The prefill gave each choice its first token.
    if route.decode_ms and usage.completion_tokens > choices:
        decode += f", {(usage.completion_tokens - choices) / route.decode_ms * 1000:,.1f} tokens/s"
    if finish_reason == "length":
        decode += ", ended by --max-tokens"
    nodes = " -> ".join(node for node in (route.prompt_node, route.decode_node) if node)
    retries = f" (attempt {route.attempts})" if route.attempts > 1 else ""
    console.print(Text.assemble(("\nroute", "bold"), f"     {nodes}{retries}"))
    for phase, milliseconds, what in (
        ("queue", route.queue_ms, ""),
        ("prefill", route.prefill_ms, prefill),
        ("transfer", route.transfer_ms, transfer),
        ("decode", route.decode_ms, decode),
    ):
        console.print(Text.assemble((f"{phase:<8}", "bold"), f"{milliseconds:>9,.1f} ms  {what}".rstrip()))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"
