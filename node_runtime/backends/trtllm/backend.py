"""The Backend interface on TensorRT-LLM, which batches, pages and transfers KV by itself.

A prefill is a context_only run. A single generation_only run then both fetches the KV and generates. So
`receive` submits that run and returns when the KV has arrived, and `decode_merged` releases its tokens.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from kvrelay_common.credentials import PeerAccess
from kvrelay_common.rpc import relay_errors
from kvrelay_proto.block_hash import prompt_digest
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import NodeFault, Reason, RelayError, StartupError
from kvrelay_proto.v1 import backend_pb2, backend_pb2_grpc, common_pb2, node_pb2, profiling_pb2
from node_runtime.backends.trtllm import support
from node_runtime.backends.trtllm.admission import Allocation
from node_runtime.backends.trtllm.arguments import Limits, refuse_native_flags, resolve_limits
from node_runtime.backends.trtllm.engine import TrtllmEngine
from node_runtime.backends.trtllm.library import Library
from node_runtime.backends.trtllm.links import TRANSPORT, TrtllmLinks
from node_runtime.backends.trtllm.model import read_model
from node_runtime.backends.trtllm.pool_monitor import PoolMonitor
from node_runtime.backends.trtllm.prefixes import RetainedPrefixes
from node_runtime.backends.trtllm.sender import StateSender
from node_runtime.engine.backend import Backend, StartBackend, other_prompt_error
from node_runtime.engine.sessions import Request, Session
from node_runtime.engine.validation import RequestValidator
from node_runtime.scheduler.policy import SchedulingPolicy
from node_runtime.scheduler.sequence import Purpose, Sequence, State
from node_runtime.settings import EngineSettings, HostSettings

_CONFIRM_SECONDS = 2.0
_SHUTDOWN_SECONDS = 5.0


@dataclass(slots=True)
class _Staging:
    prompt: node_pb2.Prompt
    digest: bytes
    allocation: Allocation
    state: State = State.WAITING
    sampling: node_pb2.SamplingSpec | None = None
    first_tokens: dict[int, int] = field(default_factory=dict)  # by choice


class TrtllmBackend(Backend):
    engine: TrtllmEngine
    links: TrtllmLinks

    def __init__(
        self, info: node_pb2.NodeInfo, engine: TrtllmEngine, peers: PeerAccess, lease_seconds: float
    ) -> None:
        self.info = info
        self.engine = engine
        self.links = TrtllmLinks(info, peers)
        self.failure = engine.failure
        self._sender = StateSender(engine, lease_seconds)
        self._prefixes = RetainedPrefixes(engine, info)
        self.services = {
            backend_pb2.DESCRIPTOR.services_by_name["StateExport"]: self._sender,
            node_pb2.DESCRIPTOR.services_by_name["KvExport"]: support.RefusedCalls(),
            profiling_pb2.DESCRIPTOR.services_by_name["NodeProfiling"]: support.RefusedCalls(),
        }

    async def reserve(self, call: node_pb2.ReserveKvRequest) -> int:
        engine, slots = self.engine, call.choices or 1
        sequence = engine.validator.sequence(Purpose.STAGE, call.prompt, slots)
        engine.check_fit(sequence.prompt_length, call.max_tokens or 1)
        engine.check_hand_off(sequence.prompt_length)
        request, resources = engine.open(call.ticket)
        # Reserve up to max_tokens, or the prefill's lease could expire while the choices wait for blocks.
        blocks = slots * engine.blocks_for(sequence.prompt_length + call.max_tokens)
        allocation = engine.admission.allocate(
            slots, min(blocks, engine.pool.total), sequence.priority, sequence.team, sequence.team_weight
        )
        resources.reservation = allocation
        staging = _Staging(call.prompt, prompt_digest(sequence.root_key, sequence.tokens), allocation)
        resources.hand_off = staging
        await request.run(allocation.granted.wait())
        staging.state = State.RESERVED
        return 0

    def prefill(self, call: node_pb2.RunPromptRequest) -> None:
        engine = self.engine
        if not call.HasField("sampling"):
            raise support.unsupported(support.PARTIAL_SPLITS)
        choices = engine.validator.first_choices(call.choices)
        sequences = engine.sequences(Purpose.PREFILL, call.prompt, call.sampling, choices)
        if call.lend:
            engine.check_hand_off(sequences[0].prompt_length)
        request, _ = engine.open(call.ticket, is_prompt=True)
        if call.lend:
            request.prompt_digest = prompt_digest(sequences[0].root_key, sequences[0].tokens)
            self._sender.lend(request, call.sampling)
        for sequence in sequences:
            engine.add_choice(request, sequence, call.prompt.cache_salt).prefill(call.lend)

    async def receive(self, request: Request, source: node_pb2.Ticket) -> node_pb2.PullKvReply:
        stub = self.links.get(request.session, source.node_epoch)
        resources = self.engine.resources[request]
        try:
            return await self._fetch(request, resources.hand_off, stub, source)
        except BaseException:
            while resources.choices:
                resources.choices.popitem()[1].stop()
            raise

    def merge(self, request: Request) -> None:
        self.engine.resources[request].hand_off.state = State.MERGED

    def decode_merged(self, request: Request, call: node_pb2.RunDecoderRequest) -> None:
        """Keeps the fetched choices that the call goes on with. Any others are computed again."""
        sequences, resources, others = self._sequences(call), self.engine.resources[request], []
        staging: _Staging = resources.hand_off
        staged, prompt = staging.prompt, call.prompt
        if (
            prompt.cache_salt != staged.cache_salt
            or prompt.token_ids[: len(staged.token_ids)] != staged.token_ids
        ):
            raise other_prompt_error()
        fetched, resources.choices, resources.hand_off = resources.choices, {}, None
        is_same = len(prompt.token_ids) == len(staged.token_ids) and call.sampling == staging.sampling
        for sequence in sequences:
            number, generated = sequence.choice, sequence.tokens[sequence.prompt_length :].tolist()
            if is_same and generated == [staging.first_tokens.get(number)]:
                resources.choices[number] = fetched.pop(number)
                resources.choices[number].release_tokens()
            else:
                others.append(sequence)
        for choice in fetched.values():
            choice.stop()
        self._generate(request, others, prompt.cache_salt)

    def decode(self, call: node_pb2.RunDecoderRequest, migrated: Mapping[int, Request]) -> None:
        if migrated:
            raise support.unsupported(support.MOVING_KV)
        sequences = self._sequences(call)
        request, _ = self.engine.open(call.ticket)
        self._generate(request, sequences, call.prompt.cache_salt)

    def abort(self, request: Request, choice: int | None = None) -> None:
        if choice is None:
            self.engine.end(request)
        elif running := self.engine.resources[request].choices.get(choice):
            running.stop()

    async def lend(self, call: node_pb2.LendKvRequest) -> NoReturn:
        # LINK_FAILED makes the coordinator have another node compute the KV again.
        raise support.unsupported(support.MOVING_KV, Reason.LINK_FAILED)

    def staging_state(self, request: Request) -> State | None:
        resources = self.engine.resources.get(request)
        return resources.hand_off.state if resources and isinstance(resources.hand_off, _Staging) else None

    def block_usage(self, request: Request) -> tuple[str, int]:
        """Counts the blocks reserved for the request, because the library counts only the whole pool."""
        resources = self.engine.resources[request]
        choices = resources.choices.values()
        allocations = (resources.reservation, *(each.allocation for each in choices))
        blocks = sum(each.held_blocks for each in allocations if each)
        lent = sum(self.engine.blocks_for(each.sequence.prompt_length) for each in choices if each.state)
        if not blocks:
            return "lent" if lent else "waiting", lent
        return "staging" if resources.reservation and resources.hand_off else "running", blocks + lent

    async def preload_prefix(self, prefix: node_pb2.Prefix) -> int:
        await self._prefixes.preload(prefix)
        return 0  # the library cannot pin blocks

    def release_prefix(self, session_id: int, prefix_id: int) -> None:
        self._prefixes.release(session_id, prefix_id)

    def attach(self, call: node_pb2.AttachRequest) -> Session:
        if call.HasField("manual"):
            raise support.unsupported(support.MANUAL_CLIENTS)
        return self.engine.attach(call.owner, call.node_epoch)

    def set_role(self, role: common_pb2.Role, policy: SchedulingPolicy) -> NoReturn:
        raise support.unsupported(support.ROLE_SWITCHES)

    def manual_engine(self) -> NoReturn:
        raise support.unsupported(support.MANUAL_CLIENTS)

    def step_costs(self) -> NoReturn:
        raise support.unsupported("GetStepCosts")

    def check_progress(self, elapsed: float, limit: float) -> None:
        if self.engine.pool.is_stalled(elapsed, limit):
            self.engine.fail(
                NodeFault(f"TensorRT-LLM made no progress for over {limit:g} s (--stall-seconds)")
            )

    def _sequences(self, call: node_pb2.RunDecoderRequest) -> list[Sequence]:
        continuations = call.continuations or self.engine.validator.first_choices(1)
        return self.engine.sequences(Purpose.GENERATE, call.prompt, call.sampling, continuations)

    def _generate(self, request: Request, sequences: list[Sequence], salt: str) -> None:
        for sequence in sequences:
            self.engine.add_choice(request, sequence, salt).generate()
        self.engine.settle(request)

    async def _fetch(
        self,
        request: Request,
        staging: _Staging,
        source: backend_pb2_grpc.StateExportStub,
        lent: node_pb2.Ticket,
    ) -> node_pb2.PullKvReply:
        state = await _claim(source, lent, staging.digest)
        started_at, engine = time.monotonic(), self.engine
        staging.sampling = state.sampling
        staging.first_tokens = {each.choice: each.first_token_id for each in state.answers}
        continuations = [
            node_pb2.Continuation(choice=each.choice, token_ids=[each.first_token_id])
            for each in state.answers
        ]
        sequences = engine.sequences(Purpose.GENERATE, staging.prompt, state.sampling, continuations)
        choices = [engine.add_choice(request, each, staging.prompt.cache_salt) for each in sequences]
        for choice, given in zip(choices, state.answers, strict=True):
            choice.fetch(given.state, given.seconds_left)
        engine.admission.release(staging.allocation)  # only now, so that the choices are next in the queue
        while any(choice.fetched_bytes is None for choice in choices) or any(each.error for each in choices):
            if error := next((choice.error for choice in choices if choice.error), None):
                raise error
            request.changed.clear()
            await request.changed.wait()
        kv_bytes = sum(choice.fetched_bytes or 0 for choice in choices)
        transfer_ms = (time.monotonic() - started_at) * 1000
        # The library has checked the transfer itself, so the KV is valid even if this call fails.
        with contextlib.suppress(RelayError), relay_errors():
            confirmation = backend_pb2.ConfirmStateRequest(ticket=lent, kv_bytes=kv_bytes)
            await source.ConfirmState(confirmation, timeout=_CONFIRM_SECONDS)
        staging.state = State.STAGED
        request.changed.set()
        return node_pb2.PullKvReply(kv_bytes=kv_bytes, transport=TRANSPORT, transfer_ms=transfer_ms)


async def _claim(
    source: backend_pb2_grpc.StateExportStub, lent: node_pb2.Ticket, digest: bytes
) -> backend_pb2.HandOffState:
    try:
        with relay_errors():
            return await source.ClaimState(backend_pb2.ClaimStateRequest(ticket=lent, prompt_digest=digest))
    except RelayError as error:
        if error.reason is Reason.NOT_SERVING:
            raise RelayError(Reason.LINK_FAILED, f"the prompt node cannot be reached: {error}") from None
        raise


def trtllm_backend(
    folder: Path, engine_settings: EngineSettings, progress: Callable[[str], object] = lambda phrase: None
) -> StartBackend:
    refuse_native_flags(engine_settings)

    @contextlib.asynccontextmanager
    async def start(
        settings: HostSettings, peers: PeerAccess, role: common_pb2.Role, policy: SchedulingPolicy
    ) -> AsyncIterator[Backend]:
        """The policy is unused, because the library schedules by itself."""
        model = read_model(folder, engine_settings.dtype, engine_settings.load_format)
        limits = resolve_limits(model, engine_settings, settings)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(model.digests)  # hashes the weights while the library loads them
            library = await asyncio.to_thread(
                Library, model, limits, engine_settings, settings.role, progress
            )
            stack.push_async_callback(_shut_down, library)
            pool = PoolMonitor(library, limits.transfer_seconds)
            await pool.start()
            limits = _within_pool(limits, pool.total, engine_settings)
            layout = model.layout(limits.block_size, library.version)
            validator = RequestValidator(layout, model.vocab_size, limits.max_num_seqs)
            engine = TrtllmEngine(library, pool, limits, validator, new_epoch())
            stack.callback(engine.close)
            engine.spawn(pool.follow())
            longest = limits.max_model_len
            if role == common_pb2.ROLE_PROMPT:  # so that the router keeps longer prompts on a decode node
                longest = min(longest, limits.hand_off_tokens + 1)
            info = node_pb2.NodeInfo(
                backend=support.BACKEND,
                unsupported=support.UNSUPPORTED
                if model.reuses_blocks
                else (*support.UNSUPPORTED, support.PREFIXES),
                layout=layout,
                device=engine_settings.device,
                max_model_len=longest,
                max_num_seqs=limits.max_num_seqs,
            )
            yield TrtllmBackend(info, engine, peers, settings.lease_seconds)

    return start


def _within_pool(limits: Limits, blocks: int, settings: EngineSettings) -> Limits:
    pool_tokens = blocks * limits.block_size
    if (settings.max_model_len or 0) > pool_tokens:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the {pool_tokens} tokens that the KV "
            "pool holds. Lower it, or raise --kv-blocks or --gpu-memory-utilization."
        )
    return dataclasses.replace(limits, max_model_len=min(limits.max_model_len, pool_tokens))


async def _shut_down(library: Library) -> None:
    """There is a time limit, because the library waits for its worker process, which may have hung."""
    with contextlib.suppress(Exception):
        await asyncio.wait_for(asyncio.to_thread(library.shutdown), _SHUTDOWN_SECONDS)
