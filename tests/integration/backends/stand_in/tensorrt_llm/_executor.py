"""After _torch/pyexecutor/py_executor.py and sampler.py, and the block manager's rules of eviction."""

import collections
import inspect
import itertools
import queue
import threading
import time
from dataclasses import dataclass, field

import torch
from transformers import DynamicCache

from tensorrt_llm._params import DisaggregatedParams, RequestError, SamplingParams, require
from tensorrt_llm._result import RequestOutput, Response
from tensorrt_llm._transceiver import Transceiver, fetch

_DEFAULT_PRIORITY = 35
_STEP_SECONDS = 0.001  # lets the caller's threads run, as a wait for the GPU would


@dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    disaggregated: DisaggregatedParams | None
    streaming: bool
    salt: str | None
    priority: int | None
    result: RequestOutput
    output: list[int] = field(default_factory=list)
    sent: int = 0
    cached_tokens: int = 0
    kv_cache_size: int = 0
    kv: DynamicCache | None = None
    generator: torch.Generator | None = None

    @property
    def kind(self):
        return self.disaggregated.request_type if self.disaggregated else "context_and_generation"


class Executor:
    def __init__(self, model, args):
        self.model, self.args = model, args
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        self._cache_keyword = "cache" if takes_cache else "past_key_values"  # transformers renamed it
        self.block_size = args.kv_cache_config.tokens_per_block
        self.total = -(-(args.kv_cache_config.max_tokens or 8192) // self.block_size)
        config = args.cache_transceiver_config
        self.transceiver = Transceiver() if config and config.backend else None
        # As batch_manager/cacheTransBuffer.cpp and cacheFormatter.cpp: NIXL sends from this buffer alone.
        self._buffer_tokens = config.max_tokens_in_buffer if self.transceiver else 0
        require(self._buffer_tokens % self.block_size == 0, "maxNumTokens % tokensPerBlock must be 0")
        self.stats = collections.deque(maxlen=1000)
        self.fault = None
        self._inbox = queue.SimpleQueue()
        self._waiting, self._active = [], []
        # Only the account of reusable blocks is kept, from key to priority, oldest first. Their KV is not.
        self._reusable = {}
        self._ids = itertools.count(2048)
        self._shared_generator = torch.Generator().manual_seed(42)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, request):
        self._inbox.put(request)

    def shutdown(self):
        self._inbox.put(None)
        self._thread.join()
        if self.transceiver:
            self.transceiver.close()

    def _run(self):
        try:
            while True:
                # While idle it sleeps: no time-out is checked, nothing is freed, and no statistics come.
                while not self._inbox.empty() or not (self._waiting or self._active):
                    if (request := self._inbox.get()) is None:
                        return
                    self._waiting.append(request)
                with torch.inference_mode():
                    self._iterate()
                time.sleep(_STEP_SECONDS)
        except Exception as error:
            self.fault = error  # live requests hear nothing of it

    def _iterate(self):
        self._waiting = [each for each in self._waiting if not each.result._aborted]  # with no response
        while self._waiting and self._fits(self._waiting[0]):
            self._active.append(self._waiting.pop(0))
        stepped = list(self._active)
        for request in stepped:
            try:
                self._step(request)
            except OSError as error:
                self._active.remove(request)
                request.result._post(RequestError(f"Error in kv cache transfer: {error}"))
        self._free_held()
        used = self._held_blocks + sum(self._blocks(len(each.prompt + each.output)) for each in self._active)
        while len(self._reusable) > self.total - used:
            del self._reusable[min(self._reusable, key=self._reusable.get)]
        if stepped and self.args.enable_iter_perf_stats:
            pool = {"maxNumBlocks": self.total, "freeNumBlocks": self.total - used, "usedNumBlocks": used}
            self.stats.append({"kvCacheStats": pool | {"tokensPerBlock": self.block_size}})

    def _blocks(self, tokens):
        return -(-tokens // self.block_size)

    @property
    def _held_blocks(self):
        held = self.transceiver.held.values() if self.transceiver else ()
        return sum(self._blocks(len(each.tokens)) for each in held)

    def _fits(self, request):
        """GUARANTEED_NO_EVICT: a request is admitted only with room for all of max_tokens."""
        batch = [*self._active, request]
        needed = sum(self._blocks(len(each.prompt) + each.params.max_tokens) for each in batch)
        return len(batch) <= self.args.max_batch_size and needed + self._held_blocks <= self.total

    def _free_held(self):
        if self.transceiver:
            timeout = self.args.cache_transceiver_config.kv_transfer_timeout_ms or float("inf")
            for request_id, held in list(self.transceiver.held.items()):
                if held.sent or (time.monotonic() - held.since) * 1000 > timeout:
                    del self.transceiver.held[request_id]

    def _step(self, request):
        params = request.params
        if request.result._aborted:
            return self._respond(request, "cancelled")
        if request.kv is None:
            request.kv = DynamicCache()
            request.generator = self._shared_generator
            if self.args.sampler_type == "TRTLLMSampler":
                request.generator = torch.Generator().manual_seed(params.seed or 0)
            self._reuse(request)
            if request.kind != "context_and_generation" and len(request.prompt) > self._buffer_tokens:
                raise RuntimeError("the KV does not fit the transfer buffer")
            if request.kind == "generation_only":
                for index, (keys, values) in enumerate(fetch(request.disaggregated, request.prompt)):
                    request.kv.update(keys, values, index)
                    request.kv_cache_size += keys.nbytes + values.nbytes
                request.output += request.disaggregated.first_gen_tokens  # and no stop is checked on it
                return self._respond(request, None)
        fed = torch.tensor([request.output[-1:] or request.prompt])
        token = self._draw(
            request, self.model(fed, **{self._cache_keyword: request.kv}).logits[0, -1].clone()
        )
        is_stop = token in (params.stop_token_ids or ())
        if token != params.end_id and (params.include_stop_str_in_output or not is_stop):
            request.output.append(token)
        if is_stop or token == params.end_id:
            return self._respond(request, "stop")
        return self._respond(request, "length" if len(request.output) >= params.max_tokens else None)

    def _reuse(self, request):
        if not self.args.kv_cache_config.enable_block_reuse:
            return
        ends = range(self.block_size, len(request.prompt), self.block_size)
        keys = [(request.salt, tuple(request.prompt[:end])) for end in ends]
        request.cached_tokens = self.block_size * len(
            list(itertools.takewhile(self._reusable.__contains__, keys))
        )
        for key in reversed(keys):
            before = self._reusable.pop(key, _DEFAULT_PRIORITY)
            self._reusable[key] = before if request.priority is None else request.priority

    def _draw(self, request, scores):
        params = request.params
        if (penalty := params.repetition_penalty) and self.args.sampler_type == "TRTLLMSampler":
            seen = torch.tensor(request.prompt + request.output).unique()
            scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        scores[params.bad_token_ids or []] = -torch.inf
        if params.top_k == 1 or not (params.top_k or params.top_p):  # a temperature alone is greedy
            return int(scores.argmax())
        weights, order = (scores / (params.temperature or 1)).softmax(0).sort(descending=True)
        weights = weights[: params.top_k or None]
        weights = weights[weights >= (params.min_p or 0) * weights[0]]
        weights = weights[weights.cumsum(0) - weights < (params.top_p or 1) * weights.sum()]
        # One random number a token, so that two runs with the same seed draw alike.
        point = torch.rand((), generator=request.generator) * weights.sum()
        return int(order[min(int((weights.cumsum(0) < point).sum()), len(weights) - 1)])

    def _respond(self, request, finish_reason):
        context_params = None
        if finish_reason:
            self._active.remove(request)
        if request.kind == "context_only" and finish_reason == "length":
            request_id = next(self._ids)
            self.transceiver.hold(request_id, request.kv.layers, request.prompt)  # abort cannot free it
            context_params = DisaggregatedParams(
                request_type="context_only",
                first_gen_tokens=list(request.output),
                ctx_request_id=request_id,
                opaque_state=self.transceiver.opaque_state,
            )
        if finish_reason or request.streaming:
            new, request.sent = request.output[request.sent :], len(request.output)
            request.result._post(
                Response(new, finish_reason, request.cached_tokens, request.kv_cache_size, context_params)
            )
