"""What only the TensorRT-LLM back end has to get right."""

import asyncio
import importlib
import inspect
import sys

import pytest

from kvrelay_common.built_engines import engine_model
from kvrelay_common.rpc import open_channel
from kvrelay_proto.errors import NodeFault, Reason, StartupError
from kvrelay_proto.v1 import admin_pb2, backend_pb2, backend_pb2_grpc, node_pb2
from node_runtime.backends.trtllm.admission import AdmissionQueue
from node_runtime.backends.trtllm.model import read_model
from tests.integration.backends.hand_offs import LONG, PROMPT, hand_off_up_to, tokens_of, was_split
from tests.integration.backends.libraries import LIBRARIES, REAL, stand_in_imported, write_engine
from tests.support.in_process import refused, until

on_either = pytest.mark.parametrize("backend", LIBRARIES)
# These damage the library, or look inside it.
on_the_stand_in = pytest.mark.parametrize("backend", ["stand-in"])


@on_either
async def test_nodes_of_different_back_ends_are_never_paired(rig):
    native = await rig.lab.node("prompt", block_size=32)
    await rig.lab.start_coordinator()
    node = await rig.node("decode")
    stranger = await rig.lab.node("prompt", ready=False, block_size=32)
    with pytest.raises(StartupError, match="backend is native, not trtllm"):
        await stranger.hosted.run()
    ours, theirs = await rig.lab.driver(node), await rig.lab.driver(native)
    with refused(Reason.INCOMPATIBLE, "back end is native"):
        await ours.link(theirs)
    with refused(Reason.LINK_FAILED, "links with native nodes"):
        await theirs.link(ours)


@on_either
async def test_hand_off_state_needs_the_cluster_token(rig):
    await rig.lab.start_coordinator(cluster_token="members only")
    prompt_node, _ = [await rig.node(role, cluster_token="members only") for role in ("prompt", "decode")]
    assert was_split(await rig.lab.greedy(PROMPT, 4))
    async with open_channel(prompt_node.address) as channel:
        with refused(Reason.UNAUTHENTICATED):
            await backend_pb2_grpc.StateExportStub(channel).ClaimState(backend_pb2.ClaimStateRequest())


@on_either
async def test_calls_that_it_cannot_serve_name_what_it_declares(rig):
    node = await rig.node("prompt")
    driver = await rig.lab.driver(node)
    ticket, prompt = driver.ticket(1), node_pb2.Prompt(token_ids=PROMPT)
    logits = node_pb2.SamplingSpec(max_tokens=1, return_logits=True)
    for feature, call in (
        ("role switches", lambda: driver.call("SetRole", role="ROLE_DECODE")),
        ("manual clients", lambda: rig.lab.driver(node, node_pb2.ManualClient(cluster_id=1))),
        ("manual clients", lambda: driver.call("StepDecoder")),
        ("partial splits", lambda: driver.call("RunPrompt", ticket=ticket, prompt=prompt)),
        ("return_logits", lambda: driver.call("RunPrompt", ticket=ticket, prompt=prompt, sampling=logits)),
    ):
        assert feature in node.info.unsupported
        with refused(Reason.BAD_REQUEST, f"does not support {feature}"):
            await call()


@on_either
async def test_a_hand_off_that_finds_no_room_in_time_asks_for_no_kv(rig):
    prompt_node, decode_node, source, reader = await rig.driven_pair({"lease_seconds": 0.05})
    taken = decode_node.engine.admission.allocate(1, decode_node.load.blocks.total - 3, 0)
    with refused(Reason.LEASE_ENDED, "before the decode node had room"):
        ticket, prompt = reader.ticket(1), node_pb2.Prompt(token_ids=PROMPT)
        await reader.call("ReserveKv", ticket=ticket, prompt=prompt)
        sampling = node_pb2.SamplingSpec(max_tokens=LONG)
        await source.call("RunPrompt", ticket=source.ticket(1), prompt=prompt, sampling=sampling, lend=True)
        await reader.call("PullKv", ticket=ticket, source=source.ticket(1))
    decode_node.engine.admission.release(taken)
    await reader.call("CompleteRequest", ticket=ticket)
    await asyncio.gather(prompt_node.idle(), decode_node.idle())
    assert decode_node.load.kv_bytes_received == 0


@on_either
async def test_room_is_reserved_for_the_whole_output(rig):
    prompt_node, decode_node = await rig.pair()
    taken = decode_node.engine.admission.allocate(
        1, decode_node.load.blocks.total - 3, 0
    )  # the prompt alone fits
    call = asyncio.ensure_future(rig.lab.greedy(PROMPT, 40))
    await until(lambda: decode_node.load.waiting, "it waits for room")
    assert prompt_node.load.prefill_tokens == 0
    decode_node.engine.admission.release(taken)
    route = (await call).route
    assert (route.attempts, route.decode_prefill_tokens) == (1, 0)


@on_either
async def test_a_first_token_other_than_the_fetched_one_is_computed_anew(rig):
    _, decode_node, source, reader = await rig.driven_pair(lease_seconds=600)
    await hand_off_up_to("merged", source, reader)
    await reader.call(
        "RunDecoder",
        ticket=reader.ticket(1),
        prompt=node_pb2.Prompt(token_ids=PROMPT),
        sampling=node_pb2.SamplingSpec(max_tokens=LONG),
        continuations=[node_pb2.Continuation(token_ids=[7])],
    )
    rig.assert_greedy([*PROMPT, 7], [(await reader.next_token(1)).token_id for _ in range(5)], 5)
    await reader.call("CompleteRequest", ticket=reader.ticket(1))
    await decode_node.idle()


@on_either
@pytest.mark.parametrize(
    ("prompt_limit", "decode_limit", "attempts", "is_split"),
    [(None, None, 1, False), (100, 100, 1, True), (100, None, 2, False)],
)
async def test_only_a_prompt_that_fits_the_transfer_buffers_is_handed_off(
    rig, monkeypatch, prompt_limit, decode_limit, attempts, is_split
):
    monkeypatch.setattr("node_runtime.backends.trtllm.arguments._DEFAULT_HAND_OFF_TOKENS", 64)
    await rig.lab.start_coordinator()
    await rig.node("prompt", max_model_len=prompt_limit)  # 100 is no whole number of blocks
    await rig.node("decode", max_model_len=decode_limit)
    assert was_split(await rig.lab.greedy(PROMPT[:64], 4))
    result = await rig.lab.greedy(PROMPT, 4)
    rig.assert_greedy(PROMPT, tokens_of(result), 4)
    assert (result.route.attempts, result.route.kv_bytes > 0) == (attempts, is_split)


@on_the_stand_in
@pytest.mark.parametrize(("kv_blocks", "total"), [(None, 17), (99, 17), (8, 8)])
async def test_a_node_keeps_to_its_share_of_a_gpu(rig, kv_blocks, total):
    model = read_model(rig.lab.folder, "auto", "auto")
    # Two transfer buffers of 4 blocks each, and 21 blocks of which the pool gets 85%.
    budget = model.weight_bytes + (2 * 4 + 21) * 32 * model.token_bytes
    node = await rig.node("decode", kv_blocks=kv_blocks, max_model_len=128, memory_budget_bytes=budget)
    assert node.load.blocks.total == total


@on_the_stand_in
async def test_status_shows_the_blocks_that_an_unclaimed_prefill_holds(rig):
    prompt_node, _, source, reader = await rig.driven_pair({"lease_seconds": 600})
    await hand_off_up_to("prefilled", source, reader)
    await until(lambda: prompt_node.load.blocks.in_use == 3, "the library's count arrives")
    blocks = prompt_node.load.blocks
    assert (blocks.size, blocks.total, blocks.free) == (32, 32, 29)


@on_the_stand_in
async def test_a_failed_transfer_is_computed_on_the_decode_node(rig):
    prompt_node, _ = await rig.pair()
    prompt_node.executor.transceiver.close()
    result = await rig.lab.greedy(PROMPT, 8)
    rig.assert_greedy(PROMPT, tokens_of(result), 8)
    assert (result.route.attempts, result.route.kv_bytes) == (2, 0)


@on_the_stand_in
async def test_a_cancellation_during_the_transfer_lets_it_finish(rig):
    prompt_node, decode_node, source, reader = await rig.driven_pair({"lease_seconds": 600})
    await hand_off_up_to("prefilled", source, reader)
    gate = rig.lab.gate(decode_node.executor, "_fits")
    try:
        pull = asyncio.create_task(reader.call("PullKv", ticket=reader.ticket(1), source=source.ticket(1)))
        await gate.reached()
        for driver in (reader, source):
            await driver.call("CompleteRequest", ticket=driver.ticket(1))
    finally:
        gate.open()
    with refused(Reason.REQUEST_CANCELLED):
        await pull
    await asyncio.gather(prompt_node.idle(), decode_node.idle())


@on_the_stand_in
async def test_the_second_token_does_not_reuse_the_first_ones_draw(rig):
    nodes, seeds = await rig.pair(), []
    for node in nodes:

        def submit(request, original=node.executor.submit):
            seeds.append(request.params.seed)
            original(request)

        node.executor.submit = submit
    await rig.lab.greedy(PROMPT, 4, temperature=1, seed=5)
    assert len(set(seeds) - {None}) == 2


@on_the_stand_in
@pytest.mark.parametrize("fault", ["has stopped: CUDA error", "made no progress"])
async def test_a_library_that_dies_or_hangs_ends_the_node(rig, fault):
    node = await rig.node("decode", stall_seconds=0.01, lease_seconds=0.01)
    driver = await rig.lab.driver(node)
    if fault == "made no progress":
        node.executor.submit = lambda request: None
    else:
        node.executor.fault = RuntimeError("CUDA error")
    sampling = node_pb2.SamplingSpec(max_tokens=4)
    await driver.call(
        "RunDecoder", ticket=driver.ticket(1), prompt=node_pb2.Prompt(token_ids=PROMPT), sampling=sampling
    )
    with pytest.raises(NodeFault, match=fault):
        await node.hosted.run()


@on_the_stand_in
async def test_what_cannot_start_says_why(rig, monkeypatch):
    for settings, words in (
        ({"max_model_len": 4096}, "more than the model's 2048 positions"),
        ({"max_model_len": 2000}, "more than the 1024 tokens that the KV pool holds"),
        ({"memory_budget_bytes": 1000}, "too little memory"),
        ({"dtype": "bfloat16"}, "runs this model in float32.*Leave --dtype out"),
    ):
        with pytest.raises(StartupError, match=words):
            await rig.node("decode", **settings)
    for release in ("1.2.0rc1", "1.3.0"):
        monkeypatch.setattr("tensorrt_llm.__version__", release)
        with pytest.raises(StartupError, match=rf"needs TensorRT-LLM 1\.2\.1.*not {release}.*pip install"):
            await rig.node("decode")
    with (
        monkeypatch.context() as patch,
        pytest.raises(StartupError, match=r"cannot be imported.*pip install"),
    ):
        patch.setitem(sys.modules, "tensorrt_llm", None)
        await rig.node("decode")


@on_the_stand_in
async def test_a_node_keeps_to_what_its_engine_was_built_for(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rig.lab.folder = engine_model(write_engine(tmp_path / "engine", paged=False), None)
    await rig.lab.start_coordinator()
    with pytest.raises(StartupError, match="decode nodes only"):
        await rig.node("prompt")
    node = await rig.node("decode", max_num_batched_tokens=None)
    assert (node.info.max_model_len, node.info.max_num_seqs) == (128, 4)
    rig.assert_greedy([5] * 80, tokens_of(await rig.lab.greedy([5] * 80, 4, min_tokens=2)), 4)
    with refused(Reason.TOO_LONG, "81 tokens, and the engine takes 80"):
        await rig.lab.greedy([5] * 81, 4)
    with refused(Reason.TOO_LONG, "80 tokens and 2 generated ones"):
        await rig.lab.greedy([5] * 80, 4, min_tokens=2, stop_token_ids=[9])
    with refused(Reason.BAD_REQUEST, "does not support prefixes"):
        await rig.lab.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(token_ids=PROMPT))


@pytest.mark.parametrize("backend", [REAL])
def test_the_stand_in_has_the_real_names_and_defaults(backend):
    def defaults(function):
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}

    def surface():
        api = importlib.import_module("tensorrt_llm.llmapi")
        classes = ("SamplingParams", "DisaggregatedParams", "KvCacheConfig", "CacheTransceiverConfig")
        functions = (api.LLM.generate_async, api.LLM.get_stats, *(getattr(api, name) for name in classes))
        return api, [defaults(each).items() for each in functions]

    real_api, real = surface()
    with stand_in_imported():
        our_api, ours = surface()
    for our_items, real_items in zip(ours, real, strict=True):
        assert [item for item in our_items if item not in real_items] == []
    assert our_api.LLM._ARGUMENTS.keys() <= real_api.TorchLlmArgs.model_fields.keys()


def test_room_is_granted_by_priority_and_then_in_order():
    room = AdmissionQueue(slots=4, blocks=10)
    first, large, small = room.allocate(1, 6, 0), room.allocate(1, 8, 0), room.allocate(1, 1, 0)
    urgent = room.allocate(1, 2, -1)
    assert [each.granted.is_set() for each in (first, large, small, urgent)] == [True, False, False, True]
    room.release(first)
    assert (large.granted.is_set(), small.granted.is_set()) == (True, False)
    for claim in (small, large, urgent, urgent):
        room.release(claim)
    assert (room.running, room.waiting, room.allocate(4, 10, 0).granted.is_set()) == (0, 0, True)


def test_freed_slots_go_to_teams_by_weight():
    room = AdmissionQueue(slots=4, blocks=100)
    first = [room.allocate(1, 1, 0, "a") for _ in range(8)]
    second = [room.allocate(1, 1, 0, "b", weight=3) for _ in range(8)]
    for each in first[:4]:
        room.release(each)
    assert [sum(each.granted.is_set() for each in team) for team in (first[4:], second)] == [1, 3]
