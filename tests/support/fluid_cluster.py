"""A cluster as a few numbers, which obeys a policy on a virtual clock. Demand is in nodes' worth of work."""

from collections import Counter

from coordinator.autoscaler.policy import Pool, ScalingPolicy, Snapshot
from coordinator.autoscaler.rules import OTHER_POOL, Rules
from coordinator.observability.load import Load, Traffic
from kvrelay_common.settings.cluster import ClusterSettings

SLOTS = 8


def rules(**settings):
    settings = {"split": "always", "max_prompt_nodes": 8, "max_decode_nodes": 8, **settings}
    return Rules.of(ClusterSettings(**settings))


class FluidCluster:
    def __init__(self, prompt, decode, devices=99, *, knee=0.9, start_seconds=20, **settings):
        """A pool misses its target from a load of `knee` a node on."""
        self.ready, self.devices, self.knee = {"prompt": prompt, "decode": decode}, devices, knee
        self.start_seconds, self.now = start_seconds, 0
        self.launcher, self.waits_for_room, self.turns, self.broken = True, False, True, False
        self.starting = {"prompt": [], "decode": []}  # when each is ready, or None while it is pending
        self.failed = Counter()
        self.rules = rules(**settings)
        self.policy = ScalingPolicy(self.rules)
        self.changes, self.holds = [], []

    @property
    def sizes(self):
        return tuple(self.ready[pool] + len(self.starting[pool]) for pool in ("prompt", "decode"))

    @property
    def moves(self):
        return [(decision.action, decision.pool) for _, decision in self.changes]

    @property
    def has_room(self):
        placed = sum(at is not None for starts in self.starting.values() for at in starts)
        return sum(self.ready.values()) + placed < self.devices

    def run(self, seconds, demand):
        """`demand` is a pair, or gives one for a time."""
        for _ in range(seconds):
            self.now += 1
            self._start_nodes()
            snapshot = self._reading(*(demand(self.now) if callable(demand) else demand))
            if decision := self.policy.decide(snapshot, self.now):
                self._obey(decision)
        return self

    def _start_nodes(self):
        for pool, starts in self.starting.items():
            while None in starts and self.has_room:
                starts[starts.index(None)] = self.now + self.start_seconds
            for at in [at for at in starts if at is not None and at <= self.now]:
                starts.remove(at)
                (self.failed if self.broken else self.ready)[pool] += 1

    def _reading(self, prompt, decode):
        prompt_nodes, decode_nodes = self.ready.values()
        slow_prompts, slow_streams = prompt > self.knee * prompt_nodes, decode > self.knee * decode_nodes
        backlog = 3 * prompt + 2 * prompt_nodes if slow_prompts else prompt
        traffic = Traffic(
            first_tokens=100,
            late_first_tokens=50 * slow_prompts,
            gaps=1000,
            late_gaps=500 * slow_streams,
            on_prompt_nodes=backlog if prompt_nodes else 0,
            prefilling_locally=0 if prompt_nodes else backlog,
            busy_prompt_nodes=min(prompt, prompt_nodes),
            streams=SLOTS * decode,
        )
        pools = {
            pool: Pool(
                ready=ready,
                starting=len(self.starting[pool]),
                pending=self.starting[pool].count(None),
                failed=self.failed[pool],
                switchable=ready * self.turns,
                removable=self.launcher * (ready + len(self.starting[pool]) - (pool == "decode")),
                has_room=self.launcher and self.has_room,
            )
            for pool, ready in self.ready.items()
        }
        local = 0 if prompt_nodes else min(prompt, decode_nodes)
        return Snapshot(
            Load(traffic, dict(self.ready), decode, local, True),
            pools,
            has_launcher=self.launcher,
            launcher_waits_for_room=self.waits_for_room,
        )

    def _obey(self, decision):
        pool, before = decision.pool, self.sizes
        if decision.action == "hold":
            self.holds.append(decision.obstacle)
            return
        assert decision.nodes > 0 and decision.reason
        assert self.launcher or decision.action == "switch"
        self.policy.note(decision, self.now)
        self.changes.append((self.now, decision))
        for _ in range(decision.nodes):
            if decision.action == "switch":
                assert self.turns
                self.ready[OTHER_POOL[pool]] -= 1
                self.ready[pool] += 1
            elif decision.action == "add":
                self.failed[pool] = 0
                if self.has_room or (self.waits_for_room and None not in self.starting[pool]):
                    self.starting[pool].append(self.now + self.start_seconds if self.has_room else None)
            elif self.starting[pool]:
                self.starting[pool].pop()
            else:
                self.ready[pool] -= 1
        assert self.ready["decode"] >= 1 and self.ready["prompt"] >= 0
        for bounds, was, size in zip(self.rules.bounds.values(), before, self.sizes, strict=True):
            assert min(was, bounds.kept) <= size <= max(was, bounds.ceiling)
