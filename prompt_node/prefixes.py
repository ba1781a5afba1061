"""Preloaded prefixes: cached blocks that eviction may not take."""

from __future__ import annotations

import asyncio
import itertools
from dataclasses import dataclass, field

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.node import Node
from node_runtime.scheduling.sequence import Purpose, Sequence, State


@dataclass(slots=True)
class _Preload:
    sequence: Sequence
    blocks: list[int] | None = None  # once they are pinned
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class PinnedPrefixes:
    def __init__(self, node: Node) -> None:
        self._info = node.info
        self._engine = node.engine
        self._preloads: dict[int, _Preload] = {}

    async def preload(self, prefix: node_pb2.Prefix) -> int:
        """Returns the number of blocks pinned. The preload goes on if the caller stops waiting."""
        if prefix.prefix_id in self._preloads:
            raise RelayError(
                Reason.PREFIX_EXISTS, f"prefix {prefix.prefix_id} is loaded already. Release it first."
            )
        engine = self._engine
        prompt = node_pb2.Prompt(token_ids=prefix.token_ids, cache_salt=prefix.cache_salt)
        sequence = engine.intake.sequence(Purpose.PREFILL, prompt)
        engine.check_fit([sequence])
        wanted = sequence.prompt_length // engine.pool.block_size
        self._check_room(wanted)
        preload = self._preloads[prefix.prefix_id] = _Preload(sequence)

        def watch(sequence: Sequence) -> None:
            if sequence.state is State.RUNNING and sequence.computed == sequence.prompt_length:
                preload.blocks = engine.scheduler.pin(sequence)
                self._info.prefixes.append(prefix)
            elif sequence.state is State.ENDED:
                engine.blocks_being_pinned -= wanted
                preload.ended.set()

        sequence.watcher = watch
        engine.blocks_being_pinned += wanted
        engine.scheduler.add(sequence)
        engine.steps.wake()
        await preload.ended.wait()
        if preload.blocks is None:
            raise RelayError(Reason.REQUEST_CANCELLED, f"prefix {prefix.prefix_id} was released meanwhile.")
        return len(preload.blocks)

    def release(self, prefix_id: int) -> None:
        preload = self._preloads.pop(prefix_id, None)
        if not preload:
            raise RelayError(Reason.UNKNOWN_PREFIX, f"prefix {prefix_id} is not loaded.")
        self._engine.scheduler.end(preload.sequence)
        if preload.blocks is not None:
            self._engine.pool.unpin(preload.blocks)
            del self._info.prefixes[[each.prefix_id for each in self._info.prefixes].index(prefix_id)]
        self._engine.steps.wake()

    def _check_room(self, wanted: int) -> None:
        """Whatever has been accepted must still fit alone beside the pins, or it would wait for ever."""
        pool, scheduler = self._engine.pool, self._engine.scheduler
        left = self._engine.unpinned_blocks - wanted
        if left < pool.total / 2:
            raise RelayError(
                Reason.NO_FREE_BLOCKS,
                f"prefixes may pin half of the {pool.total} KV blocks, and this one would make "
                f"{pool.total - left}. Release another, or raise --kv-blocks.",
            )
        live = itertools.chain(scheduler.waiting, scheduler.running, scheduler.staging)
        if any(pool.blocks_for(sequence.final_length) > left for sequence in live):
            raise RelayError(
                Reason.NO_FREE_BLOCKS, "a live request may need those blocks. Try again when it has ended."
            )
