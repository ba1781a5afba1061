"""The coordinator's connection to one life of one node, or of one of its data-parallel replicas."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Literal, Protocol

from coordinator.cluster.admission import AdmissionWindow
from coordinator.cluster.reconciler import Reconciler
from coordinator.job import internal_error
from coordinator.routing.adapter_index import AdapterIndex
from coordinator.routing.node_view import NodeView
from kvrelay_common.cost_model.cache_shape import group_sizes
from kvrelay_common.cost_model.link_meter import LinkMeter
from kvrelay_common.cost_model.messages import decode_token_budget
from kvrelay_common.credentials import Credentials
from kvrelay_common.parallel import ParallelLayout, node_id_of
from kvrelay_common.rpc import join_address, open_channel, outlasting_cancellation, relay_errors
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2, node_pb2_grpc

# A call fails with one of these if it or its reply was lost.
LOST_CALL_REASONS = (Reason.NOT_SERVING, Reason.REQUEST_CANCELLED, Reason.TIMED_OUT)
# For calls that a node answers at once, and that are safe to repeat.
CALL_SECONDS = 5.0
_RETRY_SECONDS = 0.1
# An event, a load and a view each have these fields.
_TIERS: tuple[Literal["host_cache", "disk_cache"], ...] = ("host_cache", "disk_cache")
# By the kind of device: what two nodes on one machine use, unless they are told otherwise.
_LOCAL_TRANSPORTS = {"cuda": "cuda-ipc", "cpu": "shm"}


class RequestHandler(Protocol):
    """An attempt at a request that this node has a part in."""

    number: int
    # While it is set, it takes the place of `on_token` for tokens that do not end their choice.
    commit: Callable[..., None] | None

    @property
    def is_queued(self) -> bool:
        """Whether it waits for a place in an admission window."""

    def on_prefill(self, client: NodeClient, report: node_pb2.PrefillReport) -> None: ...

    def on_prompt_logprobs(self, scores: node_pb2.PromptScores) -> None: ...

    def on_drafts(self, drafts: node_pb2.VerifiedDrafts) -> None: ...

    def on_token(
        self,
        choice: int,
        index: int,
        token_id: int,
        finish: node_pb2.Finish,
        logprob: common_pb2.TokenLogprob | None,
    ) -> None: ...

    def fail(self, error: RelayError) -> None: ...


class NodeClient:
    def __init__(self, info: node_pb2.NodeInfo, owner: int, itl_slo_ms: float = 0.0) -> None:
        self.info = info
        self.id = info.id
        self.layout, self.replica = ParallelLayout.from_message(info.parallel), info.parallel.replica
        self.node_id = node_id_of(info.id, self.replica)  # by which its launcher knows it
        self.role = info.role
        self.owner = owner
        self.address = join_address(info.host, info.port)
        self.view = _first_view(info)
        self.load = node_pb2.NodeLoad()
        self._ready = False
        self.on_ready_change: Callable[[], None] = lambda: None
        self.can_serve = False  # it is ready once all of its node's replicas can
        self.silent_seconds = 0.0
        self.handlers: dict[int, RequestHandler] = {}  # by request id
        self.changed = asyncio.Event()  # set when a request has left it
        self.window = AdmissionWindow(info.max_num_seqs)
        self.reconciler = Reconciler(self._reconcile)
        self.links: dict[NodeClient, str] = {}  # by source: the transport, or why there is none
        self.prefix_ids = {prefix.prefix_id for prefix in info.prefixes}
        self.pinning: set[int] = set()  # asked for here, and not yet reported back
        self.attached = asyncio.Event()
        self.prepared = asyncio.Event()  # linked, and given the prefixes
        self.draining = asyncio.Event()
        self.drained = False  # it left with nothing to recover
        self.on_prefixes: Callable[[NodeClient, Sequence[node_pb2.Prefix]], None] = lambda client, prefixes: (
            None
        )
        self.on_role: Callable[[NodeClient], None] = lambda client: None
        self.on_missing_adapters: Callable[[NodeClient, Sequence[str]], None] = lambda client, digests: None
        # Called once the handlers have had all the tokens of a message.
        self.after_tokens: Callable[[], None] = lambda: None
        self.lost = asyncio.Event()
        self.loss_reason = ""
        self.loss_cause: Reason | None = None
        self._itl_slo_ms = itl_slo_ms
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        return self._ready

    @ready.setter
    def ready(self, ready: bool) -> None:
        self._ready = ready
        self.on_ready_change()

    def dial(self, credentials: Credentials) -> None:
        """Call before anything is asked of the node."""
        self.credentials = credentials
        self._channel = open_channel(self.address, credentials, small_replies=True)
        self.stub = node_pb2_grpc.NodeStub(self._channel)

    def ticket(self, request_id: int, attempt: int) -> node_pb2.Ticket:
        return node_pb2.Ticket(
            owner=self.owner, node_epoch=self.info.epoch, request_id=request_id, attempt=attempt
        )

    @property
    def waiting(self) -> int:
        """Counts those in the node's own queue, and those that wait here for its admission window."""
        return self.load.waiting + len(self.window.waiting)

    def measured_links(self) -> Iterator[tuple[NodeClient, LinkMeter]]:
        """The nodes that it has pulled from, and what that took."""
        for source in self.links:
            if (meter := self.view.sources.get(source.info.epoch)) and meter.pulls:
                yield source, meter

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Runs work that is pointless once the node is lost."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.lost.is_set():
            task.cancel()
        return task

    async def ask(
        self, method: str, request: object, timeout: float | None = None, service: type | None = None
    ) -> Any:
        """A unary call for callers that outlive the node. gRPC would cancel them when the channel closes.

        A call with a timeout ends by itself, so it outlasts its caller. Only cancelling can end the others.
        """

        async def call() -> Any:
            stub = service(self._channel) if service else self.stub
            with relay_errors():
                sent = getattr(stub, method)(request, timeout=timeout)
                return await (sent if timeout is None else outlasting_cancellation(sent))

        task = self.spawn(call())
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise self._loss()
        return task.result()

    async def call_until_answered(self, method: str, request: object, seconds: float = math.inf) -> Any:
        """Like `ask`, but repeats the call until the node has answered or is lost, or the time is up."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        while True:
            try:
                return await self.ask(method, request, CALL_SECONDS)
            except RelayError as error:
                if error.reason not in LOST_CALL_REASONS or self.lost.is_set() or clock() >= deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def drain(self) -> None:
        """Returns when the node has left. It tells every coordinator, as it does after SIGTERM."""
        try:
            await self.call_until_answered("Drain", node_pb2.DrainRequest())
        except RelayError:
            if not self.draining.is_set():  # an idle node may have left before its reply came
                raise
        await self.lost.wait()
        if not self.drained:
            raise RelayError(
                Reason.NOT_SERVING,
                f"{self.id} was lost before it had drained ({self.loss_reason}). "
                "Its requests go on elsewhere, and their KV is computed again.",
            )

    async def refresh_load(self, timeout: float) -> None:
        """Keeps the last heartbeat's figures if the node does not answer in time."""
        with contextlib.suppress(RelayError):
            self._take_load(await self.ask("GetBlockStatus", node_pb2.GetBlockStatusRequest(), timeout))

    async def listen(self) -> None:
        """Attaches, and passes on what the node sends until it is lost."""
        reason = "it closed the connection"
        try:
            with relay_errors():
                call = node_pb2.AttachRequest(
                    owner=self.owner, node_epoch=self.info.epoch, itl_slo_ms=self._itl_slo_ms
                )
                async for event in self.stub.Attach(call):
                    self._take(event)
                    self.attached.set()
        except RelayError as error:
            reason, self.loss_cause = f"the connection failed: {error}", error.reason
        finally:
            self.lose(reason)
            await self._channel.close()

    def lose(self, reason: str) -> None:
        if self.lost.is_set():
            return
        self.ready, self.loss_reason = False, reason
        self.drained = self.draining.is_set() and not self.handlers
        self.lost.set()
        self.window.close()
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        # Tell queued requests first, or each failure would admit one to another node's window, to fail too.
        for handler in sorted(self.handlers.values(), key=lambda handler: not handler.is_queued):
            handler.fail(self._loss())

    async def _reconcile(self, call: node_pb2.ReconcileRequest) -> None:
        call.owner, call.node_epoch = self.owner, self.info.epoch
        with relay_errors():
            await self.stub.Reconcile(call, timeout=CALL_SECONDS)

    def _loss(self) -> RelayError:
        return RelayError(Reason.NOT_SERVING, f"node {self.id} was lost: {self.loss_reason}")

    def _take(self, event: node_pb2.NodeEvent) -> None:
        """Repeated fields are sliced, because that is quicker than iterating over them."""
        self.silent_seconds = 0.0
        if event.tokens.request_ids and len(event.ListFields()) == 1:  # many steps bring nothing else
            self._take_tokens(event.tokens)
            return
        self.view.cached_keys.difference_update(event.evicted_keys[:])
        self.view.cached_keys.update(event.cached_keys[:])
        for name in _TIERS:
            if event.HasField(name):
                keys = getattr(event, name)
                getattr(self.view, name).update(keys.cached_keys[:], keys.evicted_keys[:])
        if event.HasField("costs"):
            with contextlib.suppress(ValueError):  # routing works without a cost model
                budget = decode_token_budget(event.costs, self.info)
                self.view.lockstep_replicas = self.layout.data if budget.costs.expert_share else 1
                self.view.take_token_budget(budget)
        if event.HasField("load"):
            self._take_load(event.load)
            self.reconciler.take_load(event.load)
            # Only from this stream: a reply to refresh_load may be older than the last event.
            if event.load.role and event.load.role != self.role:
                self.role = self.info.role = event.load.role
                self.on_role(self)
        if event.HasField("prefixes"):
            self.on_prefixes(self, event.prefixes.prefixes)
        for scores in event.prompt_scores[:]:
            if handler := self._handler(scores.request_id, scores.attempt):
                _tell(handler, handler.on_prompt_logprobs, scores)
        for report in event.prefills[:]:
            if handler := self._handler(report.request_id, report.attempt):
                _tell(handler, handler.on_prefill, self, report)
        for drafts in event.drafts[:]:
            if handler := self._handler(drafts.request_id, drafts.attempt):
                _tell(handler, handler.on_drafts, drafts)
        if event.tokens.request_ids:
            self._take_tokens(event.tokens)
        for failure in event.failures[:]:
            if handler := self._handler(failure.request_id, failure.attempt):
                handler.fail(RelayError(Reason.numbered(failure.reason), failure.message))
        if event.HasField("inventory"):
            self.reconciler.take_inventory(event.inventory)

    def _take_tokens(self, batch: node_pb2.TokenBatch) -> None:
        """The loop runs for every token, so it does the work of `_handler` and `_tell` itself."""
        handlers, logprobs = self.handlers, batch.logprobs or None
        columns = (
            batch.request_ids[:],
            batch.attempts[:],
            batch.choices[:],
            batch.indices[:],
            batch.token_ids[:],
        )
        for row, (request_id, attempt, choice, index, token_id, finish) in enumerate(
            zip(*columns, batch.finishes[:], strict=True)
        ):
            if (handler := handlers.get(request_id)) and handler.number == attempt:
                try:
                    take = (not finish and handler.commit) or handler.on_token
                    take(choice, index, token_id, finish, logprobs.get(row) if logprobs else None)
                except Exception as error:
                    handler.fail(internal_error(error))
        self.after_tokens()

    def _handler(self, request_id: int, attempt: int) -> RequestHandler | None:
        handler = self.handlers.get(request_id)
        return handler if handler and handler.number == attempt else None

    def _take_load(self, load: node_pb2.NodeLoad) -> None:
        self.load = load
        if load.draining:
            self.draining.set()
        for name in _TIERS:
            if rate := getattr(load, name).load_bytes_per_second:
                getattr(self.view, name).bytes_per_second = rate
        if load.HasField("lora"):
            lora, index = load.lora, self.view.adapters
            index.in_slots, index.on_host, index.in_use = {*lora.in_slots}, {*lora.on_host}, {*lora.in_use}
            self.on_missing_adapters(self, lora.missing)
        self.view.take_heartbeat(
            unpinned_blocks=max(0, load.blocks.total - load.blocks.pinned - load.manual_blocks),
            blocks_in_use=load.blocks.in_use,
            max_num_seqs=self.info.max_num_seqs - load.manual_slots,
        )


def _tell(handler: RequestHandler, method: Callable[..., None], *news: object) -> None:
    """All of a node's requests share its stream, so one's exception must not end that."""
    try:
        method(*news)
    except Exception as error:
        handler.fail(internal_error(error))


def _first_view(info: node_pb2.NodeInfo) -> NodeView:
    view = NodeView(
        info.epoch,
        info.layout.block_size,
        info.max_model_len,
        info.max_num_seqs,
        groups=group_sizes(info.layout),
        adapters=AdapterIndex(info.lora.max_loras, info.lora.max_rank),
    )
    if info.backend == "native":
        view.machine = info.host
        view.local_transport = _LOCAL_TRANSPORTS.get(info.device.partition(":")[0], "tcp")
    view.stages = max(1, info.parallel.pipeline)
    if info.hardware:
        view.hardware, view.device_id, view.device_share = info.hardware, info.device_id, info.device_share
        view.step_tokens, view.pipeline_depth = (
            max(1, info.max_num_batched_tokens),
            max(1, info.pipeline_depth),
        )
    return view
