"""The .proto files are all that a client needs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import kvrelay_proto.v1
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import common_pb2, inference_pb2
from tests.support.clusters import TINY_BLOCK_BYTES
from tests.support.reference import greedy_tokens

PROTO_FILES = sorted(Path(kvrelay_proto.v1.__file__).parent.glob("*.proto"))


def services_at(address):
    with grpc.insecure_channel(address) as channel:
        return set(ProtoReflectionDescriptorDatabase(channel).get_services())


def test_a_client_that_knows_only_reflection_generates(tiny_cluster):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(tiny_cluster.channel))
    method = pool.FindServiceByName("kvrelay.v1.Inference").methods_by_name["Generate"]
    request_type, reply_type = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    call = tiny_cluster.channel.unary_stream(
        "/kvrelay.v1.Inference/Generate", request_type.SerializeToString, reply_type.FromString
    )
    fields = {"prompt_token_ids": [9, 8, 7], "sampling": {"max_tokens": 5, "temperature": 0}}
    replies = list(call(json_format.Parse(json.dumps(fields), request_type())))
    assert [token for reply in replies for token in reply.token_ids] == greedy_tokens(
        tiny_cluster.folder, [9, 8, 7], 5
    )
    assert replies[-1].route.kv_bytes == TINY_BLOCK_BYTES


def test_coordinators_and_nodes_list_their_services(tiny_cluster):
    standard = {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}
    node = tiny_cluster.nodes()["decode-0"]
    for address, names in (
        (
            tiny_cluster.grpc_address,
            ("Inference", "Admin", "Access", "Lora", "Membership", "Profiling", "Requests"),
        ),
        (
            f"{node['host']}:{node['port']}",
            ("Node", "KvExport", "PrefixFetch", "NodeProfiling", "NodeHolders", "NodeBoard"),
        ),
    ):
        assert services_at(address) == standard | {f"kvrelay.v1.{name}" for name in names}


def test_zero_differs_from_unset(tiny_cluster):
    def sample(**sampling):
        request = inference_pb2.GenerateRequest(
            prompt="zero", sampling={"max_tokens": 12, "ignore_eos": True, **sampling}
        )
        return tuple(tiny_cluster.inference.GenerateUnary(request).choices[0].token_ids)

    greedy, seeded, unset = (
        {sample(**each) for _ in range(3)} for each in ({"temperature": 0}, {"seed": 0}, {})
    )
    assert (len(greedy), len(seeded), len(unset)) == (1, 1, 3)
    assert greedy != seeded


@pytest.mark.parametrize("path", PROTO_FILES, ids=lambda path: path.name)
def test_each_file_is_versioned_and_each_call_has_a_comment(path):
    source = path.read_text()
    assert "package kvrelay.v1;" in source and "option go_package" in source
    assert len(re.findall(r"^ *//.*\n *rpc ", source, re.MULTILINE)) == len(
        re.findall(r"^ *rpc ", source, re.MULTILINE)
    )


def test_each_reason_is_sent_under_the_code_that_its_comment_gives():
    source = (PROTO_FILES[0].parent / "common.proto").read_text()
    documented = {
        name: code for code, name in re.findall(r"// ([A-Z_]+): .*\n(?: *//.*\n)* *([A-Z_]+) =", source)
    }
    assert documented == {reason.name: reason.grpc_code.name for reason in Reason}
    assert dict(common_pb2.Reason.items()) == {reason.name: reason.number for reason in Reason}


def test_the_light_parts_load_neither_torch_nor_transformers():
    modules = "kvrelay.cli.main, kvrelay.launch.placement, node_runtime.scheduler.scheduler"
    check = f"import sys, {modules}; print(sorted({{'torch', 'transformers', 'triton'}} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )
