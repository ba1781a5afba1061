"""The public names of Ascend's llm_datadist package, which a ported program may use."""

import importlib

import pytest
import torch

from kvrelay.adapters import llm_datadist
from kvrelay.adapters.llm_datadist import (
    CacheDesc,
    CacheKey,
    DataType,
    KvCache,
    LLMConfig,
    LLMStatusCode,
    MemInfo,
    Memtype,
    Placement,
    Status,
    status,
)
from tests.integration.adapters.datadist_clusters import OK, POOL, PROMPT, cluster, fails, filled, numbered

NAMES_OF_MODULE = {
    "status": "LLMStatusCode LLMException Status",
    "configs": "LLMClusterInfo LLMRole LlmConfig LLMConfig",
    "data_type": "DataType",
    "v2.llm_types": "KvCache CacheDesc CacheKey CacheKeyByIdAndIndex BlocksCacheKey Placement Cache MemInfo "
    "RegisterMemStatus LayerSynchronizer TransferConfig CacheTask TransferWithCacheKeyConfig Memtype",
    "v2.cache_manager": "CacheManager",
    "v2.llm_datadist": "LLMDataDist",
}


@pytest.mark.parametrize("path", NAMES_OF_MODULE)
def test_each_name_is_in_the_package_and_in_its_module(path):
    module = importlib.import_module(f"{llm_datadist.__name__}.{path}")
    for name in NAMES_OF_MODULE[path].split():
        assert name in llm_datadist.__all__ and getattr(module, name) is getattr(llm_datadist, name)


def test_statuses_have_ascends_numbers():
    names = [status.code_2_status(number).name for number in (507053, 507057, -1, 12345)]
    assert names == ["LLM_DEVICE_MEM_ERROR", "LLM_SUSPECT_REMOTE_ERROR", "LLM_UNKNOWN_ERROR", "LLM_FAILED"]
    late = Status(LLMStatusCode.LLM_TIMEOUT)
    assert Status(OK).is_ok() and not late.is_ok() and late.status_code is LLMStatusCode.LLM_TIMEOUT
    status.handle_llm_status(0, "pull", "")
    with fails("TIMEOUT", "pull failed"):
        status.handle_llm_status(late.status_code.value, "pull", "")
    with fails("PARAM_INVALID", "3 is odd"):
        status.raise_if_false(False, "{} is odd", 3)


def test_attributes_without_effect_give_the_originals_options_and_are_accepted():
    config = LLMConfig()
    config.global_resource_config, config.enable_cache_manager, config.device_id = "{}", True, 0
    expected = {"llm.GlobalResourceConfig": "{}", "llm.EnableCacheManager": "1", "ge.exec.deviceId": "0"}
    assert config.generate_options() == config.options == expected
    with cluster(PROMPT, global_resource_config="{}") as datadist:
        with fails("FEATURE_NOT_ENABLED", "Use cache_manager"):
            _ = datadist.kv_cache_manager
        with fails("FEATURE_NOT_ENABLED"):
            datadist.cache_manager.remap_registered_memory(MemInfo(Memtype.MEM_TYPE_DEVICE, 4096, 1))
        with fails("PARAM_INVALID", "either"):
            datadist.cache_manager.check_cache_key(CacheKey(PROMPT, req_id=1, prefix_id=1))


def test_blocks_swap_into_a_kv_cache():
    host = torch.zeros_like(numbered(POOL))
    desc, addrs = (
        CacheDesc(6, POOL.shape, DataType.DT_FLOAT, Placement.HOST),
        [each.data_ptr() for each in host],
    )
    cache = KvCache.create_cpu_cache(desc, [addrs])
    assert cache.per_device_tensor_addrs == [addrs]
    with cluster(PROMPT) as datadist:
        manager = datadist.cache_manager
        manager.swap_blocks(filled(manager.allocate_blocks_cache(POOL)), cache, {3: 0})
    assert torch.equal(host[:, 0], numbered(POOL)[:, 3])
    with fails("PARAM_INVALID", "several devices"):
        KvCache.create_cpu_cache(desc, [addrs, addrs])
