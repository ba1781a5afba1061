"""After executor/result.py."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from types import SimpleNamespace

from tensorrt_llm._params import DisaggregatedParams


@dataclass(slots=True)
class CompletionOutput:
    index: int
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    disaggregated_params: DisaggregatedParams | None = None
    request_perf_metrics: object = None


@dataclass(slots=True)
class Response:
    token_ids: list[int]
    finish_reason: str | None
    cached_tokens: int
    kv_cache_size: int
    context_params: DisaggregatedParams | None


class RequestOutput:
    """It changes only as it is iterated, one response at a time, and its tokens accumulate."""

    def __init__(self, params, disaggregated_params):
        self.outputs = [CompletionOutput(0, disaggregated_params=disaggregated_params)]
        self.cached_tokens = 0
        self._params = params
        self._done = self._aborted = False
        # The library's result is asynchronous only if it was made on the event loop.
        self._loop = asyncio.get_running_loop()
        self._responses = asyncio.Queue()

    @property
    def finished(self):
        return self._done

    def abort(self):
        self._aborted = True

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self._done:
            raise StopAsyncIteration
        response = await self._responses.get()
        if isinstance(response, Exception):
            raise response
        output = self.outputs[0]
        output.token_ids.extend(response.token_ids)
        output.finish_reason, self._done = response.finish_reason, response.finish_reason is not None
        output.disaggregated_params = response.context_params or output.disaggregated_params
        self.cached_tokens = response.cached_tokens
        if self._params.return_perf_metrics:
            timing = SimpleNamespace(kv_cache_size=response.kv_cache_size)
            output.request_perf_metrics = SimpleNamespace(timing_metrics=timing)
        return self

    def _post(self, response):
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._responses.put_nowait, response)
