"""A missing library is named, with its install command, before anything starts."""

import subprocess
import sys
import types

import pytest

from kvrelay.launch.requirements import require
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from node_runtime.hardware import cuda_driver


@pytest.mark.parametrize(
    ("given", "module", "extra"),
    [
        ({"kv_transport": "nixl"}, "nixl", "nixl"),
        ({"backend": "trtllm"}, "tensorrt_llm", "trtllm"),
        ({"device": "npu"}, "torch_npu", "npu"),
        ({"otlp_traces_endpoint": "http://127.0.0.1:4318"}, "opentelemetry.sdk", "otel"),
    ],
)
def test_a_missing_library_gives_one_line_with_the_install_command(monkeypatch, given, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    require(read_settings())
    with pytest.raises(StartupError) as refusal:
        require(read_settings(**given))
    assert str(refusal.value).endswith(f'pip install ".[{extra}]"') and "\n" not in str(refusal.value)
    if extra != "otel":
        require(read_settings(**given), nodes=False)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kv_transport": "nixl", "tls_dir": "certs"}, "cannot encrypt KV"),
        ({"backend": "trtllm", "tls_dir": "certs"}, "cannot encrypt KV"),
        ({"kv_transport": "nixl", "device": "npu"}, "Use --kv-transport tcp"),
        ({"backend": "trtllm", "device": "cpu"}, "NVIDIA GPUs only"),
        ({"backend": "trtllm", "kv_transport": "shm"}, "Leave --kv-transport out"),
    ],
)
def test_what_a_library_cannot_do_is_refused_wherever_the_nodes_run(given, message):
    with pytest.raises(StartupError, match=message):
        require(read_settings(**given), nodes=False)


def test_trtllm_needs_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", types.ModuleType("tensorrt_llm"))
    monkeypatch.setattr(cuda_driver, "device_count", lambda: 0)
    with pytest.raises(StartupError, match="none is visible"):
        require(read_settings(backend="trtllm"))


def test_nixl_gets_a_warning_of_what_it_leaves_open(caplog):
    require(read_settings(kv_transport="nixl", cluster_token="long-enough-secret-0123"), nodes=False)
    assert "does not guard KV" in caplog.text and "long-enough" not in caplog.text


def test_a_library_that_is_there_is_not_imported_and_neither_is_torch(tmp_path):
    for module in ("nixl", "torch_npu", "torch"):
        (tmp_path / f"{module}.py").write_text("raise RuntimeError('imported')")
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r});"
        "from kvrelay.launch.requirements import require;"
        "from kvrelay_common.settings.cluster import read_settings;"
        "require(read_settings(device='npu')); require(read_settings(kv_transport='nixl'))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"disk_cache_gib": 1}, "Give that too"),
        ({"disk_cache_dir": "kv", "enable_prefix_caching": False}, "no request may use"),
        ({"backend": "trtllm", "pools": {"decode": {"host_cache_gib": 1}}}, "no cache tiers"),
        ({"disk_cache_dir": "kv", "tensor_parallel_size": 2, "nnodes": 2}, "on one host"),
    ],
)
def test_tiers_that_cannot_work_are_refused(given, words):
    with pytest.raises(StartupError, match=words):
        require(read_settings(**given))
