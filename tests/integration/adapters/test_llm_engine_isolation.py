"""Hosted nodes: the ports that they open, who may call them, and one request's overflow beside others."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from transformers import AutoTokenizer

from kvrelay.adapters.llm_engine import INVALID_ID, LLMEngine, LLMException, LLMStatusCode
from kvrelay_common.model_files import resolve_model
from kvrelay_common.rpc import join_address, open_blocking_channel
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc
from tests.integration.adapters.llm_engines import SUCCESS, Answers, Pair, fails
from tests.integration.adapters.ports import free_ports
from tests.integration.adapters.test_llm_engine_hosted import HOSTED, process_at
from tests.support.clusters import SMOLLM
from tests.support.overflowing_model import OUTLIER, overflowing_model
from tests.support.reference import greedy_tokens


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    """The prompt engine's listening port lies inside its range."""
    folder, ports = overflowing_model(tmp_path_factory.mktemp("engine") / "model"), free_ports(4)
    listen = {"listen_ip_info": [{"ip": "127.0.0.1", "port": ports[0]}]}
    sides = (
        {"llm.Role": "Prompt", "llm.ClusterInfo": listen, "kvrelay.PortRange": f"{ports[0]}-{ports[1]}"},
        {"llm.Role": "Decoder", "kvrelay.PortRange": f"{ports[2]}-{ports[3]}"},
    )

    def start(engine, options):
        engine.LLMEngineInitialize([folder], HOSTED | options | {"kvrelay.KvTransport": "tcp"})

    with LLMEngine(1) as prompter, LLMEngine(2) as decoder, ThreadPoolExecutor(2) as threads:
        list(threads.map(start, (prompter, decoder), sides))
        yield Pair(prompter, decoder), folder, ports


def test_every_port_is_in_the_range(hosted):
    pair, _, ports = hosted
    for engine, expected in ((pair.prompter, ports[:2]), (pair.decoder, ports[2:])):
        sockets = process_at(engine.listen_ip_infos[0]).net_connections()
        assert {each.laddr.port for each in sockets if each.status == "LISTEN"} == set(expected)


def test_a_caller_without_the_users_token_is_refused(hosted):
    with (
        open_blocking_channel(join_address(*hosted[0].prompter.listen_ip_infos[0])) as channel,
        pytest.raises(grpc.RpcError) as raised,
    ):
        node_pb2_grpc.NodeStub(channel).FindPrompt(node_pb2.FindPromptRequest(cluster_id=1, request_id=1))
    assert raised.value.code() is grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kvrelay.PortRange": "9-1"}, "kvrelay.PortRange.*FIRST-LAST"),
        ({"kvrelay.ClusterToken": ""}, "empty"),
        ({"kvrelay.PortRange": "8-9", "llm.ClusterInfo": {"listen_ip_info": ["a:8", "a:9"]}}, "Widen"),
    ],
)
def test_a_bad_range_or_token_is_refused(options, words):
    with fails("PARAM_INVALID", words):
        LLMEngine(1).LLMEngineInitialize(["unused"], {"llm.Role": "Prompt", **options})


def test_rows_that_overflow_do_not_end_the_others_in_their_step(hosted):
    pair, folder, _ = hosted
    for index in range(3):
        pair.seat(10 + index, [5, 6], index)
    with pytest.raises(LLMException, match=r"kvrelay\.Dtype") as raised:
        pair.decoder.RunDecoder([10, 11, 12], [OUTLIER, 7, OUTLIER])
    assert raised.value.req_ids == [10, 12]
    with fails("PARAM_INVALID", "took token 7"):
        pair.decoder.RunDecoder([INVALID_ID, 11, INVALID_ID], [0, 8, 0])
    pair.seat(13, [5], 0)
    tokens = [[7, 7]]
    for _ in range(3):
        tokens.append(pair.decoder.RunDecoder([13, 11, INVALID_ID], [*tokens[-1], 0]).token_ids[:2])
    for row, prompt in enumerate(([5, 7], [5, 6, 7])):
        assert [step[row] for step in tokens[1:]] == greedy_tokens(folder, prompt, 3)
    for req_id in (11, 13):
        pair.decoder.LLMReqComplete(req_id)
    pair.wait_all_free()


def test_in_auto_mode_only_the_call_that_overflows_fails(hosted):
    pair, folder, _ = hosted
    with LLMEngine(3) as decoder:
        decoder.LLMEngineInitialize([folder], HOSTED | {"llm.Role": "Decoder", "llm.batch_mode": "auto"})
        auto, answers = Pair(pair.prompter, decoder), {20: Answers(), 21: Answers()}
        for req_id in answers:
            auto.prompt(req_id, [5])
            decoder.RunDecoder(auto.req(req_id), [6])
        with decoder._roles[0].changed:  # so that both calls share a step
            for req_id, token in ((20, OUTLIER), (21, 7)):
                decoder.RunDecoderAsync(auto.req(req_id), [token], answers[req_id])
        assert answers[20].next() == (LLMStatusCode.LLM_FAILED, None)
        status, outputs = answers[21].next()
        assert (status, outputs.token_ids) == (SUCCESS, greedy_tokens(folder, [5, 6, 7], 1))


def test_the_manuals_example_gives_transformers_tokens(capsys):
    manual, ports = (Path(__file__).parents[3] / "docs/reference/llm-engine.md").read_text(), free_ports(4)
    program = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    exec(program.replace("26000", str(ports[0])).replace("26001-26009", f"{ports[1]}-{ports[3]}"), {})
    tokenizer = AutoTokenizer.from_pretrained(folder := resolve_model(SMOLLM))
    expected = greedy_tokens(folder, tokenizer.encode("The capital of France is"), 10)
    assert capsys.readouterr().out == tokenizer.decode(expected) + "\n"
