"""Decides whether NaN or infinity in a step is the fault of the request or of the device.

It is the request's once the device has computed any other finite row. If there is no other work, a probe
prompt that passed at start-up is run. If that fails too the node ends, and its requests go on elsewhere.
"""

from __future__ import annotations

import sys
from array import array
from collections.abc import Callable

from kvrelay_proto.block_hash import TOKEN_TYPECODE
from kvrelay_proto.errors import NodeFault, Reason, RelayError
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.engine.capacity import NodeCapacity
from node_runtime.engine.sessions import Request
from node_runtime.scheduler.batch import StepOutcome
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence


class OverflowCheck:
    def __init__(
        self,
        scheduler: Scheduler,
        capacity: NodeCapacity,
        probe_token: int,
        fail: Callable[[Request, RelayError], None],
    ) -> None:
        self._scheduler = scheduler
        self._capacity = capacity
        self._probe_token = probe_token
        self._fail = fail
        self._undecided: list[Sequence] = []
        self._probe: Sequence | None = None

    def observe(self, outcome: StepOutcome) -> None:
        if not (outcome.overflowed or self._undecided):
            return
        if self._probe in outcome.overflowed:
            raise NodeFault("the device computed NaN or infinity for a prompt that was sound at the start")
        self._undecided += outcome.overflowed
        probe_blocks = self._scheduler.kv_cache.sizes.blocks_for(1)
        can_probe = self._capacity.automatic_slots and self._capacity.automatic_blocks >= probe_blocks
        if outcome.has_sound_row or not can_probe:
            for sequence in self._undecided:
                if sequence.request:
                    self._fail(sequence.request, overflow_error())
                self._scheduler.end(sequence)
            if self._probe:
                self._scheduler.end(self._probe)
            self._undecided, self._probe = [], None
        elif not self._probe:
            prompt = array(TOKEN_TYPECODE, [self._probe_token])
            self._probe = Sequence(Purpose.PREFILL, prompt, 1, b"probe", -sys.maxsize, SamplingSpec(), 1)
            self._scheduler.add(self._probe)


def overflow_error() -> RelayError:
    return RelayError(
        Reason.NUMERIC_OVERFLOW,
        "these tokens make the model compute NaN or infinity, which usually means that they overflow "
        "float16. Change the prompt, or serve the model with --dtype bfloat16 or float32.",
    )
