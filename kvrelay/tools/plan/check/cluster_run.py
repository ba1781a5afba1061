"""Starts a real cluster, profiles it if need be, and measures a check's loads on it."""

from __future__ import annotations

import numpy as np

from kvrelay.tools.calibration.measuring import measure_profile
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.timing import percentiles_ms, require_success
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.check.comparison import exact_setup
from kvrelay.tools.plan.check.loads import check_loads
from kvrelay.tools.plan.check.measurements import MeasuredLoad, Measurements
from kvrelay.tools.plan.setup import PoolSizes
from kvrelay_common.cost_model.link_meter import LinkMeter
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_common.credentials import PeerAccess

_RESIZE_SECONDS = 600


async def measure_cluster(
    harness: Harness, profile: CostProfile | None, seconds: float | None
) -> Measurements:
    settings = harness.settings
    async with harness.cluster() as (client, _, _):
        roles = [node.role for node in await client.nodes()]
        pools = PoolSizes.of(len(roles), roles.count("prompt"), settings.split)
        if not profile:
            # The node that is left keeps its share of the machine, which a cluster of one would not.
            await client.scale(0, 1, _RESIZE_SECONDS)
            peers = PeerAccess(settings.cluster_token, settings.tls_dir)
            profile = (
                await measure_profile(client, settings.model, peers, announce=harness.announce)
            ).profile
            await client.scale(pools.prompt_nodes, pools.decode_nodes, _RESIZE_SECONDS)
        first = await client.send(client.request(min(512, profile.max_model_len // 2), 4))
        link = LinkMeter.for_transport(first.route.transport).cost
        targets, loads = Targets(settings.ttft_slo_ms, settings.itl_slo_ms), []
        for name, workload in list(check_loads(exact_setup(profile, targets, link), pools, seconds)):
            harness.announce(name, len(workload.requests))
            loads.append(await _measure(client, name, workload))
    return Measurements(profile=profile, layout=pools, targets=targets, link=link, loads=loads)


async def _measure(client: GrpcClient, name: str, workload: Workload) -> MeasuredLoad:
    timings = (await client.run(workload)).timings
    require_success(timings)
    seconds = max(each.arrivals[-1] for each in timings) - min(each.sent_at for each in timings)
    gaps = [np.diff(each.arrivals) for each in timings]
    return MeasuredLoad(
        name=name,
        concurrency=workload.concurrency,
        tokens_per_s=sum(len(each.arrivals) for each in timings) / seconds,
        latencies_ms={
            "first_token_ms": percentiles_ms([each.first_token_seconds for each in timings]),
            "mean_inter_token_ms": percentiles_ms([each.mean() for each in gaps]),
            "inter_token_ms": percentiles_ms(np.concatenate(gaps)),
        },
        requests=workload.requests,
    )
