"""Starts a real cluster, profiles it if need be, and measures a check's loads on it."""

from __future__ import annotations

import asyncio
import time

from kvrelay.tools.calibration.measuring import measure_profile
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.plan.check.comparison import exact_setup
from kvrelay.tools.plan.check.loads import check_loads
from kvrelay.tools.plan.check.measurements import Measurements
from kvrelay.tools.plan.check.real_run import measure
from kvrelay.tools.plan.setup import Layout
from kvrelay_common.cost_model.link_meter import LinkMeter
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_common.credentials import PeerAccess

_RESIZE_SECONDS = 600


async def measure_cluster(stage: Harness, profile: CostProfile | None, seconds: float | None) -> Measurements:
    settings = stage.settings
    async with stage.cluster() as (client, _, _):
        roles = [node.role for node in await client.status()]
        layout = Layout.of(len(roles), roles.count("prompt"), settings.split)
        if not profile:
            # The node that is left keeps its share of the machine, which a cluster of one would not.
            await _resize(client, 0, 1)
            peers = PeerAccess(settings.cluster_token, settings.tls_dir)
            profile = (await measure_profile(client, settings.model, peers, announce=stage.announce)).profile
            await _resize(client, layout.prompt_nodes, layout.decode_nodes)
        first = await client.time(client.request(min(512, profile.max_model_len // 2), 4))
        link = LinkMeter.for_transport(first.route.transport).cost
        targets, loads = Targets(settings.ttft_slo_ms, settings.itl_slo_ms), []
        for name, workload in list(check_loads(exact_setup(profile, targets, link), layout, seconds)):
            stage.announce(name, len(workload.requests))
            loads.append(await measure(client, name, workload))
    return Measurements(profile=profile, layout=layout, targets=targets, link=link, loads=loads)


async def _resize(client: GrpcClient, prompt: int, decode: int) -> None:
    await client.scale(prompt, decode)
    wanted = [("decode", "ready")] * decode + [("prompt", "ready")] * prompt
    deadline = time.monotonic() + _RESIZE_SECONDS
    while sorted((n.role, n.state) for n in await client.status() if n.state != "dead") != wanted:
        if time.monotonic() > deadline:
            raise BenchError(f"the pools did not reach {prompt} + {decode} nodes. Give --profile.")
        await asyncio.sleep(0.2)
