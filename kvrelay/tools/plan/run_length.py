"""How long a run must be, so that it passes only at a rate that the cluster can keep up.

A cluster starts with room for many streams, and its queue may grow by the first-token target unnoticed.
"""

from __future__ import annotations

import math

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.estimate import LoadEstimate
from kvrelay.tools.plan.simulator.traffic import Loop, Replay, Traffic

_MOST_REQUESTS = 500_000
# These are multiples of the time that a stream lasts.
_STREAMS_TO_FILL, _STREAMS_A_RUN, _STREAMS_A_REPLAY = 2, 3, 20
_TARGETS_A_RUN = 10
# Users buy hardware by a sizing, so it gets longer runs than a comparison of goodputs does.
_TARGETS_A_SIZING = 20


def lead_in_seconds(estimate: LoadEstimate) -> float:
    return _STREAMS_TO_FILL * estimate.stream_seconds


def judged_seconds(estimate: LoadEstimate, targets: Targets) -> float:
    return max(_STREAMS_A_RUN * estimate.stream_seconds, _TARGETS_A_RUN * targets.first_token_ms / 1000)


def longest_first_token_ms(run_seconds: float) -> float:
    """The loosest target that a run of this length can judge."""
    return 1000 * run_seconds / _TARGETS_A_RUN


def lasting_traffic(workload: Workload, estimate: LoadEstimate, targets: Targets) -> Traffic:
    """The workload once if it is long enough, or else repeatedly."""
    rate, count = workload.rate, len(workload.requests)
    queueing = _TARGETS_A_SIZING * targets.first_token_ms / 1000
    if not rate or workload.seconds >= max(queueing, _STREAMS_A_REPLAY * estimate.stream_seconds):
        return Replay(workload)
    judged = min(rate * max(queueing, judged_seconds(estimate, targets)), _MOST_REQUESTS)
    lead_in = min(rate * lead_in_seconds(estimate), _MOST_REQUESTS)
    return Loop(workload, rate, round(lead_in), count * math.ceil(judged / count))
