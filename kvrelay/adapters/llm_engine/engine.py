"""LLMEngine's calls: each checks its arguments, and hands over to the model's role."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from kvrelay.adapters.ascend_status import LLMException
from kvrelay.adapters.llm_engine.auto_decoder import AutoDecoder, Call
from kvrelay.adapters.llm_engine.callbacks import Callback, Callbacks, check_callback
from kvrelay.adapters.llm_engine.decoder import Decoder
from kvrelay.adapters.llm_engine.errors import finalized, integer, invalid
from kvrelay.adapters.llm_engine.inputs import prompt_rows, step_inputs, token_id
from kvrelay.adapters.llm_engine.links import Linker, LinkResult
from kvrelay.adapters.llm_engine.model import Model
from kvrelay.adapters.llm_engine.options import (
    BATCH_SIZE,
    ModelSource,
    canonical_options,
    read_source,
    resolve_options,
)
from kvrelay.adapters.llm_engine.prefill import PrefillWorker
from kvrelay.adapters.llm_engine.types import (
    INVALID_ID,
    ClusterInfo,
    IpInfo,
    LLMEngineStatus,
    LLMModelStatus,
    LLMOutputs,
    LLMReq,
    Sample,
    host_and_port,
    outputs_of,
)
from kvrelay.api.errors import shown
from kvrelay.api.sampling_params import SamplingParams

Options = Mapping[str, Any] | None
Sampler = SamplingParams | Mapping[str, Any] | None


class LLMEngine:
    """One cluster of a program that schedules for itself. Any thread may call it.

    A call that fails raises LLMException, whose `status_code` is the original's return value.
    """

    def __init__(self, cluster_id: int) -> None:
        self.cluster_id = integer("cluster_id", cluster_id)
        self._lock = threading.RLock()  # for adding models, initializing and finalizing
        self._sources: list[ModelSource] = []  # added, and waiting for the engine's options
        self._options: dict[str, Any] | None = None
        self._roles: list[PrefillWorker | Decoder] = []
        self._finalized = False
        self._linker = Linker()
        self._callbacks = Callbacks()
        # Stands in for the C++ destructor. At exit, the nodes see their connections close.
        weakref.finalize(self, _close_soon, self._roles).atexit = False  # type: ignore[misc]

    def __enter__(self) -> LLMEngine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.llm_engine_finalize()

    # Lifecycle

    def llm_engine_initialize(self, models: Any = None, options: Options = None) -> None:
        """Starts or attaches to a node for each model: those added so far, and then `models`."""
        is_none = models is None or (isinstance(models, Mapping) and not models)
        listed = models if isinstance(models, list | tuple) else [] if is_none else [models]
        with self._lock:
            self._check_not_finalized()
            if self._options is not None:
                raise LLMException("the engine is initialized already. Use AddLLMModel for another model.")
            sources = self._sources + [read_source(model, None) for model in listed]
            canonical = canonical_options(options)
            self._start(sources or [read_source(None, None)], canonical)
            self._sources, self._options = [], canonical

    def llm_engine_initialize_v2(self, model: Any = None, options: Options = None) -> None:
        """`model` maps "inference" to a name or folder, and "postprocess" to SamplingParams."""
        self.llm_engine_initialize(model, options)

    def add_llm_model(self, model: Any, options: Options = None) -> int:
        """Returns the model's id. Its options override the engine's."""
        with self._lock:
            self._check_not_finalized()
            source = read_source(model, options)
            if self._options is None:
                self._sources.append(source)
                return len(self._sources) - 1
            self._start([source], self._options)
            return len(self._roles) - 1

    def llm_engine_finalize(self) -> None:
        """Frees all that the engine holds, and stops the nodes that it hosts."""
        with self._lock:
            self._finalized = True
            _close(self._roles)

    @property
    def listen_ip_infos(self) -> list[IpInfo]:
        """Each model's node, for a decoder's `remote_ip_infos`."""
        return [IpInfo(*host_and_port("the node", role.model.node.address)) for role in self._live_roles()]

    # Links

    def link_clusters(self, clusters: Sequence[ClusterInfo], timeout: int = -1) -> LinkResult:
        """Returns the first failure, or success, and each cluster's status. `timeout` is in milliseconds."""
        models = [role.peers for role in self._live_roles() if isinstance(role, Decoder)]
        if not models:
            raise invalid("a prompt engine does not link. Call LinkClusters on the decoder.")
        return self._linker.link(models, clusters, timeout)

    def unlink_clusters(self, clusters: Sequence[ClusterInfo], timeout: int = -1) -> LinkResult:
        models = [role.peers for role in self._live_roles() if isinstance(role, Decoder)]
        return self._linker.unlink(models, clusters, timeout)

    # The prompt role

    def run_prompt(
        self,
        req: LLMReq | Sequence[LLMReq],
        inputs: Any,
        model_id: int = 0,
        *,
        sampling: Sampler = None,
        return_logits: bool = False,
    ) -> LLMOutputs:
        """Computes one prompt, or in manual mode a list, and returns the first token of each."""
        prefill = self._prefill_worker(model_id, "RunPrompt")
        options = prefill.model.options
        is_batch = isinstance(req, list | tuple)
        if is_batch and not options.is_manual:
            raise _needs_mode("RunPrompt of a list", "manual")
        given = req if isinstance(req, list | tuple) else [req]
        if not 0 < len(given) <= options.batch_size:
            raise invalid(
                f"a batch has 1 to {options.batch_size} requests, not {len(given)}. See {BATCH_SIZE}."
            )
        reqs = [self._prompt_request(each) for each in given]
        rows = prompt_rows(inputs, reqs, options.batch_size if is_batch else 1)
        return outputs_of(prefill.run(reqs, rows, prefill.model.sampling(sampling), return_logits))

    def run_prompt_async(
        self,
        req: LLMReq,
        inputs: Any,
        callback: Callback,
        model_id: int = 0,
        *,
        sampling: Sampler = None,
        return_logits: bool = False,
    ) -> None:
        """Unless this raises, `callback(status, outputs)` is called once, on another thread."""
        prefill = self._prefill_worker(model_id, "RunPromptAsync")
        check_callback(callback)
        (row,) = prompt_rows(inputs, [self._prompt_request(req)], 1)
        self._callbacks.follow(
            prefill.submit(req, row, prefill.model.sampling(sampling), return_logits), callback
        )

    def preload_prompt_prefix(self, req: LLMReq, inputs: Any, model_id: int = 0) -> None:
        prefill, prefix_id = self._prefill_worker(model_id, "PreloadPromptPrefix"), _prefix_id(req)
        prefill.preload(prefix_id, prompt_rows(inputs, [req], 1)[0])

    def release_prompt_prefix(self, req: LLMReq, model_id: int = 0) -> None:
        """Returns at once. Requests that use the prefix keep its blocks until they end."""
        self._prefill_worker(model_id, "ReleasePromptPrefix").release(_prefix_id(req))

    # The decoder role

    def pull_kv(self, req: LLMReq, model_id: int = 0) -> None:
        """Takes the request's KV from its prompt cluster. Only on success is the staging area overwritten."""
        self._manual_decoder(model_id, "PullKv").pull(self._decoder_request_id(req), req.prompt_cluster_id)

    def merge_kv(self, req_id: int | LLMReq, batch_index: int, batch_id: int = 0, model_id: int = 0) -> None:
        """Moves the staged KV into an idle slot."""
        self._manual_decoder(model_id, "MergeKv").merge(self._listed_id(req_id), batch_index, batch_id)

    def run_decoder(
        self,
        req: LLMReq | Sequence[LLMReq | int],
        inputs: Any,
        model_id: int = 0,
        *,
        sampling: Sampler = None,
        return_logits: bool = False,
    ) -> LLMOutputs:
        """Feeds each request one token, and returns the next.

        Auto mode takes one request. Manual mode takes a request or id for each slot of one batch.
        """
        if isinstance(req, LLMReq):
            future = self._submit_step(req, inputs, model_id, sampling, return_logits, blocks=True)
            return outputs_of([future.result()])
        decoder = self._manual_decoder(model_id, "RunDecoder of a list")
        size = decoder.model.options.batch_size
        listed = req.tolist() if hasattr(req, "tolist") else req
        if not isinstance(listed, list | tuple | range) or len(listed) != size:
            raise invalid(
                f"the requests are {shown(req)}. Give one for each of the {size} slots that {BATCH_SIZE} "
                "sets, with INVALID_ID for an idle one."
            )
        req_ids, tokens = [self._listed_id(each) for each in listed], step_inputs(inputs, size)
        return outputs_of(
            decoder.step_batch(req_ids, tokens, decoder.model.sampling(sampling), return_logits)
        )

    def run_decoder_async(
        self,
        req: LLMReq,
        inputs: Any,
        callback: Callback,
        model_id: int = 0,
        *,
        sampling: Sampler = None,
        return_logits: bool = False,
    ) -> None:
        """Unless this raises, `callback(status, outputs)` is called once, on another thread."""
        check_callback(callback)
        future = self._submit_step(req, inputs, model_id, sampling, return_logits, blocks=False)
        self._callbacks.follow(future, callback)

    # Either role

    def llm_req_complete(self, req: LLMReq | int) -> None:
        """Ends a request at any stage, in every model, and frees what it holds."""
        roles = self._live_roles()
        req_id = _request_id(req) if isinstance(req, LLMReq) else integer("req", req, 0, INVALID_ID - 1)
        for role in roles:
            role.complete(req_id)

    def fetch_llm_engine_status(self) -> LLMEngineStatus:
        models = [role.model.status() for role in self._live_roles()]
        return LLMEngineStatus(
            empty_max_prompt_kv=sum(model.empty_max_prompt_kv for model in models),
            num_free_blocks=sum(model.num_free_blocks for model in models),
            num_total_blocks=sum(model.num_total_blocks for model in models),
            block_size=models[0].block_size,
        )

    def fetch_llm_model_status(self, model_id: int = 0) -> LLMModelStatus:
        return self._role(model_id).model.status()

    def fetch_llm_engine_queue_status(self) -> int:
        """The prompts, and auto mode's steps, that have not finished."""
        return sum(
            role.queued for role in self._live_roles() if isinstance(role, PrefillWorker | AutoDecoder)
        )

    LLMEngineInitialize = llm_engine_initialize
    LLMEngineInitializeV2 = llm_engine_initialize_v2
    AddLLMModel = add_llm_model
    LLMEngineFinalize = llm_engine_finalize
    LinkClusters = link_clusters
    UnlinkClusters = unlink_clusters
    RunPrompt = run_prompt
    RunPromptAsync = run_prompt_async
    PreloadPromptPrefix = preload_prompt_prefix
    ReleasePromptPrefix = release_prompt_prefix
    PullKv = pull_kv
    MergeKv = merge_kv
    RunDecoder = run_decoder
    RunDecoderAsync = run_decoder_async
    LLMReqComplete = llm_req_complete
    FetchLLMEngineStatus = fetch_llm_engine_status
    FetchLLMModelStatus = fetch_llm_model_status
    FetchLlmEngineQueueStatus = fetch_llm_engine_queue_status

    def _start(self, sources: list[ModelSource], engine_options: dict[str, Any]) -> None:
        """All of the models start, or none does."""
        plans = [
            resolve_options(self.cluster_id, len(self._roles) + place, source, engine_options)
            for place, source in enumerate(sources)
        ]
        if len({each.is_decoder for each in plans + [role.model.options for role in self._roles]}) > 1:
            raise invalid("the models differ in llm.Role. Make an engine for each role.")
        started: list[PrefillWorker | Decoder] = []
        try:
            for place, plan in enumerate(plans):
                kind = PrefillWorker if not plan.is_decoder else Decoder if plan.is_manual else AutoDecoder
                started.append(kind(Model(plan, sum(not later.node for later in plans[place + 1 :]))))
        except BaseException:
            _close(started)
            raise
        self._roles += started

    def _check_not_finalized(self) -> None:
        if self._finalized:
            raise finalized()

    def _live_roles(self) -> list[PrefillWorker | Decoder]:
        roles = self._roles[:]
        self._check_not_finalized()
        if not roles:
            raise LLMException("the engine is not initialized. Call LLMEngineInitialize first.")
        return roles

    def _role(self, model_id: int) -> PrefillWorker | Decoder:
        roles = self._live_roles()
        return roles[integer("model_id", model_id, 0, len(roles) - 1)]

    def _prefill_worker(self, model_id: int, call: str) -> PrefillWorker:
        if not isinstance(role := self._role(model_id), PrefillWorker):
            raise invalid(f"{call} needs an engine whose llm.Role is Prompt.")
        return role

    def _decoder(self, model_id: int, call: str) -> Decoder:
        if not isinstance(role := self._role(model_id), Decoder):
            raise invalid(f"{call} needs an engine whose llm.Role is Decoder.")
        return role

    def _manual_decoder(self, model_id: int, call: str) -> Decoder:
        if isinstance(decoder := self._decoder(model_id, call), AutoDecoder):
            raise _needs_mode(call, "manual")
        return decoder

    def _submit_step(
        self, req: LLMReq, inputs: Any, model_id: int, sampling: Sampler, return_logits: bool, blocks: bool
    ) -> Future[Sample]:
        if not isinstance(decoder := self._decoder(model_id, "RunDecoder"), AutoDecoder):
            raise _needs_mode("RunDecoder of one request", "auto")
        req_id, token = self._decoder_request_id(req), token_id(step_inputs(inputs, 1)[0])
        call = Call(
            req_id, req.prompt_cluster_id, token, decoder.model.sampling(sampling), bool(return_logits)
        )
        return decoder.submit(call, blocks)

    def _prompt_request(self, req: Any) -> LLMReq:
        _request_id(req)
        self._check_is_ours("prompt_cluster_id", req.prompt_cluster_id)
        req.prompt_cluster_id = self.cluster_id
        return req

    def _decoder_request_id(self, req: LLMReq) -> int:
        req_id = _request_id(req)
        self._check_is_ours("decoder_cluster_id", req.decoder_cluster_id)
        return req_id

    def _listed_id(self, req: LLMReq | int) -> int:
        if isinstance(req, LLMReq):
            return INVALID_ID if req.req_id == INVALID_ID else self._decoder_request_id(req)
        return req if type(req) is int and 0 <= req <= INVALID_ID else integer("a request's id", req)

    def _check_is_ours(self, name: str, cluster_id: int) -> None:
        if cluster_id not in (0, self.cluster_id):
            raise invalid(
                f"{name} is {cluster_id}, and this engine is cluster {self.cluster_id}. Correct it."
            )


def _close(roles: list[PrefillWorker | Decoder]) -> None:
    while roles:
        roles.pop().close()


def _close_soon(roles: list[PrefillWorker | Decoder]) -> None:
    if roles:  # on a new thread, since garbage collection may have interrupted one that holds their locks
        threading.Thread(target=_close, args=(roles,), name="kvrelay-engine-close", daemon=True).start()


def _request_id(req: object) -> int:
    if not isinstance(req, LLMReq) or req.req_id == INVALID_ID:
        raise invalid(f"the request is {shown(req)}. Give an LLMReq, and call its SetReqId.")
    return req.req_id


def _prefix_id(req: object) -> int:
    if not isinstance(req, LLMReq) or req.prefix_id == INVALID_ID:
        raise invalid(f"the request is {shown(req)}. Give an LLMReq, and call its SetPrefixId.")
    return req.prefix_id


def _needs_mode(call: str, mode: str) -> LLMException:
    return invalid(f'{call} needs the option llm.batch_mode to be "{mode}".')
