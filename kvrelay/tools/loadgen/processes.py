"""Spreads a load over several client processes, for rates that one event loop cannot time.

Run as a module, this is one such process.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kvrelay.launch.child import Child, Parent, Report
from kvrelay.launch.process import run_until_signal, settle_in
from kvrelay.tools.loadgen.driver import closed_loop, open_loop
from kvrelay.tools.loadgen.grpc_client import connect_grpc
from kvrelay.tools.loadgen.http_client import connect_http
from kvrelay.tools.loadgen.recording_client import Recording, record
from kvrelay.tools.loadgen.timing import BenchError, Output, Timing
from kvrelay_common.client_access import ClientAccess
from kvrelay_proto.v1.inference_pb2 import GenerateRequest

# A request as JSON: an HTTP body, or the fields of a GenerateRequest.
JsonRequest = dict[str, Any]
Send = Callable[[JsonRequest], Awaitable[Timing]]


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A server that needs no key or TLS."""

    address: str
    http_path: str | None = None  # None for gRPC
    # Client processes then only record HTTP replies until the run is over.
    parses_later: bool = False

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        """The timings that it gives have their output."""
        if path := self.http_path:
            async with connect_http(self.address, None, ClientAccess(), keep_alive=True) as http:
                yield lambda body: http.send(json.dumps(body).encode(), Timing(output=Output()), path)
        else:
            async with connect_grpc(self.address) as client:
                yield lambda fields: client.send(
                    GenerateRequest(**fields), Timing(output=Output()), may_be_cached=True
                )


class ClientProcesses:
    """Of n processes, each sends every nth request."""

    def __init__(self, children: list[Child]) -> None:
        self.pids = [child.pid for child in children]
        self._children = children
        self._reports = [child.reports() for child in children]

    @classmethod
    @contextlib.asynccontextmanager
    async def start(
        cls, endpoint: Endpoint, schedule: Sequence[tuple[float, JsonRequest]], count: int, users: int = 0
    ) -> AsyncIterator[ClientProcesses]:
        """`schedule` has each request's time, in seconds after `run` is called.

        With `users`, that many requests are kept in flight instead.
        """
        with contextlib.ExitStack() as stack:
            children = []
            count = min(count, len(schedule), users or count)
            for index in range(count):
                orders = {"endpoint": asdict(endpoint), "users": len(range(index, users, count))}
                children.append(Child("kvrelay.tools.loadgen.processes", orders))
                stack.callback(children[-1].stop)
            for index, child in enumerate(children):  # orders are read too slowly to hold it
                child.tell({"schedule": schedule[index::count]})
            processes = cls(children)
            await processes._next_reports()
            yield processes

    async def run(self) -> None:
        """Returns when every request has ended."""
        await self._tell_all({"began": time.perf_counter()})

    async def timings(self) -> list[Timing]:
        """In the schedule's order. They are fetched after the run, so that it does not pay for them."""
        shares = [report["timings"] for report in await self._tell_all({"send_timings": True})]
        count = len(shares)
        ordered = (shares[index % count][index // count] for index in range(sum(map(len, shares))))
        return [Timing(**each | {"output": Output(**each["output"])}) for each in ordered]

    async def _tell_all(self, message: Report) -> list[Report]:
        for child in self._children:
            child.tell(message)
        return await self._next_reports()

    async def _next_reports(self) -> list[Report]:
        reports = await asyncio.to_thread(lambda: [next(each) for each in self._reports])
        for report in reports:
            if cause := report.get("error") or report.get("exited"):
                raise BenchError(f"a client process failed: {cause}")
        return reports


async def _serve(parent: Parent) -> None:
    loop, messages = asyncio.get_running_loop(), asyncio.Queue[Report]()
    parent.when_gone(lambda: os._exit(0), lambda told: loop.call_soon_threadsafe(messages.put_nowait, told))
    endpoint, schedule = Endpoint(**parent.orders["endpoint"]), (await messages.get())["schedule"]
    results: dict[int, Timing | Recording] = {}
    async with endpoint.connect() as send:

        async def send_one(place: int) -> None:
            path, request = endpoint.http_path or "", schedule[place][1]
            results[place] = await (
                record(endpoint.address, path, request) if endpoint.parses_later else send(request)
            )

        settle_in()
        gc.disable()  # a pause of the client's would count as the server's
        parent.report(ready=True)
        began = (await messages.get())["began"]
        try:
            if users := parent.orders["users"]:
                await closed_loop(range(len(schedule)), send_one, users)
            else:
                await open_loop(
                    ((began + offset, place) for place, (offset, _) in enumerate(schedule)), send_one
                )
        except BenchError as error:
            parent.report(error=str(error))
            return
        parent.report(finished=True)
        await messages.get()
        parent.report(timings=[_as_json(results.pop(place)) for place in range(len(schedule))])


def _as_json(result: Timing | Recording) -> dict[str, Any]:
    timing = result.timing() if isinstance(result, Recording) else result
    assert timing.output
    output = {"text": timing.output.text, "token_ids": timing.output.token_ids}
    return {name: getattr(timing, name) for name in ("sent_at", "arrivals", "chunks", "error")} | {
        "output": output
    }


def main() -> None:
    parent = Parent()
    run_until_signal(_serve(parent), lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
