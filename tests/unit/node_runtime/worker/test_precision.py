"""How users ask for FP8, and where it is refused."""

import pytest

from kvrelay.api.llm_arguments import KvCacheConfig, LLMArguments
from kvrelay.launch.placement import engine_settings
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from node_runtime.backends.trtllm.backend import trtllm_backend
from node_runtime.platforms.base import Device
from node_runtime.platforms.cpu.device import CpuDevice
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.tiny_models import tiny_model

FLAGS = [({"quantization": "fp8"}, "--quantization fp8"), ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8")]


@pytest.mark.parametrize(
    "arguments",
    [
        {"kv_cache_dtype": "fp8_e4m3"},
        {"kv_cache_config": KvCacheConfig(dtype="fp8")},
        {"kv_cache_dtype": "torch.float8_e4m3fn", "kv_cache_config": KvCacheConfig()},
    ],
)
def test_each_spelling_reaches_the_node(arguments):
    engine = engine_settings(LLMArguments({"quantization": "FP8", **arguments}).settings(), "cpu")
    assert (engine.quantization, engine.kv_cache_dtype) == ("fp8", "fp8")


@pytest.mark.parametrize(("name", "value"), [("quantization", "awq"), ("kv_cache_dtype", "fp8-e5m2")])
def test_other_values_are_refused(name, value):
    with pytest.raises(StartupError, match=f"--{name.replace('_', '-')} is '{value}'. It must be .*'fp8'"):
        read_settings(**{name: value})


@pytest.mark.parametrize(("change", "flag"), FLAGS)
async def test_devices_and_back_ends_without_fp8_refuse_by_name(change, flag):
    class WithoutFp8(CpuDevice):
        quantization_obstacle = Device.quantization_obstacle

    settings = EngineSettings(threads=1, **change)
    with pytest.raises(StartupError, match=f"{flag} cannot run on .* no FP8 kernels"):
        ModelRunner(tiny_model(), settings, device=WithoutFp8(settings))
    with pytest.raises(StartupError, match=f"{flag} is not supported by --backend trtllm"):
        trtllm_backend(tiny_model(), settings)
