"""A scheduler and its KV cache, with no device. The router sees each replica as a node of its own."""

from __future__ import annotations

from collections.abc import Callable

from coordinator.routing.node_view import NodeView
from kvrelay.tools.plan.simulator.clock import Clock
from kvrelay.tools.plan.simulator.fast_forward import SIMULATED_TOKEN, FastForwardScheduler
from kvrelay.tools.plan.simulator.tiers import SimulatedTiers
from kvrelay_common.cost_model.model import StepLoad
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_proto.block_hash import short_key
from node_runtime.kv_cache.groups import CacheGroup
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.scheduler.batch import ScheduledBatch
from node_runtime.scheduler.output import ModelRunnerOutput
from node_runtime.scheduler.policy import SchedulingPolicy


class SimulatedReplica:
    # Call after any change that may let more work run, but never from within the scheduler. Its node sets it.
    wake: Callable[[], None]

    def __init__(self, view: NodeView, policy: SchedulingPolicy, profile: CostProfile, clock: Clock) -> None:
        self.view, self.costs = view, profile.costs
        groups = [CacheGroup(window=each.window, state_blocks=each.state_blocks) for each in view.groups]
        self.kv_cache = KVCacheManager(groups, profile.kv_blocks, profile.block_size)
        self.pool = self.kv_cache.pool
        self.scheduler = FastForwardScheduler(
            self.kv_cache,
            policy,
            profile.max_num_seqs,
            profile.step_tokens,
            clock.read,
            view.token_budget,
            profile.parallel.pipeline,
        )
        self.ports = profile.parallel.replica_ranks
        # When its ports have sent, and received, all that has been asked of them.
        self.sent_by = self.received_by = 0.0
        self.tiers: SimulatedTiers | None = None
        self._clock = clock

    @property
    def loaded_by(self) -> float:
        """When the loads from its host tier that have begun will have ended."""
        return self.tiers.loaded_by if self.tiers else 0.0

    def pull(self, source: SimulatedReplica, port_seconds: float) -> float:
        """Queues a copy at both nodes' ports, and returns when it will have ended."""
        now = self._clock.now
        source.sent_by = max(now, source.sent_by) + port_seconds / source.ports
        self.received_by = max(now, self.received_by) + port_seconds / self.ports
        return max(source.sent_by, self.received_by)

    def after_scheduling(self) -> None:
        self.scheduler.admit_staging()
        if self.tiers:
            self.tiers.start_copies(self.wake)

    def report_load(self) -> None:
        """A heartbeat."""
        pool = self.pool
        self._report_keys()
        self.view.take_heartbeat(pool.total, pool.total - pool.available, self.view.max_num_seqs)

    def load_of(self, batch: ScheduledBatch) -> tuple[StepLoad, int]:
        """The step's work, and the streams whose gap it ends. First gaps are timed elsewhere."""
        tokens, rows, context, pairs = self.costs.load(batch.plan.starts, batch.plan.counts)
        forwarded = self.scheduler.last_forwarded
        streams = forwarded.rows
        for sequence in batch.sampled_sequences:
            streams += len(sequence.tokens) + sequence.pending_tokens > sequence.prompt_length + 2
        load = StepLoad(tokens + forwarded.tokens, rows + forwarded.rows, context + forwarded.context, pairs)
        return load, streams

    def update_from_output(self, batch: ScheduledBatch) -> None:
        outcome = self.scheduler.update_from_output(
            batch, ModelRunnerOutput([SIMULATED_TOKEN] * len(batch.sampled_sequences))
        )
        self._report_keys()
        for sequence, prefill in outcome.prefills:
            sequence.request.on_prefill(self, prefill)
        for token in outcome.tokens:
            if token.position < 2 or token.finish:
                token.sequence.request.on_token(token)

    def _report_keys(self) -> None:
        keys = self.view.cached_keys
        for key, cached in self.pool.take_changes().items():
            (keys.add if cached else keys.discard)(short_key(key))
        if self.tiers:
            self.tiers.report_keys()
