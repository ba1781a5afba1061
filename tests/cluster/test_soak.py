import copy
import json

from kvrelay.soak import workload
from kvrelay_proto.v1 import inference_pb2
from tests.support.commands import kvrelay
from tests.support.tiny_models import tiny_model


def test_a_short_soak_passes():
    run = kvrelay(
        "soak", "--model", tiny_model(), "--device", "cpu", "--requests", 400, "--faults", 4, "--json"
    )
    assert run.returncode == 0, run.stdout + run.stderr
    tally = json.loads(run.stdout)
    assert tally["faults"] == {"kill": 1, "freeze": 1, "drain": 1, "restart": 1}
    assert tally["finished"] + tally["cancelled"] == 400 and tally["cancelled"] > 0
    assert [tally[count] for count in ("wrong", "lost", "hung", "blocks_leaked")] == [0, 0, 0, 0]


async def test_the_soak_notices_a_changed_lost_or_repeated_token(lab):
    await lab.pair()
    request, right = (
        inference_pb2.GenerateRequest(prompt="the", sampling={"max_tokens": 8, "seed": 1}),
        workload.Received(),
    )
    await workload.stream(lab.inference, request, right)
    assert workload.agrees(right, right)
    tokens = list(right.choices[0].token_ids)
    for damaged in ([*tokens[:3], 77, *tokens[4:]], tokens[:-1], [tokens[0], *tokens]):
        wrong = copy.deepcopy(right)
        wrong.choices[0].token_ids[:] = damaged
        assert not workload.agrees(wrong, right)
        assert not await workload.parted_at_a_near_tie(lab.inference, request, wrong, right)
