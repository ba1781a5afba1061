"""Linking, roles and options, and peers in other processes that freeze or die."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kvrelay.adapters.llm_datadist import (
    BlocksCacheKey,
    LLMClusterInfo,
    LLMConfig,
    LLMDataDist,
    LLMException,
    LLMRole,
    LLMStatusCode,
)
from kvrelay.tools.bench import datadist as benchmark
from kvrelay.tools.certificates import make_certificates
from tests.integration.adapters.datadist_clusters import (
    DECODER,
    HOST,
    OK,
    POOL,
    PROMPT,
    ROOT,
    cluster,
    fails,
    filled,
    info_of,
    linked,
    numbered,
    peer,
    prompt_process,
    values,
)
from tests.integration.adapters.ports import free_ports

BLOCKS = list(range(8))


@pytest.fixture(scope="module")
def remote():
    with prompt_process() as process_and_info:
        yield process_and_info


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def round_trip(decoder):
    """Pulls the remote process's numbered blocks, pushes them back reversed, and pulls those."""
    manager = decoder.cache_manager
    first, second = manager.allocate_blocks_cache(POOL), manager.allocate_blocks_cache(POOL)
    manager.pull_blocks(BlocksCacheKey(PROMPT, 0), first, BLOCKS, BLOCKS)
    manager.push_blocks(BlocksCacheKey(PROMPT, 1), first, BLOCKS, BLOCKS[::-1])
    manager.pull_blocks(BlocksCacheKey(PROMPT, 1), second, BLOCKS, BLOCKS)
    assert torch.equal(values(second), numbered(POOL).flip(1))
    return decoder.last_transport(PROMPT)


@pytest.mark.parametrize(("asked", "used"), [("auto", "shm"), ("tcp", "tcp")])
def test_blocks_go_both_ways_between_processes(remote, asked, used):
    with cluster(DECODER, transport=asked) as decoder:
        decoder.link_clusters([remote[1]], 30_000)
        assert round_trip(decoder) == used


def test_a_frozen_peer_times_out_and_never_acts_on_the_push_that_failed(remote):
    process, info = remote
    with cluster(DECODER, sync_kv_timeout=1000) as decoder:
        manager = decoder.cache_manager
        decoder.link_clusters([info], 30_000)
        source = manager.allocate_blocks_cache(POOL)
        manager.push_blocks(BlocksCacheKey(PROMPT, 1), source, BLOCKS, BLOCKS)
        with frozen(process), fails("TIMEOUT", "silent for 1000 ms"):
            manager.push_blocks(BlocksCacheKey(PROMPT, 1), filled(source), BLOCKS, BLOCKS)
        with fails("NOT_YET_LINK"):
            decoder.check_link_status(PROMPT)
        assert decoder.link_clusters([info], 30_000)[0] is OK
        manager.pull_blocks(BlocksCacheKey(PROMPT, 1), source, BLOCKS, BLOCKS)
        assert not values(source).any()


def test_unlinking_from_a_frozen_peer_ends_this_side(remote):
    process, info = remote
    with cluster(DECODER) as decoder:
        for force, expected in [(False, LLMStatusCode.LLM_NOTIFY_PROMPT_UNLINK_FAILED), (True, OK)]:
            assert decoder.link_clusters([info], 30_000)[0] is OK
            with frozen(process):
                assert decoder.unlink_clusters([info], 100, force) == (expected, [expected])
            with fails("NOT_YET_LINK"):
                decoder.check_link_status(PROMPT)


def test_a_dead_peers_memory_is_not_read_as_if_it_lived():
    with prompt_process() as (process, info), cluster(DECODER) as decoder:
        decoder.link_clusters([info], 30_000)
        assert round_trip(decoder) == "shm"
        process.kill()
        process.wait()
        with fails("NOT_YET_LINK"):
            round_trip(decoder)
        assert decoder.unlink_clusters([info])[0] is OK
        assert decoder.link_clusters([info], 100)[0] is LLMStatusCode.LLM_LINK_FAILED


def test_each_cluster_gets_its_own_status(caplog):
    with linked() as (prompt, decoder), cluster(3, listen=True) as third:
        port = third.listen_address[1]
        overall, each = decoder.link_clusters(
            [info_of(third), info_of(prompt), peer(4, port), peer(DECODER, port), LLMClusterInfo(5)], 30_000
        )
        names = [status.name[4:] for status in each]
        assert names == ["SUCCESS", "ALREADY_LINK", "LINK_FAILED", "PARAM_INVALID", "PARAM_INVALID"]
        assert overall is LLMStatusCode.LLM_ALREADY_LINK and "it is cluster 3, not 4" in caplog.text
        too_many = decoder.link_clusters([peer(10 + index, port) for index in range(17)])
        assert too_many[0] is LLMStatusCode.LLM_CLUSTER_NUM_EXCEED_LIMIT
        with fails("PARAM_INVALID", "timeout"):
            decoder.link_clusters([info_of(third)], timeout=0)


def test_a_second_call_for_a_cluster_that_is_being_linked_is_refused():
    with cluster(DECODER) as decoder, socket.create_server((HOST, 0)) as mute, ThreadPoolExecutor(1) as pool:
        info = peer(PROMPT, mute.getsockname()[1])
        linking = pool.submit(decoder.link_clusters, [info], 2000)
        with mute.accept()[0]:
            assert decoder.unlink_clusters([info])[0] is LLMStatusCode.LLM_PROCESSING_LINK
        assert linking.result()[0] is LLMStatusCode.LLM_LINK_FAILED


def test_a_cluster_id_cannot_be_taken_from_a_live_peer(caplog):
    with linked() as (prompt, decoder), cluster(DECODER) as twin:
        assert twin.link_clusters([info_of(prompt)], 30_000)[0] is LLMStatusCode.LLM_LINK_FAILED
        decoder.check_link_status(PROMPT)
    assert "another cluster with the id 2" in caplog.text


def test_both_ends_need_the_same_token():
    with cluster(PROMPT, listen=True, cluster_token="right") as prompt:
        for token, expected in [("", "LINK_FAILED"), ("wrong", "LINK_FAILED"), ("right", "SUCCESS")]:
            with cluster(DECODER, cluster_token=token) as decoder:
                assert decoder.link_clusters([info_of(prompt)], 30_000)[0].name == f"LLM_{expected}"


def test_with_no_token_only_the_same_user_can_link(monkeypatch, tmp_path, caplog):
    with cluster(PROMPT, listen=True) as prompt, cluster(DECODER) as decoder:
        with monkeypatch.context() as patch:  # as a user who cannot read the listener's secrets
            for variable in ("XDG_STATE_HOME", "TMPDIR"):
                patch.setenv(variable, str(tmp_path))
            assert decoder.link_clusters([info_of(prompt)], 30_000)[0] is LLMStatusCode.LLM_LINK_FAILED
        assert "cluster token is missing" in caplog.text
        assert decoder.link_clusters([info_of(prompt)], 30_000)[0] is OK


def move_both_ways(prompt, decoder):
    filled(prompt.cache_manager.allocate_blocks_cache(POOL, BlocksCacheKey(PROMPT, 0)))
    prompt.cache_manager.allocate_blocks_cache(POOL, BlocksCacheKey(PROMPT, 1))
    return round_trip(decoder)


def test_tls_needs_the_same_certificates_at_both_ends(tmp_path):
    for name in ("ours", "theirs"):
        make_certificates(tmp_path / name)
    with linked(tls_dir=str(tmp_path / "ours"), transport="tcp") as (prompt, decoder):
        assert move_both_ways(prompt, decoder) == "tcp"
        for tls_dir in ("", str(tmp_path / "theirs")):
            with cluster(3, tls_dir=tls_dir) as other:
                assert other.link_clusters([info_of(prompt)], 300)[0] is LLMStatusCode.LLM_LINK_FAILED


def test_caches_are_served_from_the_port_range_until_it_is_full():
    def listening():
        return {each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    ports = free_ports(3)
    with linked(port_range=f"{ports[0]}-{ports[-1]}", transport="tcp") as (prompt, decoder):
        before = listening()
        move_both_ways(prompt, decoder)
        assert listening() - before == set(ports)
        prompt.cache_manager.allocate_blocks_cache(POOL, BlocksCacheKey(PROMPT, 2))
        with fails("FAILED", "Widen port_range"):
            decoder.cache_manager.pull_blocks(
                BlocksCacheKey(PROMPT, 2), decoder.cache_manager.allocate_blocks_cache(POOL), [0], [0]
            )


def test_a_link_waits_for_a_peer_that_starts_later():
    (port,) = free_ports(1)
    with cluster(DECODER) as decoder, ThreadPoolExecutor(1) as pool:
        linking = pool.submit(decoder.link_clusters, [peer(PROMPT, port)], 30_000)
        with cluster(PROMPT, listen_ip_info=f"{HOST}:{port}") as prompt:
            assert linking.result()[0] is OK
            assert move_both_ways(prompt, decoder) == "shm"


def test_a_program_that_never_finalizes_still_exits():
    program = (
        "from tests.integration.adapters.datadist_clusters import *\n"
        "ends = linked()\n"
        "ends.__enter__()[0].check_link_status(DECODER)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_roles_swap_after_unlinking_and_keep_their_caches():
    with linked() as (prompt, decoder):
        filled(decoder.cache_manager.allocate_blocks_cache(POOL, BlocksCacheKey(DECODER)))
        for end in (prompt, decoder):
            with fails("EXIST_LINK"):
                end.switch_role(LLMRole.MIX)
        assert decoder.unlink_clusters([info_of(prompt)], 30_000) == (OK, [OK])
        prompt.switch_role(LLMRole.DECODER)
        decoder.switch_role(LLMRole.PROMPT, {"llm.listenIpInfo": f"{HOST}:0"})
        assert (prompt.role, prompt.listen_address) == (LLMRole.DECODER, None)
        target = prompt.cache_manager.allocate_blocks_cache(POOL)
        with fails("NOT_YET_LINK"):
            prompt.cache_manager.pull_blocks(BlocksCacheKey(DECODER), target, BLOCKS, BLOCKS)
        prompt.link_clusters([info_of(decoder)], 30_000)
        prompt.cache_manager.pull_blocks(BlocksCacheKey(DECODER), target, BLOCKS, BLOCKS)
        assert torch.equal(values(target), numbered(POOL))


def test_two_listeners_may_each_link_to_the_other():
    with cluster(1, listen=True) as one, cluster(2, listen=True) as two:
        ends = [(one, two), (two, one)]
        assert [end.link_clusters([info_of(other)], 30_000)[0] for end, other in ends] == [OK, OK]
        assert [end.unlink_clusters([info_of(other)], 30_000)[0] for end, other in ends] == [OK, OK]
        with fails("NOT_YET_LINK"):
            one.check_link_status(2)


def test_calls_outside_init_and_finalize_are_refused():
    datadist = LLMDataDist(LLMRole.MIX, 0)
    with fails("FAILED", "init"):
        datadist.AllocateCache(POOL)
    for _ in range(2):
        datadist.init({"kvrelay.Device": "cpu", "llm.EnableCacheManager": "1"})
        manager = datadist.cache_manager
        with fails("FEATURE_NOT_ENABLED", "link_clusters"):
            datadist.link("name", {0: 0, 1: 1}, "{}")
        with fails("FEATURE_NOT_ENABLED"):
            manager.remap_registered_memory([])
        datadist.finalize()
        datadist.finalize()
        for call in (manager.allocate_cache, datadist.AllocateCache):
            with fails("ENGINE_FINALIZED"):
                call(POOL)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"listen_ip_info": HOST}, "must look like"),
        ({"listen_ip_info": f"{HOST}:70000"}, "port"),
        ({"listen_ip_info": "here:1"}, "not an IP address"),
        ({"listen_ip_info": "0.0.0.0:0"}, "same secret"),
        ({"port_range": "9-1"}, "FIRST-LAST"),
        ({"cluster_token": " "}, "empty"),
        ({"sync_kv_timeout": 0}, "sync_kv_timeout"),
        ({"device_id": [0, 1]}, "several devices"),
        ({"device": "cuda:99"}, "no cuda:99"),
        ({"device": "cpu", "transport": "cuda-ipc"}, "Use one of: auto, shm, "),
        ({"mem_pool_cfg": "1 GiB"}, "memory_size"),
    ],
)
def test_a_bad_option_names_the_fix(config, message, monkeypatch):
    monkeypatch.delenv("KVRELAY_CLUSTER_TOKEN", raising=False)
    with fails("PARAM_INVALID", message):
        LLMDataDist(LLMRole.PROMPT, 1).init(LLMConfig(**config).generate_options())


def test_a_port_in_use_is_named():
    with socket.create_server((HOST, 0)) as taken, fails("FAILED", "in use"):
        LLMDataDist(LLMRole.PROMPT, 1).init({"llm.ListenIpInfo": f"{HOST}:{taken.getsockname()[1]}"})


def test_numbers_are_ascends():
    info = LLMClusterInfo()
    info.append_remote_ip_info(0x0100007F, 1)
    error = pickle.loads(pickle.dumps(LLMException("late", LLMStatusCode.LLM_TIMEOUT)))
    assert info.remote_ip_info_list == [(HOST, 1)] and str(error) == "LLM_TIMEOUT (0x5010b01a): late"


def test_the_example_runs():
    output = subprocess.check_output([sys.executable, ROOT / "examples/datadist_transfer.py"], text=True)
    assert output.splitlines() == [
        "blocks over shm: [7.0, 2.0, 5.0, 0.0]",
        "request: [0.5]",
        "a second pull: LLM_KV_CACHE_NOT_EXIST",
    ]


def test_the_benchmark_uses_each_transport_and_finds_no_second_copy():
    result = benchmark.run(tokens=1024, repeats=1)
    for transport in ("shm", "tcp"):
        assert result[transport]["transport"] == transport
        assert (result[transport]["extra_memory_bytes"] or 0) < result["cache_bytes"] / 4
