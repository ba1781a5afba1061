"""Runs jobs on the pools. A job whose attempt fails goes on elsewhere from its committed tokens."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from operator import attrgetter

from coordinator.cluster.adapters import AdapterCatalog, AdapterImage
from coordinator.cluster.hot_prefixes import HotPrefixes
from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.prefixes import PrefixCatalog
from coordinator.cluster.registry import NodeRegistry
from coordinator.dispatch.attempt import Attempt, AttemptState
from coordinator.dispatch.migration import migrate_requests
from coordinator.dispatch.output_queue import OutputQueue
from coordinator.dispatch.request_state import RequestState
from coordinator.dispatch.retries import HAND_OFF_FAILURES, NODE_FAILURES, SUSPECTS_AT_ONCE, Failures
from coordinator.job import (
    AbortChoice,
    AbortJob,
    Ack,
    FrontendMessage,
    Job,
    JobEnd,
    OutputBatch,
    internal_error,
)
from coordinator.observability.timeline import Timelines
from coordinator.routing.node_view import NodeView
from coordinator.routing.router import Placement, Router, RoutingRequest
from coordinator.team_limits import TeamLimits
from coordinator.teams import Teams
from kvrelay_common.auth import DEFAULT_TEAM
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.features import check_sampling
from kvrelay_proto.v1 import inference_pb2, node_pb2
from kvrelay_proto.v1.common_pb2 import ROLE_DECODE, ROLE_PROMPT

log = logging.getLogger(__name__)

# When a whole queue is routed again, the event loop gets a turn after each batch of this size.
_ROUTED_IN_TURN = 32
_HEARTBEAT_LAG_SECONDS = 0.25
_token_limit = attrgetter("token_limit")


class _Pools:
    """The ready nodes as the router takes them. Listing hundreds for each request would be slow."""

    def __init__(self, prompts: Sequence[NodeClient], decoders: Sequence[NodeClient]) -> None:
        self.prompts, self.decoders = prompts, decoders
        self.clients = {client.view: client for client in (*prompts, *decoders)}
        self.decode_views = [client.view for client in decoders]
        # While no decode node is ready, the prompt nodes are the decoders.
        self.prompt_views = [] if prompts is decoders else [client.view for client in prompts]


class Dispatcher:
    """The JobRunner of its own process's front end. Each API server attaches a further OutputQueue."""

    def __init__(
        self,
        registry: NodeRegistry,
        prefixes: PrefixCatalog,
        adapters: AdapterCatalog,
        router: Router,
        max_model_len: int | None,
        node_wait_seconds: float,
        timelines: Timelines,
        shares_prefixes: bool = True,
    ) -> None:
        self.registry = registry
        self.router = router
        self.timelines = timelines
        self.node_wait_seconds = node_wait_seconds
        self.output = OutputQueue()
        self._outputs = [self.output]
        self.live: dict[int, _Dispatch] = {}  # by job id
        self.limits = TeamLimits(lambda team: timelines.usage[team].generated_tokens)
        self.request_ids = itertools.count(1)
        self.hot_prefixes = HotPrefixes(registry, self.request_ids)
        self.shares_prefixes = shares_prefixes
        self.routing_turn = asyncio.Semaphore(_ROUTED_IN_TURN)
        self.suspects_turns = {deaths: asyncio.Semaphore(count) for deaths, count in SUSPECTS_AT_ONCE.items()}
        self._prefixes = prefixes
        self._adapters = adapters
        self._asked_limit = max_model_len
        self._pools = _Pools((), ())
        self._rebalancing = asyncio.create_task(self._rebalance())

    @property
    def max_model_len(self) -> int:
        """0 until a node can decode. While no decode node is ready, the last one's limit still holds."""
        registry = self.registry
        limit = max(map(_token_limit, self._current_pools().decode_views), default=0)
        if not registry.ready(ROLE_DECODE):
            limit = registry.last_token_limit or limit
        return min(limit, self._asked_limit or limit)

    async def prefix(self, prefix_id: int) -> node_pb2.Prefix:
        return self._prefixes.get(prefix_id)

    def connect(self, deliver: Callable[[OutputBatch], None]) -> None:
        self.output.deliver = deliver

    def send(self, messages: Sequence[FrontendMessage]) -> None:
        self.take(self.output, messages)

    def attach(self, output: OutputQueue) -> None:
        self._outputs.append(output)

    def detach(self, output: OutputQueue, outcome: str) -> None:
        """Aborts the jobs of a front end that has gone."""
        self._outputs.remove(output)
        # The newest first, or each abort would send a queued job of the same front end to a node.
        self.take(output, [AbortJob(job_id, outcome) for job_id in reversed(output.timelines)])

    def take(self, output: OutputQueue, messages: Sequence[FrontendMessage]) -> None:
        for message in messages:
            if isinstance(message, Ack):
                output.acknowledge()
            elif isinstance(message, Job):
                self._accept_or_refuse(message, output)
            elif isinstance(message, AbortChoice):
                self._abort_choice(message, output)
            else:
                self._abort_job(message, output)
        output.flush()

    def flush(self) -> None:
        for output in self._outputs:
            output.flush()

    def _abort_job(self, abort: AbortJob, output: OutputQueue) -> None:
        output.end_timeline(abort.job_id, abort.outcome)
        if dispatch := self.live.get(abort.job_id):
            dispatch.release()

    def _abort_choice(self, abort: AbortChoice, output: OutputQueue) -> None:
        # The node may have finished the choice, or the whole job, after the stop string.
        if timeline := output.timelines.get(abort.job_id):
            timeline.truncate(abort.choice, abort.length)
        if dispatch := self.live.get(abort.job_id):
            dispatch.abort_choice(abort.choice)

    def _accept_or_refuse(self, job: Job, output: OutputQueue) -> None:
        try:
            self._start(job, output)
        except Exception as error:
            refusal = error if isinstance(error, RelayError) else internal_error(error)
            output.add_end(JobEnd(job.id, inference_pb2.Route(), refusal))
        else:
            output.batch.accepted_job_ids.append(job.id)

    def _start(self, job: Job, output: OutputQueue) -> None:
        if self.registry.closing:
            raise _shutting_down()
        # A node would refuse too, but by then a stream has begun with status 200.
        check_sampling(job.sampling, self.registry.backend, self.registry.unsupported)
        adapter = self._adapters.hold(job.prompt)
        self.limits.mark(job)
        self.live[job.id] = _Dispatch(self, job, output, adapter)
        self.limits.charge_prompt(job)

    def live_adapters(self) -> tuple[set[str], set[str]]:
        """The names of the adapters whose jobs have had a token, and of those whose jobs wait for one."""
        running: set[str] = set()
        waiting: set[str] = set()
        loaded = self._adapters.sources()  # a resumed stream may call its adapter anything
        for each in self.live.values():
            if (name := each.job.prompt.adapter.name) in loaded:
                (running if each.has_begun else waiting).add(name)
        return running, waiting

    def replace_teams(self, teams: Teams) -> None:
        """Queued jobs get their new weights too, since a node goes by a team's latest."""
        self.limits.teams = teams
        self.timelines.usage.track(teams.by_name or [DEFAULT_TEAM])
        for dispatch in self.live.values():
            self.limits.mark(dispatch.job)

    def place(self, routing_request: RoutingRequest) -> tuple[Placement | None, dict[NodeView, NodeClient]]:
        """A routing decision, and the client of each node in it."""
        pools = self._current_pools()
        return self.router.place(routing_request, pools.prompt_views, pools.decode_views), pools.clients

    def _current_pools(self) -> _Pools:
        prompts, decoders = self.registry.ready(ROLE_PROMPT), self.registry.decoders()
        if prompts is not self._pools.prompts or decoders is not self._pools.decoders:
            self._pools = _Pools(prompts, decoders)
        return self._pools

    async def migrate_requests(self, client: NodeClient) -> None:
        """Releases a draining node, once its streams and its hot prefixes have gone to others."""
        await migrate_requests(client, self.registry, self.router)
        await self.hot_prefixes.pass_on(client)
        self.registry.remove(client, "drained")

    def close(self) -> None:
        self._rebalancing.cancel()
        for dispatch in list(self.live.values()):
            dispatch.end(_shutting_down())
        self.flush()

    async def _rebalance(self) -> None:
        """Routes the queued requests again when a node has come, or takes no more work."""
        registry = self.registry

        def pools() -> tuple[set[NodeClient], set[NodeClient]]:
            return set(registry.ready(ROLE_PROMPT)), set(registry.decoders())

        known = pools()
        while True:
            while known == pools():
                await registry.changed()
            known = pools()
            windows = [client.window for client in registry.clients.values()] if registry.can_decode else []
            queued = sorted(
                (each for window in windows for each in window.waiting.items()), key=lambda e: e[0]
            )
            for count, (_, attempt) in enumerate(queued, start=1):
                if isinstance(attempt, Attempt) and attempt.is_queued:
                    attempt.withdraw()
                if count % _ROUTED_IN_TURN == 0:
                    await asyncio.sleep(0)


class _Dispatch:
    """One job's series of attempts."""

    def __init__(
        self, dispatcher: Dispatcher, job: Job, output: OutputQueue, adapter: AdapterImage | None
    ) -> None:
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._output = output
        self.job = job
        self._request = RequestState(next(dispatcher.request_ids), job, output, dispatcher.timelines)
        self._adapter = adapter  # which keeps it for whichever node the job goes on at
        self._request.adapter = adapter.routed if adapter else None
        self._timeline = output.timelines[job.id] = self._request.timeline
        self._attempt: Attempt | None = None
        self._waiting: asyncio.Task[None] | None = None
        self._may_split = True
        self._failures = Failures()
        self._live = True
        if job.resumed or not self._begin():
            if self._registry.ready(ROLE_DECODE) and (refusal := self._refusal()):
                raise refusal
            if job.resumed:
                self._request.resume()
            self._begin_later()
        self._registry.live_requests += 1

    @property
    def has_begun(self) -> bool:
        return self._request.begun

    def release(self) -> None:
        """Frees all that the job holds, and tells the front end nothing."""
        self._live = False
        self._registry.live_requests -= 1
        del self._dispatcher.live[self.job.id]
        self._dispatcher.limits.end_job(self.job)
        if self._attempt:
            self._attempt.abandon()
        if self._waiting:
            self._waiting.cancel()
        self._attempt = self._waiting = self._adapter = None
        if (request := self._request).begun and request.keys and self._dispatcher.shares_prefixes:
            self._dispatcher.hot_prefixes.note(request.job.prompt, request.keys, request.cached_tokens)

    def end(self, error: RelayError | None) -> None:
        if self._live:
            self.release()
            route = inference_pb2.Route()
            route.CopyFrom(self._request.route)  # the timeline keeps the original
            self._output.add_end(JobEnd(self._request.job.id, route, error))

    def abort_choice(self, choice: int) -> None:
        if choice not in self._request.open_choices:
            return
        self._request.close_choice(choice)
        if self._attempt and self._attempt.state is not AttemptState.ENDED:
            self._attempt.on_choice_aborted(choice)
        elif not self._request.open_choices:
            self.end(None)

    def on_attempt_end(self, error: RelayError | None) -> None:
        if error and error.reason is Reason.DISPLACED:  # nothing has failed
            self._begin_later()
            return
        if error is None or not self._is_worth_retrying(error):
            self.end(error)
            return
        assert self._attempt
        job, is_hand_off = self._request.job, error.reason in HAND_OFF_FAILURES
        if self._request.progressed.is_set():
            self._failures.clear()
        self._failures.add(error, self._attempt.nodes)
        self._request.expect_progress()
        log.info("request %r goes on after: %s", job.origin.request_id, error, extra=job.origin.log_fields)
        self._attempt.note_recovery("handoff" if is_hand_off else "node")
        self._may_split &= not is_hand_off
        self._begin_later()

    def on_attempt_withdrawn(self) -> None:
        self._begin_later()

    def can_hold(self, tokens: int) -> bool:
        choices = len(self._request.open_choices)
        views = (client.view for client in self._registry.decoders())
        return any(
            each.can_hold(tokens, choices) and each.adapters.can_run(self._request.adapter) for each in views
        )

    def _is_worth_retrying(self, error: RelayError) -> bool:
        if error.reason is Reason.TOO_LONG:  # a pin may have shrunk the node since its last heartbeat
            return (
                self._request.job.has_default_limit and self._failures.pause_seconds < _HEARTBEAT_LAG_SECONDS
            )
        if error.reason is Reason.OVERLOADED:  # a client can retry only what has not begun
            return self._request.begun
        return error.reason in (*HAND_OFF_FAILURES, *NODE_FAILURES)

    def _begin(self) -> bool:
        """Returns whether a ready node could take the job."""
        if not self._registry.can_decode:
            return False
        assert self._registry.layout is not None
        placement, clients = self._dispatcher.place(
            self._request.routing_request(self._registry.layout, self._may_split)
        )
        if not placement:
            return False
        route = self._request.route
        route.reason = placement.reason if self._registry.ready(ROLE_DECODE) else "no decode node is ready"
        route.predicted_ttft_ms = (placement.first_token_seconds or 0) * 1000
        self._attempt = Attempt(
            self._request,
            self._dispatcher.request_ids,
            (clients[placement.prompt], placement.prompt_work) if placement.prompt else None,
            (clients[placement.decode], placement.decode_work) if placement.decode else None,
            self,
            placement.head_tokens,
            (clients[placement.peer], placement.peer_tokens) if placement.peer else None,
        )
        return True

    def _begin_later(self) -> None:
        async def guarded() -> None:
            try:
                await self._begin_in_turn()
            except RelayError as error:
                self.end(error)
            except Exception as error:
                self.end(internal_error(error))

        if self._waiting:
            self._waiting.cancel()
        self._waiting = asyncio.create_task(guarded())

    async def _begin_in_turn(self) -> None:
        self._timeline.enter("queue")
        await asyncio.sleep(self._failures.pause_seconds)
        self._failures.check()
        if turn := self._dispatcher.suspects_turns.get(self._failures.deaths):
            await self._until_a_node_fits()  # here, so that throttled retries wait for a node together
            async with turn:
                await self._begin_when_a_node_fits()
                await self._request.progressed.wait()
        else:
            await self._begin_when_a_node_fits()

    async def _begin_when_a_node_fits(self) -> None:
        has_begun = False
        while not has_begun:
            await self._until_a_node_fits()
            async with self._dispatcher.routing_turn:
                has_begun = self._begin()
                await asyncio.sleep(0)

    async def _until_a_node_fits(self) -> None:
        seconds, clock = self._dispatcher.node_wait_seconds, asyncio.get_running_loop().time
        deadline = clock() + seconds
        while not self.can_hold(self._request.needed_tokens):
            if clock() >= deadline:
                kind = "with room for this request " if self._registry.can_decode else ""
                raise RelayError(
                    Reason.NOT_SERVING,
                    f"no decode node {kind}was ready for {seconds:g} s. `kvrelay status` shows why.",
                )
            await self._registry.changed(deadline - clock())

    def _refusal(self) -> RelayError | None:
        """Why none of the decode nodes could ever run the job, if so."""
        job = self._request.job
        if self.can_hold(self._request.needed_tokens):
            return None
        views = [client.view for client in self._registry.decoders()]
        if not (limits := [view.token_limit for view in views if job.choices <= view.max_num_seqs]):
            return RelayError(
                Reason.BAD_REQUEST,
                f"n is {job.choices}, and a batch holds {max(view.max_num_seqs for view in views)}. "
                "Lower n, or raise --max-num-seqs.",
                "n",
            )
        return RelayError(
            Reason.TOO_LONG,
            f"This model's maximum context length is {max(limits)} tokens. "
            f"{len(job.prompt.token_ids)} prompt tokens and {job.sampling.max_tokens} new ones can never fit "
            "a decode node. Ask for fewer, or raise --kv-blocks.",
        )


def _shutting_down() -> RelayError:
    return RelayError(Reason.NOT_SERVING, "the coordinator is shutting down. Try another, or again later.")
