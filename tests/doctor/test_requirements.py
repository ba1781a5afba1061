"""A missing library is named, with its install command, before anything starts."""

import subprocess
import sys

import pytest

from kvrelay.requirements import require
from kvrelay.settings import read_settings
from kvrelay_proto.errors import StartupError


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


def test_nixl_is_refused_under_tls():
    with pytest.raises(StartupError, match="cannot encrypt KV"):
        require(read_settings(kv_transport="nixl", tls_dir="certs"))


def test_a_library_that_is_there_is_not_imported_and_neither_is_torch(tmp_path):
    for module in ("nixl", "torch_npu", "torch"):
        (tmp_path / f"{module}.py").write_text("raise RuntimeError('imported')")
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r});"
        "from kvrelay.requirements import require; from kvrelay.settings import read_settings;"
        "require(read_settings(device='npu', kv_transport='nixl'))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
