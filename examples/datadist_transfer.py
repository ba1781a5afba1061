"""Moves a program's own KV tensors between two processes with LLMDataDist. No model is loaded.

    python examples/datadist_transfer.py

This process is the decoder. It starts a copy of itself as the prompt side, pulls some blocks from it, and
then pulls one request's contiguous cache.
"""

import subprocess
import sys

import torch

from kvrelay.adapters.llm_datadist import (
    BlocksCacheKey,
    CacheDesc,
    CacheKey,
    DataType,
    LLMClusterInfo,
    LLMConfig,
    LLMDataDist,
    LLMException,
    LLMRole,
    LLMStatusCode,
    Placement,
)

HOST = "127.0.0.1"
PROMPT_ID, DECODER_ID, REQUEST_ID = 1, 2, 77
# Two layers of K and V: 8 blocks of 16 tokens, or one request of 40, with 4 heads of 32.
POOL = CacheDesc(4, [8, 16, 4, 32], DataType.DT_FLOAT16, Placement.HOST)
REQUEST = CacheDesc(4, [1, 40, 4, 32], DataType.DT_FLOAT16, Placement.HOST)


def prompt_side() -> None:
    datadist = LLMDataDist(LLMRole.PROMPT, PROMPT_ID)
    datadist.init(LLMConfig(listen_ip_info=f"{HOST}:0").generate_options())
    manager = datadist.cache_manager

    # Tensors of our own, in which block n holds n. Being shared, they can be read without a socket.
    pool = [torch.empty(POOL.shape, dtype=torch.float16).share_memory_() for _ in range(POOL.num_tensors)]
    for tensor in pool:
        tensor.copy_(torch.arange(8).view(8, 1, 1, 1))
    manager.register_blocks_cache(POOL, pool, BlocksCacheKey(PROMPT_ID))

    # This cache outlives its deallocation until its key has been pulled.
    request = manager.allocate_cache(REQUEST, [CacheKey(PROMPT_ID, REQUEST_ID)])
    for tensor in request.tensors:
        tensor.fill_(0.5)
    manager.deallocate_cache(request)

    print(datadist.listen_address[1], flush=True)
    sys.stdin.read()  # until the decoder is done
    datadist.finalize()


def decoder_side(port: int) -> None:
    datadist = LLMDataDist(LLMRole.DECODER, DECODER_ID)
    datadist.init(LLMConfig(sync_kv_timeout=10_000).generate_options())
    manager = datadist.cache_manager

    prompt = LLMClusterInfo()
    prompt.remote_cluster_id = PROMPT_ID
    prompt.append_remote_ip_info(HOST, port)
    status, _ = datadist.link_clusters([prompt], timeout=10_000)
    if status != LLMStatusCode.LLM_SUCCESS:
        sys.exit(f"linking failed: {status}")

    pool = [torch.zeros(POOL.shape, dtype=torch.float16) for _ in range(POOL.num_tensors)]
    blocks = manager.register_blocks_cache(POOL, pool)
    manager.pull_blocks(BlocksCacheKey(PROMPT_ID), blocks, src_blocks=[7, 2, 5], dst_blocks=[0, 1, 2])
    print(f"blocks over {datadist.last_transport(PROMPT_ID)}:", pool[0][:4, 0, 0, 0].tolist())

    request = datadist.AllocateCache(REQUEST)
    manager.pull_cache(CacheKey(PROMPT_ID, REQUEST_ID), request)
    print("request:", request.tensors[-1].unique().tolist())
    try:
        manager.pull_cache(CacheKey(PROMPT_ID, REQUEST_ID), request)
    except LLMException as error:
        print("a second pull:", error.status_code.name)

    datadist.DeallocateCache(request.cache_id)
    datadist.unlink_clusters([prompt])
    datadist.finalize()


if __name__ == "__main__":
    if sys.argv[1:] == ["prompt"]:
        prompt_side()
    else:
        command = [sys.executable, __file__, "prompt"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            decoder_side(int(child.stdout.readline()))
