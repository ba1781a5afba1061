"""What crosses between the coordinator and its API servers arrives as it was sent."""

from pathlib import Path

import pytest

from coordinator.access import ACCESS
from coordinator.api_servers.codec import Assignment, decode, encode
from coordinator.job import AbortChoice, AbortJob, Job, JobEnd, Origin, PromptResult
from coordinator.live_requests import Opened, Opening
from kvrelay_common.settings.cluster import ServeSettings, read_settings
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, inference_pb2, lora_pb2, node_pb2

ORIGIN = Origin(2**41, "half a pair: \ud83d", "00-trace", 1.5, "search")


@pytest.mark.parametrize(
    "value",
    [
        Job(1, ORIGIN, 0, node_pb2.Prompt(token_ids=[3]), node_pb2.SamplingSpec(seed=7), 2, True, {1: [4]}),
        AbortJob(1, "cancelled"),
        AbortChoice(1, 0, 5),
        Opening(ORIGIN, "caller", False, 2, -3),
        (Opened("id", [2**64 - 1]), 4096),
        PromptResult(1, 16, [common_pb2.TokenLogprob(token_id=3, logprob=-1)]),
        JobEnd(1, inference_pb2.Route(attempts=2)),
        {"sql": lora_pb2.Adapter(name="sql")},
        node_pb2.Prefix(),
        {"headers": [(b"host", b"\xff")], "client": ("127.0.0.1", 1), "body": b""},
    ],
)
def test_a_message_keeps_its_types_and_values(value):
    arrived = decode(encode(value))
    assert arrived == value and repr(arrived) == repr(value)


def test_an_error_keeps_its_reason_field_and_delay():
    error = RelayError(Reason.RATE_LIMITED, "too many.", "prompt", 3)
    assert vars(decode(encode(error))) == vars(error)


def test_settings_keep_their_secrets_and_teams():
    teams = {"version": 1, "teams": {"search": {"keys": ["sha256:" + "0" * 64], "weight": 3}}}
    values = {"api_key": ["a", "b"], "admin_key": "c", "tenants": teams, "port_range": "20000-20099"}
    sent = Assignment(Path("model"), ServeSettings(**values, deployment="other"), 0, 1, 3, 4, 50051)
    topic, arrived = decode(encode([ACCESS, sent]))
    assert topic == ACCESS and arrived == sent._replace(settings=read_settings(**values))


def test_no_other_type_is_sent():
    with pytest.raises(TypeError, match="cannot be sent"):
        encode(print)
