"""Which LoRA adapters a node has, and what it would cost the node to run another."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

# In prompt tokens' worth of time, as a node's load is, where one more stream counts about 64. An adapter's
# requests thus stay together until their node is a few streams busier than another.
_COPY_COST = 128
_SEND_COST = 512
# Every slot is in use, so the request must wait for streams to end.
_WAIT_COST = 4096


class RoutedAdapter(NamedTuple):
    digest: str
    rank: int


@dataclass(slots=True)
class AdapterIndex:
    # Both are 0 on a node without LoRA.
    slots: int = 0
    max_rank: int = 0
    # By digest, as in the node's LoraLoad.
    in_slots: set[str] = field(default_factory=set)
    on_host: set[str] = field(default_factory=set)
    in_use: set[str] = field(default_factory=set)

    def can_run(self, adapter: RoutedAdapter | None) -> bool:
        return adapter is None or adapter.rank <= self.max_rank

    def has(self, digest: str) -> bool:
        return digest in self.in_slots or digest in self.on_host

    def cost(self, adapter: RoutedAdapter) -> int:
        if (digest := adapter.digest) in self.in_slots:
            return 0
        # One that has been asked for is on its way, unless it is queued for a slot.
        others = len(self.in_use) - (digest in self.in_use)
        paging = 0 if digest in self.in_use else _COPY_COST if digest in self.on_host else _SEND_COST
        return paging + _WAIT_COST * (others >= self.slots)

    def expect(self, adapter: RoutedAdapter | None) -> None:
        """A request has been sent there, so the rest of a burst follows it before any heartbeat."""
        if adapter:
            self.in_use.add(adapter.digest)
