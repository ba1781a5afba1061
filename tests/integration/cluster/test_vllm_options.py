"""What vLLM's flags and sampling options do on real nodes, and the gauges that its gateways read."""

import asyncio
import json
import shutil

import pytest
import torch

from kvrelay_common.tokenizer import load_tokenizer
from kvrelay_proto.errors import Reason, StartupError
from kvrelay_proto.v1 import inference_pb2
from tests.support.admin_calls import Scrape, fetch, scrape
from tests.support.clusters import greedy_request, wait_until
from tests.support.commands import Background, kvrelay
from tests.support.http_calls import call
from tests.support.in_process import collect, random_prompt, refused, until
from tests.support.reference import greedy_tokens, next_logits
from tests.support.tiny_models import tiny_model

PROMPT = random_prompt(70, "vllm")
TOKENIZER = load_tokenizer(tiny_model())
# No two of them merge into one token, so a word of them has the tokens that the model would choose.
DIGITS = TOKENIZER.encode("012", add_special_tokens=False)
WORDS = ["00", "11", "22", "010", "121", "2021"]


def post(lab, path, body=None, method=None, **headers):
    return asyncio.to_thread(fetch, lab.coordinator.url + path, body, method, **headers)


def restricted_reference(count):
    from transformers import NoBadWordsLogitsProcessor

    ban = NoBadWordsLogitsProcessor([TOKENIZER.encode(word, add_special_tokens=False) for word in WORDS])
    tokens = []
    for _ in range(count):
        logits = next_logits(tiny_model(), PROMPT + tokens).reshape(1, -1)
        # Padded in place of the prompt, whose tokens vLLM does not count.
        tokens.append(DIGITS[ban(torch.tensor([[0] * 4 + tokens]), logits)[0, DIGITS].argmax()])
    return tokens


async def test_allowed_tokens_and_bad_words_hold_through_the_split_and_a_death(lab):
    _, dying = await lab.pair()
    expected, options = restricted_reference(24), {"allowed_token_ids": DIGITS, "bad_words": WORDS}
    free = await lab.greedy(PROMPT, 24, allowed_token_ids=DIGITS)
    assert any(word in free.text for word in WORDS)
    body = {"prompt": PROMPT, "max_tokens": 24, "temperature": 0, **options}
    reply = json.loads((await post(lab, "/v1/completions", body))[2])
    assert reply["choices"][0]["text"] == TOKENIZER.decode(expected) and reply["route"]["kv_bytes"]

    gate = lab.gate(dying.runner, "launch", passes=9)
    stream = asyncio.create_task(collect(lab.inference.Generate(greedy_request(PROMPT, 24, **options))))
    await gate.reached()
    await lab.node("decode")
    await dying.stop()
    gate.open()
    recovered = await stream
    assert recovered.route.attempts > 1 and list(recovered.choices[0].token_ids) == expected

    grammar = {"constraint": {"regex": "[0-9]{30}"}, "ignore_eos": False, "bad_words": WORDS}
    for choice in (await lab.greedy(PROMPT, 40, n=3, temperature=2, seed=1, **grammar)).choices:
        assert len(choice.text) == 30 and not any(word in choice.text for word in WORDS)
    assert list((await lab.greedy(PROMPT, 8)).choices[0].token_ids) == greedy_tokens(tiny_model(), PROMPT, 8)

    for bad, words in [
        ({"allowed_token_ids": [512]}, "vocabulary"),
        ({"allowed_token_ids": DIGITS[:1], "bad_words": ["0"]}, "Allow more"),
        ({"allowed_token_ids": DIGITS[:1], "bad_words": ["00"]}, "no token to choose"),
        ({"bad_words": [""]}, "empty"),
        ({"bad_words": ["a"] * 257}, "256"),
    ]:
        with refused(Reason.BAD_REQUEST, words):
            await lab.greedy(PROMPT, 4, **bad)


async def test_without_prefix_caching_nothing_hits_and_choices_still_recover(lab):
    await lab.start_coordinator(enable_prefix_caching=False)
    prompt_node, dying = await lab.node("prompt"), await lab.node("decode")
    request = greedy_request(PROMPT, 20, n=2, temperature=1, seed=1, cache_salt="same")
    first, second = [await lab.inference.GenerateUnary(request) for _ in range(2)]
    assert (second.usage.cached_tokens, second.route.decode_cached_tokens) == (0, 0)
    assert second.route.kv_bytes == first.route.kv_bytes > 0 == second.route.decode_prefill_tokens
    gate = lab.gate(dying.runner, "launch", passes=9)
    stream = asyncio.create_task(collect(lab.inference.Generate(request)))
    await gate.reached()
    spare = await lab.node("decode")
    await dying.stop()
    gate.open()
    recovered = await stream
    assert recovered.route.attempts > 1 and recovered.usage.cached_tokens == 0
    assert [each.token_ids for each in recovered.choices] == [each.token_ids for each in first.choices]
    await asyncio.gather(spare.idle(), prompt_node.idle())


async def test_a_servers_seed_repeats_a_run_and_not_an_answer(lab):
    runs = []
    for seed in (1, 1, 2):
        await lab.start_coordinator(seed=seed)
        await lab.node("decode")
        runs.append([(await lab.greedy(PROMPT, 8, temperature=1)).text for _ in range(2)])
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


async def test_the_operator_chooses_the_sampling_defaults(lab, tmp_path):
    lab.folder = shutil.copytree(lab.folder, tmp_path / "model")
    (lab.folder / "generation_config.json").write_text(
        '{"eos_token_id": [7], "do_sample": false, "top_k": 4}'
    )
    for settings, expected in [
        ({}, {"temperature": 0, "top_k": 4}),
        ({"generation_config": "vllm"}, {}),
        ({"override_generation_config": {"temperature": 0.5}}, {"temperature": 0.5, "top_k": 4}),
        ({"generation_config": {"max_new_tokens": 3}}, {"max_tokens": 3}),
    ]:
        await lab.start_coordinator(**settings)
        info = await lab.inference.GetModel(inference_pb2.GetModelRequest())
        assert dict(info.sampling_defaults) == expected and 7 in info.eos_token_ids
    await lab.node("decode")
    assert (await lab.greedy(PROMPT, 9)).usage.completion_tokens == 3
    with pytest.raises(StartupError, match="cannot set temprature"):
        await lab.start_coordinator(override_generation_config={"temprature": 1})


@pytest.mark.parametrize("api_key", [None, "key"])
async def test_only_allowed_origins_may_call_and_only_inference(lab, api_key):
    await lab.start_coordinator(allowed_origins=["https://app.example"], api_key=api_key)
    allowed, other = {"origin": "https://app.example"}, {"origin": "https://other.example"}
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    status, headers, _ = await post(lab, "/v1/chat/completions", None, "OPTIONS", **allowed, **preflight)
    assert (status, headers["access-control-allow-headers"]) == (200, "authorization")
    for key in ("key", "wrong"):
        status, headers, _ = await post(lab, "/v1/models", **allowed, authorization=f"Bearer {key}")
        assert status == (401 if api_key and key == "wrong" else 200)
        assert headers["access-control-allow-origin"] == allowed["origin"]
    for path, origin in (("/v1/models", other), ("/admin/status", allowed)):
        status, headers, _ = await post(lab, path, **origin)
        assert status == (401 if api_key else 403) and "access-control-allow-origin" not in headers


async def test_the_gateways_gauges_count_each_request_once_and_need_no_key(lab):
    async def gauges():
        full = (await scrape(lab)).samples
        samples = Scrape((await post(lab, "/metrics/load"))[2]).samples
        assert samples == [each for each in full if each.name.startswith("vllm:")]
        return {each.name.removeprefix("vllm:"): each.labels or each.value for each in samples}

    _, decode = await lab.pair(decode={"max_num_seqs": 1})
    idle = {"num_requests_waiting": 0, "num_requests_running": 0, "kv_cache_usage_perc": 0}
    idle["cache_config_info"] = {"block_size": "16", "num_gpu_blocks": "64"}
    assert await gauges() == idle
    gate = lab.gate(decode.runner, "launch", passes=1)
    calls = [lab.greedy(random_prompt(40, seed), 4) for seed in range(3)]
    await gate.reached()
    await until(lambda: decode.load.waiting == 2, "the others queue")
    busy = await gauges()
    assert (busy["num_requests_waiting"], busy["num_requests_running"]) == (2, 1)
    assert busy["kv_cache_usage_perc"] == decode.load.blocks.in_use / 64 > 0
    gate.open()
    await asyncio.gather(*calls)
    await decode.idle()
    assert await gauges() == idle

    await lab.start_coordinator(api_key="key")
    assert [(await post(lab, path))[0] for path in ("/metrics", "/metrics/load")] == [401, 200]


def test_overrides_reach_processes_that_start_one_by_one_and_others_cannot_join(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    edited = shutil.copytree(tiny_model(), tmp_path / "edited")
    config = json.loads((edited / "config.json").read_text())
    (edited / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    plain = ("--model", model, "--tokenizer", tiny_model(), "--trust-remote-code")
    overridden = (*plain, "--hf_overrides.num_hidden_layers", 1)
    template = ("--chat-template", "Q: {{ messages[0].content }}")
    with Background("coordinator", *overridden, *template, "--port", 0, "--grpc-port", 0) as coordinator:
        cluster = coordinator.cluster()
        node = ("--role", "decode", "--device", "cpu", "--kv-blocks", 64, "--join", cluster.grpc_address)
        with Background("node", *overridden, *node):
            assert "config_fingerprint" in kvrelay("node", *plain, *node).stderr
            wait_until(lambda: call(cluster.url, "/health").status == 200, "the node joins", 200)
            tokens = list(cluster.greedy(PROMPT, 8).choices[0].token_ids)
            assert tokens == greedy_tokens(edited, PROMPT, 8) != greedy_tokens(tiny_model(), PROMPT, 8)
            chat = call(cluster.url, "/tokenize", {"messages": [{"role": "user", "content": "hi"}]})
            assert TOKENIZER.decode(chat.json["tokens"]) == "Q: hi"
