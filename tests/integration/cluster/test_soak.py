import copy
import json

from kvrelay.tools.loadgen.grpc_client import connect_grpc
from kvrelay.tools.soak import workload
from kvrelay.tools.soak.fleet import NODE_FAULTS
from kvrelay.tools.soak.load_faults import LOAD_FAULTS
from kvrelay.tools.soak.proxy import LOSSES
from kvrelay_proto.v1 import inference_pb2
from tests.support.commands import kvrelay

FAILURES = (
    *("wrong", "lost", "hung", "blocks_leaked", "slots_leaked", "orphans"),
    *("unexpected_exits", "false_deaths", "faults_missed"),
)


def test_a_short_soak_with_every_kind_of_fault_passes():
    run = kvrelay("soak", "--tiny", "--device", "cpu", "--requests", 400, "--faults", 10, "--json")
    assert run.returncode == 0, run.stdout + run.stderr
    counters = json.loads(run.stdout)
    assert counters["faults"] == dict.fromkeys(NODE_FAULTS + LOAD_FAULTS, 1)
    assert counters["finished"] + counters["cancelled"] == 400 and counters["cancelled"] > 0
    assert {failure: counters[failure] for failure in FAILURES} == dict.fromkeys(FAILURES, 0)
    effects = counters["effects"]
    assert all(effects[f"calls_{way}"] for way in LOSSES)
    assert effects["burst_answered"] >= 3072 and effects["burst_refused"] and effects["abandoned"] >= 2048
    assert (effects["overflows_failed_alone"], effects["slow_grammars_ended"]) == (4, 1)
    assert effects["host_hits"] and effects["disk_hits"] and effects["files_damaged"]
    assert effects["large_n_answers"] == 3 * 64


def test_the_tiny_model_cannot_be_combined_with_another():
    run = kvrelay("soak", "--tiny", "--model", "other")
    assert run.returncode == 1 and "--tiny brings its own model" in run.stderr


async def test_the_soak_notices_a_changed_lost_or_repeated_token(tiny_cluster):
    request = inference_pb2.GenerateRequest(prompt="the", sampling={"max_tokens": 8, "seed": 1})
    right = workload.Received()
    async with connect_grpc(tiny_cluster.grpc_address) as client:
        await workload.stream(client, request, right)
        assert workload.agrees(right, right)
        tokens = list(right.choices[0].token_ids)
        for damaged in ([*tokens[:3], 77, *tokens[4:]], tokens[:-1], [tokens[0], *tokens]):
            wrong = copy.deepcopy(right)
            wrong.choices[0].token_ids[:] = damaged
            assert not workload.agrees(wrong, right)
            assert not await workload.diverged_at_near_tie(client, request, wrong, right)
