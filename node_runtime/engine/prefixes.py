"""Preloaded prefixes: cached blocks that eviction may not take."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.core import Engine
from node_runtime.engine.overflow import overflow_error
from node_runtime.engine.sessions import Session, over_quota_error
from node_runtime.scheduler.sequence import Purpose, Sequence, State


@dataclass(eq=False, slots=True)
class _Pin:
    sequence: Sequence
    blocks: list[int] = field(default_factory=list)
    loaded: bool = False
    ended: bool = False


class PinnedPrefixes:
    def __init__(self, engine: Engine, info: node_pb2.NodeInfo) -> None:
        self._info = info
        self._engine = engine
        self._pins: dict[int, dict[int, _Pin]] = {0: {}}  # by session, then by id; 0 is the cluster

    async def preload(self, prefix: node_pb2.Prefix) -> int:
        """Returns the number of blocks pinned. The preload goes on if the caller stops waiting."""
        engine = self._engine
        session = engine.session(prefix.owner) if prefix.owner else None
        pins, quota = self._pins_of(session), session.quota if session else None
        if prefix.prefix_id in pins:
            raise RelayError(
                Reason.PREFIX_EXISTS, f"prefix {prefix.prefix_id} is loaded already. Release it first."
            )
        prompt = node_pb2.Prompt(token_ids=prefix.token_ids, cache_salt=prefix.cache_salt)
        sequence = engine.validator.sequence(Purpose.PREFILL, prompt)
        engine.capacity.check_fit([sequence], quota)
        pin, computed = _Pin(sequence), asyncio.Event()
        kv_cache = engine.kv_cache
        length = sequence.prompt_length - sequence.prompt_length % kv_cache.block_size
        if kv_cache.states:  # it is the last state that is pinned, and only whole blocks have keys
            sequence.tokens, sequence.prompt_length = sequence.tokens[:length], length
        set_aside = kv_cache.sizes.blocks_held(length) if length and not quota else 0
        if quota:
            engine.scheduler.charge(sequence, quota)
            quota.holders.append(pin)
        else:
            engine.capacity.check_can_set_aside(set_aside)

        def watch(sequence: Sequence) -> None:
            if sequence.state is State.RUNNING and sequence.computed == sequence.prompt_length:
                pin.blocks, pin.loaded = kv_cache.pin(sequence), True
                if not session:
                    self._info.prefixes.append(prefix)
                    self._tell_sessions()
            elif sequence.ended:
                engine.capacity.blocks_being_pinned -= set_aside
                if (sequence.over_quota or sequence.overflowed) and pins.get(prefix.prefix_id) is pin:
                    pins.pop(prefix.prefix_id).ended = True
                computed.set()

        pins[prefix.prefix_id], sequence.watcher = pin, watch
        engine.capacity.blocks_being_pinned += set_aside
        engine.scheduler.add(sequence)
        engine.steps.wake()
        await computed.wait()
        if sequence.over_quota:
            raise over_quota_error()
        if sequence.overflowed:
            raise overflow_error()
        if not pin.loaded:
            raise RelayError(Reason.REQUEST_CANCELLED, f"prefix {prefix.prefix_id} was released meanwhile.")
        return len(pin.blocks)

    def release(self, session_id: int, prefix_id: int) -> None:
        pin = self._pins.get(session_id, {}).pop(prefix_id, None)
        if not pin:
            raise RelayError(Reason.UNKNOWN_PREFIX, f"prefix {prefix_id} is not loaded.")
        self._unpin(pin)
        if pin.loaded and not session_id:
            del self._info.prefixes[[each.prefix_id for each in self._info.prefixes].index(prefix_id)]
            self._tell_sessions()

    def _tell_sessions(self) -> None:
        for session in self._engine.sessions:
            session.events.add_prefixes(self._info.prefixes)

    def _unpin(self, pin: _Pin) -> None:
        self._engine.scheduler.end(pin.sequence)
        self._engine.kv_cache.unpin(pin.blocks)
        pin.blocks, pin.ended = [], True
        self._engine.steps.wake()

    def _pins_of(self, session: Session | None) -> dict[int, _Pin]:
        if session is None:
            return self._pins[0]
        if session.epoch not in self._pins:
            self._pins[session.epoch] = {}
            session.on_detach.append(lambda: self._forget(session))
        return self._pins[session.epoch]

    def _forget(self, session: Session) -> None:
        for pin in self._pins.pop(session.epoch).values():
            self._unpin(pin)
