"""The host and disk tiers on real nodes. Every hit is compared with transformers."""

import asyncio
import errno
import os
import shutil
import stat
from datetime import timedelta

import pytest

from kvrelay_proto.errors import StartupError
from node_runtime.distributed import group
from node_runtime.kv_transfer.tiers import disk_files, rank_tiers
from node_runtime.kv_transfer.transports import TransportError
from tests.integration.families.test_split import checkpoint
from tests.support.family_checks import BLOCK, LONG, SCORED, SETTINGS, STATE_TAIL, assert_right
from tests.support.in_process import random_prompt, until
from tests.support.layouts import node_in
from tests.support.tiny_models import tiny_model

HOST = {"host_cache_gib": 0.05}
WHOLE_BLOCKS = LONG // BLOCK * BLOCK
# One of each kind of cache: full and window, states, latent and indexer.
FAMILIES = ["gemma3", "qwen3.5", "deepseek v3.2"]


async def ask(lab, prompt, **fields):
    result = await lab.greedy(prompt, 3, **SCORED, **fields)
    assert_right(lab.folder, prompt, result, 3)
    return result


async def evict_pool(node):
    """As one long prompt would."""
    await node.idle()
    engine = node.engine
    while not engine.kv_cache.tiers.make_room(engine.pool.available):
        engine.steps.wake()
        await asyncio.sleep(0.002)
    engine.pool.release(blocks := engine.pool.allocate(engine.pool.available))
    assert len(blocks) == engine.pool.total


async def written(node):
    await node.idle()
    await until(lambda: not node.engine.kv_cache.tiers.has_unwritten, "the disk has everything")


async def single_node(lab, layout="", **settings):
    if not lab.coordinator:
        await lab.start_coordinator(split="never")
    return await node_in(lab, "decode", layout, **settings)


async def stop(lab, node):
    await node.stop()
    clients = lab.coordinator.registry.clients
    await until(lambda: not any(each.ready for each in clients.values()), "the node has left")


def rank_of(node):
    return node.engine.steps.on_scheduled.__self__.rank


def entry_files(folder):
    return sorted(folder.glob("*/*/*/*"))


async def assert_both_tiers_serve(lab, folder, layout="", **settings):
    settings |= HOST | {"disk_cache_dir": str(folder)}
    node, prompt = await single_node(lab, layout, **settings), random_prompt(LONG, "tiers")
    assert (await ask(lab, prompt)).usage.cached_tokens == 0
    await written(node)
    await until(lambda: node.engine.kv_cache.tiers.host.total, "the host tier has memory")
    await evict_pool(node)
    result = await ask(lab, prompt)
    assert result.route.host_cached_tokens == result.usage.cached_tokens >= LONG - STATE_TAIL
    assert (await ask(lab, prompt, cache_salt="another tenant")).usage.cached_tokens == 0
    await stop(lab, node)

    node = await single_node(lab, layout, **settings)
    result = await ask(lab, prompt)
    assert result.route.disk_cached_tokens == result.usage.cached_tokens >= LONG - STATE_TAIL
    assert node.load.disk_cache.hit_tokens == node.load.cached_tokens == result.usage.cached_tokens
    assert (await ask(lab, prompt, cache_salt="a third")).usage.cached_tokens == 0


@pytest.mark.parametrize(
    ("name", "layout"), [*((name, "") for name in FAMILIES), ("qwen3.5", "t2"), ("gemma3", "p2")], ids=str
)
async def test_both_tiers_serve_every_kind_of_cache(lab, tmp_path, monkeypatch, name, layout):
    monkeypatch.setattr(group, "_JOIN_TIMEOUT", timedelta(seconds=60))
    lab.folder = checkpoint(name)
    await assert_both_tiers_serve(lab, tmp_path, layout)


async def test_a_cycle_larger_than_the_pool_hits_on_both_sides_of_the_split(lab, monkeypatch):
    monkeypatch.setattr(rank_tiers, "_SEGMENT_BYTES", 1 << 18)
    nodes = await lab.pair(**SETTINGS | HOST | {"kv_blocks": 32})
    prompts = [random_prompt(LONG, seed) for seed in range(5)]
    for prompt in prompts:
        await lab.greedy(prompt, 2)
    for prompt in prompts:
        result = await ask(lab, prompt)
        assert result.usage.cached_tokens == result.route.decode_cached_tokens == WHOLE_BLOCKS
    assert all(node.load.host_cache.loaded_bytes and len(rank_of(node)._host.parts) > 1 for node in nodes)


async def test_the_answer_really_depends_on_the_hosts_bytes(lab):
    node, prompt = await single_node(lab, **HOST), random_prompt(LONG, "spoilt")
    await ask(lab, prompt)
    await evict_pool(node)
    rank_of(node)._host.parts[0][: 1 << 20].zero_()
    with pytest.raises(AssertionError):
        await ask(lab, prompt)


async def test_preempted_streams_swap(lab):
    node, prompts = await single_node(lab, **HOST, kv_blocks=32), [random_prompt(130, n) for n in range(3)]
    node.engine.kv_cache.tiers.swap_seconds = lambda blocks: 0.0  # or else a busy machine would decide
    results = await asyncio.gather(*(lab.greedy(prompt, 100, **SCORED) for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert_right(lab.folder, prompt, result, 100)
    load = node.load
    assert load.host_cache.hit_tokens and load.prefill_tokens <= 3 * 130 + load.preemptions * BLOCK


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


async def test_damage_costs_a_recomputation_and_is_mended(lab, tmp_path):
    node = await single_node(lab, disk_cache_dir=str(tmp_path))
    damages = [
        flip_a_byte,
        lambda file: os.truncate(file, 100),
        os.unlink,
        lambda file: file.write_bytes(b""),
    ]
    for number, damage in enumerate(damages):
        prompt, before = random_prompt(LONG, number), set(entry_files(tmp_path))
        await ask(lab, prompt)
        await written(node)
        new = [file for file in entry_files(tmp_path) if file not in before]
        damage(new[0])
        await evict_pool(node)
        result = await ask(lab, prompt)
        assert result.usage.cached_tokens < WHOLE_BLOCKS
        assert node.load.disk_cache.failed_blocks == number + 1
        await written(node)
        await evict_pool(node)
        assert (await ask(lab, prompt)).route.disk_cached_tokens == WHOLE_BLOCKS


async def test_a_full_disk_costs_only_hits(lab, tmp_path, monkeypatch, caplog):
    def write_half(files, entry, payload):
        (files._folder / disk_files.file_name(entry)).write_bytes(payload[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    node, prompt = await single_node(lab, disk_cache_dir=str(tmp_path)), random_prompt(LONG, "full")
    with monkeypatch.context() as patch:
        patch.setattr(disk_files.RankFiles, "write", write_half)
        await ask(lab, prompt)
        await written(node)
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        await ask(lab, prompt)
        await written(node)
    assert not entry_files(tmp_path) and caplog.text.count("No space left") == 1
    assert not node.load.disk_cache.saved_bytes
    await ask(lab, prompt)  # there is room again, so a hit in the pool is written
    await written(node)
    assert len(entry_files(tmp_path)) == LONG // BLOCK


async def test_a_stuck_drive_costs_a_recomputation_and_its_late_bytes_reach_no_block(
    lab, tmp_path, monkeypatch
):
    node, prompt = await single_node(lab, disk_cache_dir=str(tmp_path)), random_prompt(LONG, "stuck")
    await ask(lab, prompt)
    await written(node)
    await evict_pool(node)
    monkeypatch.setattr(rank_tiers, "_READ_SECONDS", 0.05)
    rank = rank_of(node)
    monkeypatch.setattr(rank._files, "read", lambda entry, payload: None)  # its buffer holds zeros
    gate = lab.gate(rank._files, "read")
    assert (await ask(lab, prompt)).usage.cached_tokens == 0 and gate.waiting
    gate.open()
    await asyncio.to_thread(rank._threads["read"].shutdown)
    assert (await ask(lab, prompt)).usage.cached_tokens == WHOLE_BLOCKS


async def test_a_host_without_memory_costs_only_hits(lab, tmp_path, monkeypatch, caplog):
    def refuse(nbytes, device):
        raise TransportError("no memory")

    disk, prompt = {"disk_cache_dir": str(tmp_path)}, random_prompt(LONG, "memory")
    first = await single_node(lab, **disk)
    await ask(lab, prompt)
    await stop(lab, first)
    monkeypatch.setattr(rank_tiers, "allocate_host", refuse)
    monkeypatch.setattr(rank_tiers, "available_host_memory", lambda: 0)
    node = await single_node(lab, **disk, **HOST)
    assert (await ask(lab, prompt)).usage.cached_tokens == 0
    await written(node)
    assert node.load.disk_cache.failed_blocks > LONG // BLOCK and not node.engine.steps.failure.done()
    assert "no memory" in caplog.text and "memory is nearly full" in caplog.text


async def test_a_hosts_nodes_share_a_private_folder_but_only_for_the_same_weights(lab, tmp_path):
    disk, prompt = {"disk_cache_dir": str(folder := tmp_path / "new" / "kv")}, random_prompt(LONG, "shared")
    second = await lab.node("decode", **SETTINGS | disk)
    first = await single_node(lab, **disk)
    await ask(lab, prompt)
    await written(first)
    await until(lambda: len(second.engine.kv_cache.tiers.disk) == LONG // BLOCK, "the other node hears of it")
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.rglob("*"))} == {0o700, 0o600}
    await stop(lab, first)
    await lab.stop_coordinator()
    lab.coordinator = None
    for other in ({"folder": tiny_model("qwen3")}, {"dtype": "bfloat16"}, {"block_size": 32}):
        assert not (await lab.node("decode", **SETTINGS | disk | other)).engine.kv_cache.tiers.disk


async def test_settings_that_cannot_work_are_refused(lab, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "kvrelay-kv-v1").symlink_to(tmp_path.parent)
    for settings, words in (
        ({"host_cache_gib": 1e6}, "--host-cache-gib 1e.06 is more than"),
        ({"host_cache_gib": 1e-9}, "less than one KV block"),
        ({"disk_cache_dir": str(tmp_path), "disk_cache_gib": 1e-9}, "less than one KV entry"),
        ({"disk_cache_dir": str(tmp_path / "file")}, "cannot be used"),
        ({"disk_cache_dir": str(tmp_path)}, "is a link"),
    ):
        with pytest.raises(StartupError, match=words):
            await lab.node("decode", **settings)
