"""Calls in both directions between a coordinator and its parent, over their pipes."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from kvrelay.launch.child import Report
from kvrelay_proto.errors import Reason, RelayError, StartupError

log = logging.getLogger(__name__)

# Takes a method's name and its arguments.
Answer = Callable[[str, list[Any]], Awaitable[Any]]


class Calls:
    """One end. Arguments and results are JSON, and a failure arrives as a RelayError."""

    def __init__(self, send: Callable[[Report], object], answer: Answer) -> None:
        self._send = send
        self._answer = answer
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Report]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._last_reply: Report | None = None

    async def call(self, method: str, *arguments: object) -> Any:
        number = next(self._numbers)
        self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            self._send({"call": number, "method": method, "arguments": arguments})
            reply = self._last_reply or await self._replies[number]
        finally:
            del self._replies[number]
        if "failure" in reply:
            raise RelayError(Reason[reply["reason"]], reply["failure"])
        return reply["result"]

    def take(self, message: Report) -> None:
        """Takes whatever the other end has sent, and ignores what is no call or reply."""
        if "call" in message:
            task = asyncio.create_task(self._reply_to(message))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (waiting := self._replies.get(message.get("reply", -1))) and not waiting.done():
            waiting.set_result(message)

    def close(self, why: str) -> None:
        """Fails the open calls and any later ones. What the other end has asked for is still done."""
        self._last_reply = {"failure": why, "reason": Reason.NOT_SERVING.name}
        for waiting in self._replies.values():
            if not waiting.done():
                waiting.set_result(self._last_reply)

    async def _reply_to(self, call: Report) -> None:
        try:
            reply = {"result": await self._answer(call["method"], call["arguments"])}
        except RelayError as error:
            reply = {"failure": error.message, "reason": error.reason.name}
        except StartupError as error:
            reply = {"failure": str(error), "reason": Reason.BAD_REQUEST.name}
        except Exception as error:
            log.exception("%s failed", call["method"])
            failure = f"{call['method']} failed with {type(error).__name__}. The log has the cause."
            reply = {"failure": failure, "reason": Reason.INTERNAL_ERROR.name}
        self._send({"reply": call["call"], **reply})
