"""What the autoscaler remembers of its changes. It passes from one coordinator to the next."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

_MOMENTS = ("grew_at", "shrank_at", "failed_at")


@dataclass(slots=True)
class PoolMemory:
    grew_at: float | None = None
    shrank_at: float | None = None
    reversals: int = 0  # how often in a row it had to grow soon after it had shrunk
    strain: float = 1.0  # the load a node at which it last missed a target
    failed_at: float | None = None  # when a node of it was found to have failed
    failures: int = 0  # in a row
    has_lent: bool = False  # a node that it should keep, while nothing else could decode


@dataclass(slots=True)
class Memory:
    revision: int = 0  # of two memories, the one with the higher is the later
    pools: dict[str, PoolMemory] = field(
        default_factory=lambda: {"prompt": PoolMemory(), "decode": PoolMemory()}
    )

    def on_clock(self, offset: float) -> Memory:
        """A copy for a clock that is `offset` seconds ahead."""
        pools = {name: replace(pool) for name, pool in self.pools.items()}
        for pool in pools.values():
            for name in _MOMENTS:
                if (moment := getattr(pool, name)) is not None:
                    setattr(pool, name, moment + offset)
        return Memory(self.revision, pools)
