"""The child process that compiles users' grammars, which can take llguidance minutes or overflow its stack.

It reads lines of JSON: first the tokenizer and its tokens' ids, then one task a line, which it answers
with a grammar or an error. It exits when its input closes.
"""

from __future__ import annotations

import json
import resource
import signal
import sys
import threading
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from coordinator.generation.grammar_writer import GrammarWriter
from coordinator.text.reply_format import CallStyle, ReplyFormat, Thinking, Tool
from kvrelay_proto.errors import RelayError
from kvrelay_proto.grammar_tokenizer import grammar_tokenizer

# A fraction of a node's, so that a grammar that compiles here cannot overflow the stack there.
_STACK_BYTES = 2 * 2**20


def _compile(writer: GrammarWriter, vocabulary: LLTokenizer, task: dict[str, Any]) -> dict[str, str]:
    thinking, call_style, tools, *flags = task["reply"]
    reply = ReplyFormat(
        Thinking(thinking), CallStyle(call_style), tuple(Tool(*tool) for tool in tools), *flags
    )
    try:
        grammar = writer.write(task["kind"], task["value"], reply)
    except Exception as error:  # the GBNF converter raises plain Exception
        return {"error": str(error)}
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if not matcher.is_error():
        matcher.compute_bitmask()  # finds a grammar that no text fits
    return {"error": matcher.get_error()} if matcher.is_error() else {"grammar": grammar}


def _serve() -> None:
    lines = iter(sys.stdin.buffer)
    tokenizer, ids = next(lines).decode(), json.loads(next(lines))
    try:
        vocabulary = grammar_tokenizer(tokenizer, ids["end"], slices=[])
    except RelayError as error:
        for _ in lines:
            print(json.dumps({"error": str(error)}), flush=True)
        return
    writer = GrammarWriter(vocabulary, ids["tags"])
    for line in lines:
        task = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, task["seconds"])  # ends the process after this much CPU time
        outcome = _compile(writer, vocabulary, task)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
