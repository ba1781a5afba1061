"""Reads the monitor, the roster and the launcher's list into the autoscaler's numbers."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from coordinator.autoscaling.reading import Pool, Reading, Traffic
from coordinator.autoscaling.room import Room
from coordinator.autoscaling.rules import OTHER_POOL, Rules
from coordinator.dispatch.router import SHORT_PROMPT_TOKENS
from coordinator.monitoring.histogram import Scale
from coordinator.monitoring.history import SAMPLE_SECONDS, Sample
from coordinator.monitoring.monitor import Monitor
from coordinator.monitoring.tallies import POOLS, pool_of
from coordinator.pools.member import Member
from coordinator.pools.provisioner import Provisioner, WantedNode
from kvrelay_proto.v1.common_pb2 import ROLE_DECODE, ROLE_PROMPT

_MOST_SAMPLES = 3
_FIXED_ROLE = "role switches"  # as a back end lists it among what it does not support


class Survey:
    def __init__(self, monitor: Monitor, provisioner: Provisioner | None, rules: Rules) -> None:
        self.room = Room(provisioner, rules.after_seconds / 2)
        self._monitor = monitor
        self._roster = monitor.roster
        self._provisioner = provisioner
        self._rules = rules
        # Well under the time that a miss must last, or one bad second would count for all of it.
        self._samples = max(1, min(_MOST_SAMPLES, int(rules.after_seconds / SAMPLE_SECONDS / 2)))

    def traffic(self) -> Traffic:
        """This coordinator's own."""
        recent, scales = self._monitor.history.last(self._samples), self._monitor.scales
        due = time.monotonic() - self._rules.ttft_slo_ms / 1000
        overdue = sum(
            not each.generated_tokens and each.origin.arrived_at < due
            for each in self._monitor.timelines.live
        )
        decoders = self._roster.ready(ROLE_DECODE)
        requests = sum(len(each.tenants) for each in decoders)
        answers_each = sum(each.view.streams for each in decoders) / max(1, requests)
        return Traffic(
            prompts_done=sum(recent.first_tokens),
            first_tokens=sum(recent.first_tokens) + overdue,
            late_first_tokens=_late(recent.first_tokens, scales.first_token) + overdue,
            gaps=sum(recent.token_gaps),
            late_gaps=_late(recent.token_gaps, scales.token_gap),
            preparing=recent.rate("coordinator", "prepare"),
            unplaced=recent.rate("coordinator", "queue"),
            awaiting_room=recent.rate("decode", "queue"),
            on_prompt_nodes=recent.rate("prompt", "queue", "prefill"),
            in_transfer=recent.rate("decode", "transfer"),
            prefilling_locally=recent.rate("decode", "prefill"),
            streams=recent.rate("decode", "decode") * max(1.0, answers_each),
            busy_prompt_nodes=recent.rate("prompt", "busy"),
        )

    def reading(self, traffic: Traffic, wanted: Sequence[WantedNode]) -> Reading:
        """`traffic` is that of all coordinators."""
        launcher, recent = self._provisioner, self._monitor.history.last(self._samples)
        self.room.follow([*self._roster.members, *(each.id for each in wanted)])
        pools = {name: self._pool(name, wanted) for name in POOLS}
        decoders = self._roster.ready(ROLE_DECODE)
        measured = [each.view.pace for each in decoders if each.view.is_measured]
        local_tokens = recent.rate("decode", "prefill_tokens") * recent.seconds
        return Reading(
            traffic,
            pools,
            stream_load=_stream_load(decoders, traffic.streams, self._rules.itl_slo_ms / 1000),
            local_prefill_load=_local_prefill_load(decoders, traffic, recent),
            local_prompts_are_long=local_tokens > SHORT_PROMPT_TOKENS * max(1, traffic.prompts_done),
            unused_prompt_nodes=self._unused_prompt_nodes(),
            one_stream_is_too_slow=bool(measured)
            and all(pace.costs.step_seconds(1, 1, 0) * 1000 > self._rules.itl_slo_ms for pace in measured),
            has_launcher=launcher is not None,
            launcher_waits_for_room=getattr(launcher, "waits_for_room", False),
        )

    def turnable(self, pool: str, wanted: Sequence[WantedNode]) -> list[Member]:
        """Its nodes that could join the other pool, the least busy first."""
        other, members = OTHER_POOL[pool], self._roster.members.values()
        suits: Mapping[str, tuple[str, ...]] = {each.id: each.suits for each in wanted}
        widths = {len(each.info.ranks) or 1 for each in members if pool_of(each) == other}

        def fits(member: Member) -> bool:
            if member.id in suits:
                return other in suits[member.id]
            return not widths or (len(member.info.ranks) or 1) in widths

        able = [
            each
            for each in members
            if each.ready and pool_of(each) == pool and fits(each)
            if _FIXED_ROLE not in each.info.unsupported and not each.load.manual_blocks
        ]
        return sorted(able, key=lambda each: each.load.running + each.load.waiting)

    def _unused_prompt_nodes(self) -> int:
        recent = list(self._monitor.traffic)[-self._samples :]
        return sum(
            not (node.load.running or node.load.waiting or any(each.tokens[node.id] for each in recent))
            for node in self._roster.ready(ROLE_PROMPT)
        )

    def _pool(self, name: str, wanted: Sequence[WantedNode]) -> Pool:
        members, kept = (
            self._roster.members,
            [each for each in wanted if each.role == name and not each.failed],
        )
        own = [each for each in members.values() if pool_of(each) == name]
        ready, draining = sum(each.ready for each in own), sum(each.draining.is_set() for each in own)
        absent = [each for each in kept if each.id not in members]
        return Pool(
            ready=ready,
            starting=max(0, len(own) - ready - draining) + len(absent),
            pending=sum(each.pending for each in absent),
            draining=draining,
            failed=sum(each.failed and each.role == name for each in wanted),
            turnable=len(self.turnable(name, wanted)),
            removable=max(0, len(kept) - (name == "decode")),
            has_room=self.room.is_likely(name),
        )


def _late(counts: Sequence[int], scale: Scale) -> int:
    return sum(counts[bisect_left(scale.edges, scale.target or 0.0) + 1 :])


def _stream_load(decoders: Sequence[Member], streams: float, target_seconds: float) -> float:
    """The streams' share of each node's batch, KV or time between tokens, whichever is fullest, summed."""
    if not decoders or not streams:
        return 0.0
    # The other sequences hold their blocks for a prefill.
    own_share = min(1.0, streams / max(1, sum(each.load.running for each in decoders)))
    rows, load = streams / len(decoders), 0.0
    for view in (each.view for each in decoders):
        blocks = view.blocks_in_use * own_share
        shares = [rows / max(1, view.max_num_seqs), blocks / max(1, view.unpinned_blocks)]
        if view.is_measured and rows > 1:
            costs, batch = view.pace.costs, min(round(rows), view.max_num_seqs)
            alone, step = (
                costs.step_seconds(1, 1, 0),
                costs.step_seconds(batch, batch, blocks * view.block_size),
            )
            shares.append((step - alone) / max(target_seconds - alone, alone))
        load += max(shares)
    return load


def _local_prefill_load(decoders: Sequence[Member], traffic: Traffic, recent: Sample) -> float:
    load = min(traffic.prefilling_locally, len(decoders))
    if decoders and all(each.view.is_measured for each in decoders):
        token_seconds = max(each.view.pace.costs.token_seconds for each in decoders)
        return min(load, recent.rate("decode", "prefill_tokens") * token_seconds)
    return load
