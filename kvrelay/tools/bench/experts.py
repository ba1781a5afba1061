"""A mixture of experts decoding a batch, against the time that the bytes of the experts it used take."""

from __future__ import annotations

from kvrelay.tools.bench import engine
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError

BATCH = 32


async def run(harness: Harness, sizes: engine.Sizes, on_gpu: bool) -> list[Figure]:
    if harness.settings.tensor_parallel_size > 1:
        raise BenchError("the experts suite measures one device. Leave out --tensor-parallel-size.")
    card, floors = engine.measure_floors(harness, [sizes.decoding(BATCH)], on_gpu)
    floor = floors.get(sizes.decoding(BATCH))
    if not (floor and floor.expert_bytes):
        raise BenchError("the experts suite needs a fused mixture of experts, such as qwen3-30b-a3b.")
    # Room for more streams would only add graphs to capture.
    async with engine.for_decoding(harness).with_defaults(max_num_seqs=BATCH).one_node() as (client, _, _):
        harness.announce("decoding", BATCH)
        found = await figures(client, sizes, floor)
    for figure in found if card else ():
        figure.details["card"] = card
    return found


async def figures(client: GrpcClient, sizes: engine.Sizes, floor: engine.Floor) -> list[Figure]:
    decoded = await engine.decode_batch(client, sizes, floor, BATCH)
    (node,), experts = await client.nodes(), decoded.details["experts_a_layer"]
    step_bytes = {
        "expert_bytes": round(experts * floor.expert_bytes),
        "other_weight_bytes": floor.weight_bytes,
        "kv_bytes": floor.cache_bytes,
    }
    details = {
        "experts_a_layer": experts,
        "copy_gb_per_s": floor.bytes_a_second / 1e9,
        "weights": node.memory.weights,
        "loading_peak": node.memory.loading_peak,
    }
    floors = {
        "experts": (f"the {experts:.1f} experts used a layer", step_bytes["expert_bytes"]),
        "experts_whole_step": ("those, the other weights and KV", sum(step_bytes.values())),
    }
    return [
        Figure(
            name,
            f"{decoded.description}, against {what}",
            decoded.value,
            "tokens/s",
            BATCH * floor.bytes_a_second / read,
            details | step_bytes,
        )
        for name, (what, read) in floors.items()
    ]
