"""Clusters for the LLMDataDist tests. Run as a module, it is a prompt cluster in a process of its own."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvrelay.adapters.llm_datadist import (
    BlocksCacheKey,
    CacheDesc,
    DataType,
    LLMClusterInfo,
    LLMConfig,
    LLMDataDist,
    LLMException,
    LLMRole,
    LLMStatusCode,
)

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[3]
PROMPT, DECODER = 1, 2
OK = LLMStatusCode.LLM_SUCCESS
# Three layers: 8 blocks of 4 tokens, and a batch of 3 requests of 10.
POOL = CacheDesc(6, [8, 4, 2, 8], DataType.DT_FLOAT)
BATCH = CacheDesc(6, [3, 10, 2, 8], DataType.DT_FLOAT)


@contextlib.contextmanager
def cluster(cluster_id, listen=False, **config):
    datadist = LLMDataDist(LLMRole.PROMPT if listen else LLMRole.DECODER, cluster_id)
    defaults = {"device": "cpu", "sync_kv_timeout": 30_000, "listen_ip_info": f"{HOST}:0" if listen else ""}
    datadist.init(LLMConfig(**{**defaults, **config}).generate_options())
    try:
        yield datadist
    finally:
        datadist.finalize()


def peer(cluster_id, port):
    info = LLMClusterInfo()
    info.remote_cluster_id = cluster_id
    info.append_local_ip_info(HOST, 0)
    info.append_remote_ip_info(HOST, port)
    return info


def info_of(datadist):
    return peer(datadist.cluster_id, datadist.listen_address[1])


@contextlib.contextmanager
def linked(**config):
    with cluster(PROMPT, listen=True, **config) as prompt, cluster(DECODER, **config) as decoder:
        assert decoder.link_clusters([info_of(prompt)], 30_000) == (OK, [OK])
        yield prompt, decoder


@contextlib.contextmanager
def fails(status, message=None):
    with pytest.raises(LLMException, match=message) as raised:
        yield
    assert raised.value.status_code is LLMStatusCode[f"LLM_{status}"]


def numbered(desc):
    """A cache's worth of values, all different and none zero, as [tensor, ...]."""
    return torch.arange(1.0, desc.num_tensors * desc.size // 4 + 1).view(desc.num_tensors, *desc.shape)


def filled(cache):
    for tensor, values in zip(cache.tensors, numbered(cache.cache_desc), strict=True):
        tensor.copy_(values)
    return cache


def values(cache):
    return torch.stack(cache.tensors).cpu()


@contextlib.contextmanager
def prompt_process(device="cpu"):
    """It has numbered blocks under model 0, by address, and empty ones under model 1."""
    command = [sys.executable, "-m", __spec__.name, device]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process, peer(PROMPT, int(process.stdout.readline()))
        finally:
            process.kill()


def main(device):
    with cluster(PROMPT, listen=True, device=device) as prompt:
        manager = prompt.cache_manager
        own = filled(manager.allocate_blocks_cache(POOL))
        manager.register_blocks_cache(POOL, own.tensor_addrs, BlocksCacheKey(PROMPT, 0))
        manager.allocate_blocks_cache(POOL, BlocksCacheKey(PROMPT, 1))
        print(prompt.listen_address[1], flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1])
