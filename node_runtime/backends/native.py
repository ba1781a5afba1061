"""The native backend: kvrelay's own engine, with a KV connector for hand-offs."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, runtime_checkable

from google.protobuf.descriptor import ServiceDescriptor

from kvrelay_common.credentials import PeerAccess
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, lora_pb2, node_pb2, prefix_fetch_pb2, profiling_pb2
from node_runtime.distributed.node_ranks import NodeRanks
from node_runtime.engine.adapters import AdapterPager
from node_runtime.engine.backend import Backend, StartBackend, being_pulled_error, other_prompt_error
from node_runtime.engine.core import Engine, Runner
from node_runtime.engine.prefixes import PinnedPrefixes
from node_runtime.engine.sessions import Request, Session, over_quota_error
from node_runtime.kv_transfer.block_reader import LocalPool
from node_runtime.kv_transfer.connector import HandOffConnector, KVConnector
from node_runtime.kv_transfer.lease_socket import serve_lease_socket
from node_runtime.kv_transfer.link import Links
from node_runtime.kv_transfer.prefix_fetch import PrefixFetchService
from node_runtime.kv_transfer.sender import KVSender
from node_runtime.kv_transfer.tiers.connector import open_tiers
from node_runtime.kv_transfer.transports import Exporter, Region
from node_runtime.profiling.service import NodeProfiler
from node_runtime.scheduler.policy import SchedulingPolicy
from node_runtime.scheduler.sequence import Purpose, Sequence, State
from node_runtime.settings import HostSettings
from node_runtime.step_costs.cost_estimator import StepCostEstimator
from node_runtime.step_costs.fit import StepFit
from node_runtime.worker.cost_probe import probe_costs
from node_runtime.worker.hardware_info import describe_hardware
from node_runtime.worker.model_runner import ModelRunner


class PooledRunner(Runner, Protocol):
    """A runner, with what other nodes need to read its pool."""

    region: Region
    array_blocks: int
    device_name: str


@runtime_checkable
class _CountsExperts(Protocol):
    def expert_use(self) -> node_pb2.ExpertUse | None: ...


class NativeBackend(Backend):
    engine: Engine

    def __init__(
        self,
        info: node_pb2.NodeInfo,
        engine: Engine,
        links: Links,
        connector: KVConnector[Any],
        services: Mapping[ServiceDescriptor, object],
    ) -> None:
        self.info = info
        self.engine = engine
        self.links = links
        self.failure = engine.steps.failure
        self.services = services
        self._connector = connector
        self._prefixes = PinnedPrefixes(engine, info)

    async def reserve(self, call: node_pb2.ReserveKvRequest) -> int:
        staging = self.engine.validator.sequence(Purpose.STAGE, call.prompt, call.choices or 1)
        request = self.engine.open(call.ticket, [staging])
        await request.wait_until(lambda: staging.state is not State.WAITING)
        if staging.ended:
            raise over_quota_error() if staging.over_quota else request.ended_error()
        return staging.computed

    def prefill(self, call: node_pb2.RunPromptRequest) -> None:
        validator = self.engine.validator
        if call.HasField("sampling"):
            choices = validator.first_choices(call.choices)
            (sequence,) = validator.choices(Purpose.PREFILL, call.prompt, call.sampling, choices)
        else:
            sequence = validator.sequence(Purpose.PREFILL, call.prompt)
        request = self.engine.open(call.ticket, [sequence])
        if call.lend:
            self._connector.save(request, sequence)
            request.lent_prompt = call.prompt if request.session.quota else None

    async def receive(self, request: Request, source: node_pb2.Ticket) -> node_pb2.PullKvReply:
        (staging,) = request.sequences
        if self._connector.is_loading(staging):
            raise being_pulled_error(request.id)
        return await self._connector.load(staging, self._connector.lookup(staging, source))

    def merge(self, request: Request) -> None:
        (staging,) = request.sequences
        with self.engine.steps.marks.span("merge", tokens=len(staging.tokens)):
            self.engine.scheduler.merge(staging)

    def decode_merged(self, request: Request, call: node_pb2.RunDecoderRequest) -> None:
        engine, sequences, (merged,) = self.engine, self._sequences(call), request.sequences
        engine.capacity.check_fit(sequences, request.session.quota)
        _check_continues(merged, sequences)
        engine.adopt(request, sequences)
        engine.scheduler.start(merged, sequences)

    def decode(self, call: node_pb2.RunDecoderRequest, migrated: Mapping[int, Request]) -> None:
        engine, sequences = self.engine, self._sequences(call)
        merged_kv = {
            each: migrated[each.choice].sequences[0] for each in sequences if each.choice in migrated
        }
        for sequence, merged in merged_kv.items():
            _check_continues(merged, [sequence])
        engine.capacity.check_fit(sequences, engine.session(call.ticket.owner).quota)
        request = engine.open(call.ticket, [each for each in sequences if each not in merged_kv])
        engine.adopt(request, list(merged_kv))
        for sequence, merged in merged_kv.items():
            engine.scheduler.start(merged, [sequence])

    def abort(self, request: Request, choice: int | None = None) -> None:
        if choice is None:
            self.engine.end(request)
            return
        sequences = [each for each in request.sequences if each.purpose is Purpose.GENERATE]
        if not sequences or any(each.siblings for each in sequences):
            raise RelayError(
                Reason.BAD_REQUEST, "the choices have not forked yet. Leave choice out to end them all."
            )
        for sequence in sequences:
            if sequence.choice == choice:
                self.engine.scheduler.end(sequence)
        self.engine.steps.wake()

    async def lend(self, call: node_pb2.LendKvRequest) -> node_pb2.LendKvReply:
        engine, reply = self.engine, node_pb2.LendKvReply()
        if engine.kv_cache.states and (request := engine.find(call.ticket)):
            # A step in flight takes a state beyond the tokens that are known to be computed.
            with engine.steps.paused():
                await engine.wait_for_writes(request.sequences)
        if not (request := engine.find(call.ticket)):
            return reply
        running = [each for each in request.sequences if each.purpose is Purpose.GENERATE and not each.ended]
        for sequence in running:
            kv_tokens = sequence.computed if sequence.choice in call.loan_ids else 0
            if kv_tokens and not engine.kv_cache.can_lend(sequence.kv, kv_tokens):
                kv_tokens = 0
            reply.loans.add(choice=sequence.choice, generated_tokens=sequence.generated, kv_tokens=kv_tokens)
            if kv_tokens:
                ticket = node_pb2.Ticket()
                ticket.CopyFrom(call.ticket)
                ticket.request_id = call.loan_ids[sequence.choice]
                self._connector.save_computed(engine.open(ticket, []), sequence)
        engine.end(request)
        # A step in flight still writes to the last block, and may have yet to copy it from a shared one.
        await engine.wait_for_writes(running)
        return reply

    def staging_state(self, request: Request) -> State | None:
        sequences = request.sequences
        return sequences[0].state if len(sequences) == 1 and sequences[0].purpose is Purpose.STAGE else None

    def block_usage(self, request: Request) -> tuple[str, int]:
        blocks = set(request.lease.blocks if request.lease else ())
        for sequence in request.sequences:
            blocks.update(sequence.kv.blocks)
        states = {sequence.state for sequence in request.sequences} - {State.ENDED}
        if states & {State.RUNNING, State.LOADING}:
            return "running", len(blocks)
        if states - {State.WAITING}:
            return "staging", len(blocks)
        return "waiting" if states else "lent", len(blocks)

    async def preload_prefix(self, prefix: node_pb2.Prefix) -> int:
        return await self._prefixes.preload(prefix)

    def release_prefix(self, session_id: int, prefix_id: int) -> None:
        self._prefixes.release(session_id, prefix_id)

    def attach(self, call: node_pb2.AttachRequest) -> Session:
        self.engine.set_itl_target(call.itl_slo_ms)
        return self.engine.attach(
            call.owner, call.node_epoch, call.manual if call.HasField("manual") else None
        )

    def set_role(self, role: common_pb2.Role, policy: SchedulingPolicy) -> None:
        self.engine.take_role(role, policy)

    def manual_engine(self) -> Engine:
        return self.engine

    def step_costs(self) -> node_pb2.GetStepCostsReply:
        if not self.engine.costs:
            raise RelayError(Reason.BAD_REQUEST, "this node runs no model, so it does not time its steps.")
        return self.engine.costs.report()

    def detailed_load(self) -> node_pb2.NodeLoad:
        load, runner = self.engine.load(), self.engine.runner
        if isinstance(runner, _CountsExperts) and (use := runner.expert_use()) is not None:
            load.expert_use.CopyFrom(use)
        return load

    def check_progress(self, elapsed: float, limit: float) -> None:
        self.engine.steps.check_progress(elapsed, limit)

    def _sequences(self, call: node_pb2.RunDecoderRequest) -> list[Sequence]:
        validator = self.engine.validator
        continuations = call.continuations or validator.first_choices(1)
        return validator.choices(Purpose.GENERATE, call.prompt, call.sampling, continuations)


def _check_continues(merged: Sequence, sequences: list[Sequence]) -> None:
    if sequences[0].root_key != merged.root_key or any(
        each.tokens[: len(merged.tokens)] != merged.tokens for each in sequences
    ):
        raise other_prompt_error()
    if sum(each.slots_wanted for each in sequences) > len(merged.slots):
        fault = f"ReserveKv set aside only {len(merged.slots)} slots. Give it the number of choices."
        raise RelayError(Reason.BAD_REQUEST, fault)
    if any(each.scores_prompt for each in sequences):
        raise RelayError(Reason.BAD_REQUEST, "merged KV cannot give prompt_logprobs. Ask RunPrompt for them.")


def native_backend(load_runner: Callable[[], PooledRunner], ranks: NodeRanks | None = None) -> StartBackend:
    """`load_runner` is called on the device thread. `ranks` is the rest of the node, if it has any."""
    workers, stages = (ranks.workers, ranks.settings.pipeline_parallel_size) if ranks else (None, 1)

    @contextlib.asynccontextmanager
    async def start(
        settings: HostSettings, peers: PeerAccess, role: common_pb2.Role, policy: SchedulingPolicy
    ) -> AsyncIterator[Backend]:
        loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as stack:
            device_thread = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-device")
            stack.callback(device_thread.shutdown, wait=False, cancel_futures=True)
            runner = await loop.run_in_executor(device_thread, load_runner)
            exporter = Exporter(
                runner.region, settings.host, settings.kv_transport, peers.tls, settings.ports
            )
            stack.callback(exporter.close)

            costs, vocabulary, speculation, info = None, None, None, _describe(runner)
            if isinstance(runner, ModelRunner):
                fit = await loop.run_in_executor(device_thread, _measure, runner, info)
                step_slo_ms = settings.itl_slo_ms and settings.itl_slo_ms / stages
                costs, vocabulary = StepCostEstimator(fit, step_slo_ms), runner.vocabulary
                speculation = runner.speculation
            engine = Engine(
                runner, device_thread, policy, new_epoch(), costs, vocabulary, stages, speculation
            )
            stack.callback(engine.steps.close)
            engine.take_role(role, policy)
            if engine.masks and runner.device_name != "cpu":
                engine.masks.server.start()  # a CPU node saves its cores and memory until a grammar comes

            exported = node_pb2.ExportedPool(
                layout=runner.layout, array_blocks=runner.array_blocks, endpoints=exporter.endpoints
            )
            if workers:
                exported.other_ranks.extend(await workers.pools())
                info.ranks.extend([node_pb2.Rank(pid=os.getpid(), device=info.device), *workers.ranks])
            if ranks and isinstance(runner, ModelRunner):
                _step_with_ranks(engine, runner, ranks, info)
            sender = KVSender(engine, exported)
            if lease_socket := await stack.enter_async_context(serve_lease_socket(sender.read)):
                exported.lease_socket.CopyFrom(lease_socket)
            local = LocalPool(
                runner.layout,
                runner.array_blocks,
                runner.region,
                settings.kv_transport,
                settings.silence_seconds,
                peers.tls,
                engine.steps.marks,
            )
            links = Links(local, peers, workers)
            await stack.enter_async_context(open_tiers(engine, local, workers, settings))

            profiler = NodeProfiler(info, engine.steps.marks, device_thread, settings.profiler_dir)
            stack.push_async_callback(profiler.close)
            connector = HandOffConnector(engine, links, settings.lease_seconds)
            services = {
                prefix_fetch_pb2.DESCRIPTOR.services_by_name["PrefixFetch"]: PrefixFetchService(
                    engine, connector
                ),
                node_pb2.DESCRIPTOR.services_by_name["KvExport"]: sender,
                profiling_pb2.DESCRIPTOR.services_by_name["NodeProfiling"]: profiler,
            }
            if isinstance(runner, ModelRunner) and runner.lora:
                info.lora.CopyFrom(runner.lora.support)
                pager = AdapterPager(engine, runner.lora, workers)
                services[lora_pb2.DESCRIPTOR.services_by_name["NodeLora"]] = pager
                stack.callback(pager.close)
            yield NativeBackend(info, engine, links, connector, services)

    return start


def _step_with_ranks(engine: Engine, runner: ModelRunner, ranks: NodeRanks, info: node_pb2.NodeInfo) -> None:
    info.parallel.CopyFrom(ranks.describe())
    info.layout.CopyFrom(runner.node_layout)
    ranks.on_loaded()
    engine.steps.send_ahead = runner.send_ahead
    if runner.steps_in_lockstep:
        engine.steps.lockstep, ranks.replicas.on_steps_wanted = ranks.replicas, engine.steps.wake
        engine.steps.wake()  # another replica may have started already


def _describe(runner: PooledRunner) -> node_pb2.NodeInfo:
    return node_pb2.NodeInfo(
        backend="native",
        layout=runner.layout,
        device=runner.device_name,
        max_model_len=runner.max_model_len,
        max_num_seqs=runner.max_num_seqs,
    )


def _measure(runner: ModelRunner, info: node_pb2.NodeInfo) -> StepFit:
    """Times some steps for the first fit of the cost model, and adds what the router needs to `info`."""
    hardware = describe_hardware(runner.device_name, runner.max_num_batched_tokens, runner.parallel)
    info.hardware = hardware.name
    info.device_id = hardware.device_id
    info.device_share = hardware.device_share
    info.max_num_batched_tokens = runner.max_num_batched_tokens
    info.pipeline_depth = runner.pipeline_depth
    info.padded_sizes.extend(hardware.padded_sizes)
    return probe_costs(runner, hardware)
