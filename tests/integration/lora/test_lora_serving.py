"""Adapters through real nodes and a coordinator, against peft."""

import asyncio
import os
import shutil

import pytest

from coordinator.cluster import adapters as catalog
from kvrelay_proto.errors import Reason, StartupError
from kvrelay_proto.layout import hand_off_bytes
from kvrelay_proto.v1 import admin_pb2, lora_pb2, lora_pb2_grpc, node_pb2
from tests.support import quantized_checkpoints as saved
from tests.support.clusters import greedy_request
from tests.support.fixed_costs import believe_slow_nodes
from tests.support.generic_models import generic_model
from tests.support.http_calls import call
from tests.support.in_process import collect, random_prompt, refused, until
from tests.support.layouts import checkpoint, node_in
from tests.support.lora_adapters import KINDS, adapter, adapters_root, assert_as_peft, save_adapter
from tests.support.tiny_models import tiny_model

LORA = {"enable_lora": True, "max_lora_rank": 20, "dtype": "float32"}
SCORED = {"logprobs": 5}


async def start(lab, modules=(), **settings):
    paths = {name: str(adapter(lab.folder, name)) for name in modules}
    await lab.start_coordinator(
        **{"enable_lora": True, "lora_modules": paths, "allowed_lora_dirs": adapters_root(), **settings}
    )
    lab.lora = lora_pb2_grpc.LoraStub(lab.channel)


async def pair(lab, modules=(), **settings):
    await start(lab, modules)
    return [await lab.node(role, **LORA | settings) for role in ("prompt", "decode")]


def load(lab, name, folder, replace=False):
    return lab.lora.LoadAdapter(
        lora_pb2.LoadAdapterRequest(lora_name=name, lora_path=str(folder), load_inplace=replace)
    )


async def check(lab, name, prompt, count=4, folder=None, tolerance=1e-3, **fields):
    result = await lab.greedy(prompt, count, model=name, **SCORED, **fields)
    folder = folder or (adapter(lab.folder, name) if name else None)
    assert_as_peft(lab.folder, folder, prompt, result, tolerance)
    return result


def watch_batches(node):
    """Collects the slots of the adapters in each step."""
    seen, slots = [], node.runner.lora.slots
    begin = slots.begin_step
    slots.begin_step = lambda tokens, upload: (seen.append({*tokens.tolist()}), begin(tokens, upload))
    return seen


async def test_mixed_adapters_share_batches_through_the_hand_off(lab):
    _, decode = await pair(lab, KINDS)
    batches, gate = watch_batches(decode), lab.gate(decode.runner, "launch")
    names, prompt = ["", *KINDS], random_prompt(45, "mixed")
    checks = asyncio.gather(*(check(lab, name, prompt, 6) for name in names))
    await until(lambda: len(decode.engine.scheduler.running) == len(names), "all are in the batch")
    gate.open()
    for result in await checks:  # the prompt is the same, and none finds another's KV
        assert result.route.kv_bytes == hand_off_bytes(decode.info.layout, len(prompt))
        assert (result.usage.cached_tokens, result.route.decode_prefill_tokens) == (0, 0)
    assert {-1, 0, 1, 2, 3} in batches

    assert (await check(lab, "rs", prompt, n=3, temperature=5.0, seed=1)).usage.cached_tokens == 32
    await load(lab, "the same weights", adapter(lab.folder, "rs"))
    assert (
        await check(lab, "the same weights", prompt, folder=adapter(lab.folder, "rs"))
    ).usage.cached_tokens


async def test_adapters_take_turns_in_too_few_slots(lab):
    nodes = await pair(lab, KINDS, max_loras=2, max_cpu_loras=1)
    batches = watch_batches(nodes[1])
    await asyncio.gather(
        *(check(lab, name, random_prompt(20, turn)) for turn in range(3) for name in ("", *KINDS))
    )
    assert set().union(*batches) == {-1, 0, 1}
    for node in nodes:
        await node.idle()
        await until(lambda node=node: len(node.runner.lora._on_host) == 1, "host memory is trimmed")
        assert not node.load.lora.in_use


async def test_paging_in_holds_up_no_other_request(lab):
    await start(lab, ["all", "qv"], split="never")
    node = await lab.node("decode", **LORA)
    await check(lab, "all", [5, 6])
    for stage, prompt in ("stage", [7]), ("copy_to_slot", [8]):
        gate = lab.gate(node.runner.lora, stage)
        await load(lab, stage, folder := adapter(lab.folder, "qv", seed=len(stage)))
        waiting = asyncio.create_task(check(lab, stage, prompt, folder=folder))
        await gate.reached()
        await asyncio.gather(check(lab, "all", prompt), check(lab, "", prompt))
        assert not waiting.done()
        gate.open()
        await waiting


@pytest.mark.parametrize("event", ["drain", "kill"])
async def test_a_stream_keeps_its_adapter_when_its_name_files_and_node_are_gone(
    lab, event, monkeypatch, tmp_path
):
    monkeypatch.setattr(catalog, "_GRACE_SECONDS", 0)
    await start(lab, allowed_lora_dirs=tmp_path)
    _, leaving = [await lab.node(role, **LORA) for role in ("prompt", "decode")]
    old, new, prompt = adapter(lab.folder), adapter(lab.folder, seed=1), random_prompt(40, event)
    await load(lab, "mine", shutil.copytree(old, tmp_path / "mine"))
    gate = lab.gate(leaving.runner, "launch", passes=2)
    stream = asyncio.create_task(check(lab, "mine", prompt, 10, folder=old))
    await gate.reached()

    await load(lab, "mine", shutil.copytree(new, tmp_path / "mine", dirs_exist_ok=True), replace=True)
    other = await lab.node("decode", **LORA)
    await load(lab, "new", tmp_path / "mine")
    await lab.lora.UnloadAdapter(lora_pb2.UnloadAdapterRequest(lora_name="mine"))
    shutil.rmtree(tmp_path / "mine")
    if event == "kill":
        await leaving.stop()
        gate.open()
    else:
        lend = leaving.hosted.node.backend.lend
        leaving.hosted.node.backend.lend = lambda asked: (gate.open(), lend(asked))[1]
        await lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=leaving.info.id))
    route = (await stream).route
    assert (route.moves, route.attempts) == ((0, 2) if event == "kill" else (1, 1))
    assert route.decode_node == other.info.id

    assert not (await check(lab, "new", prompt, folder=new)).usage.cached_tokens
    with refused(Reason.UNKNOWN_MODEL):
        await lab.greedy(prompt, 1, model="mine")
    await until(lambda: len(lab.coordinator.adapters._images) == 1, "the old image is freed")


async def test_a_resumed_stream_goes_on_with_the_adapter_that_it_began_with(lab):
    await pair(lab, ["all"])
    prompt, request = (
        random_prompt(20, "resumed"),
        greedy_request(random_prompt(20, "resumed"), 6, model="all"),
    )
    first = await anext(aiter(lab.inference.Generate(request)))
    whole = (await check(lab, "all", prompt, 6)).choices[0].token_ids
    await load(lab, "all", adapter(lab.folder, "rs"), replace=True)
    request.resume.CopyFrom(first.resume)
    request.resume.answers.add(token_ids=whole[:2])
    assert (await collect(lab.inference.Generate(request))).choices[0].token_ids == whole[2:]
    request.resume.adapter_digest = "0" * 64
    with refused(Reason.UNKNOWN_MODEL, "unloaded or replaced"):
        await collect(lab.inference.Generate(request))


async def test_the_digest_keeps_kv_apart_on_the_disk_and_between_peers(lab, tmp_path, monkeypatch):
    believe_slow_nodes(monkeypatch, share_a_device=False)
    await start(lab, ["all", "rs"], split="never")
    first, prompt = (
        await lab.node("decode", **LORA, disk_cache_dir=str(tmp_path)),
        random_prompt(300, "tiers"),
    )
    await check(lab, "all", prompt)
    await until(lambda: len(first.engine.kv_cache.tiers.keys(2)) >= 18, "the blocks are on the disk")
    peer = await lab.node("decode", **LORA)
    await lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=first.info.id))
    assert peer.load.fetched_tokens == 288 and not peer.load.lora.on_host  # moving KV needs no adapter
    hits = [(await check(lab, name, prompt)).usage.cached_tokens for name in ("all", "rs", "")]
    assert hits == [288, 0, 0]

    await first.stop()
    await peer.stop()
    await lab.node("decode", **LORA, disk_cache_dir=str(tmp_path))
    hits = [(await check(lab, name, prompt)).route.disk_cached_tokens for name in ("rs", "", "all")]
    assert hits == [0, 0, 288]


async def test_two_coordinators_send_one_node_their_adapters(lab, monkeypatch):
    """One name stands for other weights at each, and both send the adapter that they share."""
    monkeypatch.setattr(catalog, "_CHUNK_BYTES", 4096)
    kinds, stubs, addresses = ("qv", "rs"), [], []
    for kind in kinds:
        modules = {"own": str(adapter(lab.folder, kind)), "shared": str(adapter(lab.folder))}
        await start(lab, split="never", lora_modules=modules)
        stubs.append((lab.coordinator, lab.inference))
        addresses.append(lab.coordinator.grpc_address)
    await lab.node("decode", **LORA, max_loras=2, join=tuple(addresses))
    await until(lambda: all(each.registry.decoders() for each, _ in stubs), "it has joined both")
    prompt = random_prompt(20, "two")

    async def ask(inference, name, kind):
        result = await inference.GenerateUnary(greedy_request(prompt, 4, model=name, **SCORED))
        assert_as_peft(lab.folder, adapter(lab.folder, kind), prompt, result)

    await asyncio.gather(
        *(ask(inference, "shared", "all") for _, inference in stubs),
        *(ask(inference, "own", kind) for (_, inference), kind in zip(stubs, kinds, strict=True)),
    )


async def test_a_gateway_sees_the_running_and_the_waiting_adapters(lab):
    await start(lab, ["all", "qv"], split="never")
    node = await lab.node("decode", **LORA, max_loras=1)
    gate = lab.gate(node.runner, "launch", passes=1)
    running = lab.inference.Generate(greedy_request([5], 3, model="all"))
    first = await running.read()
    waiting = lab.greedy([5], 1, model="qv")
    renamed = greedy_request([5], 3, model="never loaded")
    renamed.resume.CopyFrom(first.resume)
    renamed.resume.answers.add(token_ids=[6])
    resumed = lab.inference.Generate(renamed)
    await until(lambda: len(lab.coordinator.dispatcher.live) == 3, "the others wait")
    text = (await asyncio.to_thread(call, lab.coordinator.url, "/metrics/load")).body.decode()
    assert 'lora_requests_info{max_lora="1",running_lora_adapters="all",waiting_lora_adapters="qv"}' in text
    gate.open()
    await asyncio.gather(waiting, collect(resumed))


async def test_a_node_refuses_bytes_that_lack_their_digest(lab):
    _, decode = await pair(lab, ["all"])
    image = lab.coordinator.adapters._loaded["all"].image
    os.pwrite(image.file.fileno(), b"damaged", image.size - 20)
    with refused(Reason.INCOMPATIBLE, "another digest"):
        await lab.greedy([5, 6, 7], 3, model="all")
    await decode.idle()
    assert not decode.load.lora.on_host
    await check(lab, "", [5, 6, 7])


async def test_requests_go_only_to_nodes_that_can_run_their_adapter(lab):
    await start(lab, ["qv", "rs"], split="never")
    plain = await lab.node("decode", dtype="float32")
    with refused(Reason.BAD_REQUEST, "--enable-lora"):
        await lab.greedy([5], 1, model="qv")
    driver, prompt = await lab.driver(plain), node_pb2.Prompt(token_ids=[5], adapter={"digest": "0" * 64})
    with refused(Reason.BAD_REQUEST, "--enable-lora"):
        await driver.call("RunDecoder", ticket=driver.ticket(1), prompt=prompt, sampling={"max_tokens": 1})
    small = await lab.node("decode", **LORA | {"max_lora_rank": 8})
    with refused(Reason.BAD_REQUEST, "rank 20, and --max-lora-rank is 8"):
        await lab.greedy([5], 1, model="rs")
    results = await asyncio.gather(*(check(lab, "qv", [5, each]) for each in range(4)))
    assert {each.route.decode_node for each in results} == {small.info.id}


async def test_what_cannot_be_loaded_changes_nothing(lab, tmp_path):
    await start(lab, ["qv"], split="never", served_model_name="base")
    with refused(Reason.NOT_SERVING):
        await load(lab, "early", adapter(lab.folder))
    await lab.node("decode", **LORA, lora_target_modules=("q_proj", "v_proj"))
    wider = adapter(tiny_model("qwen3"), "qv")
    for name, folder, reason, words in (
        ("qv", adapter(lab.folder, "qv"), Reason.BAD_REQUEST, "already been loaded"),
        ("base", adapter(lab.folder, "qv"), Reason.BAD_REQUEST, "model's own name"),
        ("a,b", adapter(lab.folder, "qv"), Reason.BAD_REQUEST, "no comma"),
        (
            "more",
            adapter(lab.folder),
            Reason.BAD_REQUEST,
            "down_proj, which takes no adapter.*q_proj, v_proj",
        ),
        ("wider", wider, Reason.BAD_REQUEST, "another model.*q_proj is 128 x 64"),
        ("outside", tmp_path, Reason.FORBIDDEN, "--allowed-lora-dirs"),
    ):
        with refused(reason, words):
            await load(lab, name, folder)
    with refused(Reason.BAD_REQUEST, "another model"):
        await load(lab, "qv", wider, replace=True)
    with refused(Reason.UNKNOWN_MODEL):
        await lab.lora.UnloadAdapter(lora_pb2.UnloadAdapterRequest(lora_name="more"))
    assert list(lab.coordinator.adapters.sources()) == ["qv"]
    await check(lab, "qv", [5, 6])
    with pytest.raises(StartupError, match=r"--lora-modules: the adapter 'x'.*no adapter_config.json"):
        await lab.start_coordinator(enable_lora=True, lora_modules={"x": str(tmp_path)})


@pytest.mark.parametrize(
    ("name", "layouts"), [("llama", ("t4", "t2 p2")), ("glm-4.5", ("t2", "d2 experts"))], ids=str
)
async def test_parallel_layouts(lab, name, layouts):
    lab.folder = tiny_model() if name == "llama" else checkpoint(name)
    await start(lab, ["all", "patterns"])
    await asyncio.gather(
        *(
            node_in(lab, role, layout, **LORA)
            for role, layout in zip(("prompt", "decode"), layouts, strict=True)
        )
    )
    checks = (check(lab, each, random_prompt(30, each)) for each in ("all", "patterns", ""))
    for result in await asyncio.gather(*checks):
        assert result.route.kv_bytes and result.route.attempts == 1


@pytest.mark.parametrize("format_", ["fp8", "gptq with act-order"])
async def test_over_quantised_weights(lab, format_, tmp_path):
    """peft has the weights that they stand for."""
    if format_ == "fp8":
        _, config, encode = saved.by_compressed_tensors("FP8_BLOCK", block_structure=[48, 64])
        config["config_groups"]["group_0"]["input_activations"] = None
    else:
        config, encode = saved.gptq(32, act_order=True, symmetric=False)
    lab.folder, plain = saved.save_quantized(tiny_model(), tmp_path, config, {saved.LINEARS: encode})
    folder, prompt = adapter(plain), random_prompt(30, "quantised")
    await lab.start_coordinator(split="never", enable_lora=True, lora_modules={"all": str(folder)})
    await lab.node("decode", **LORA)
    assert_as_peft(plain, folder, prompt, await lab.greedy(prompt, 4, model="all", **SCORED))


FAMILIES = (
    *("gemma4_shared_kv", "gpt_oss", "qwen3.5-moe", "qwen3-next", "nemotron 3", "granite 4 with experts"),
    *("deepseek v2 lite", "deepseek v3.2", "minimax m2", "qwen3-vl"),
)


@pytest.mark.parametrize("name", [*FAMILIES, "gpt2", "phi3"])
async def test_every_plain_linear_of_a_family(lab, name, tmp_path):
    lab.folder = checkpoint(name) if name in FAMILIES else generic_model(name)
    folder = save_adapter(lab.folder, tmp_path, r=4, lora_alpha=8)
    await lab.start_coordinator(split="never", enable_lora=True, lora_modules={"all": str(folder)})
    await lab.node("decode", **LORA, kv_blocks=256, max_model_len=128)
    prompt = random_prompt(50, name)
    await asyncio.gather(check(lab, "all", prompt, folder=folder), check(lab, "", prompt))


@pytest.mark.parametrize("method", ["suffix", "draft_model"])
async def test_speculation(lab, method):
    speculation = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    await start(lab, ["all", "qv"], split="never")
    drafter = {"model": str(lab.folder)} if method == "draft_model" else {}
    await lab.node("decode", **LORA, speculative_config=speculation | drafter)
    prompt = random_prompt(20, method)
    for _ in range(2):  # the second time, a lookup finds the first answer
        results = await asyncio.gather(*(check(lab, each, prompt, 16) for each in ("all", "qv", "")))
    assert all(each.route.drafted_tokens for each in results)
    assert sum(each.route.accepted_tokens for each in results)
